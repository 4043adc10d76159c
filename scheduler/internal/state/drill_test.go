package state_test

import (
	"strings"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// gatedFleet has pool a/x with require_drill and one granted destination, as edit leaves them.
func gatedFleet(revision uint64, edit func(*pb.Fleet)) *wire.Command {
	command := setFleet(revision, "a/x", "a/y")
	f := command.GetSetFleet().GetFleet()
	for _, name := range []string{"granted", "other"} {
		f.Destinations = append(f.Destinations, &pb.Destination{
			Name: name, Tenant: "a", Url: "https://" + name + ".test", Owner: "a", Purpose: "tests",
			Tools: []*pb.Tool{{Name: "get", Method: "GET", Path: "/a"}},
		})
	}
	f.Pools[0].RequireDrill, f.Pools[0].Tools = true, []string{"granted/get"}
	if edit != nil {
		edit(f)
	}
	return command
}

func recordDrill(session string, passed bool) *wire.Command {
	record := &wire.RecordDrill{Pool: "a/x", Id: session, Sessions: []string{session}, Passed: passed}
	return &wire.Command{Kind: &wire.Command_RecordDrill{RecordDrill: record}}
}

func (r *rig) runDrill(id string) {
	r.t.Helper()
	command := create("", "a/x", id)
	command.GetCreateSessions().GetSpecs()[0].Drill = true
	r.must(command)
	r.must(r.plan(), report("n1", started(id)), report("n1", exited(id)))
}

func newDrilledFleet(t *testing.T) *rig {
	r := newRig(t)
	r.must(bootstrap(roomy()), gatedFleet(0, nil))
	r.addNode("n1", "shared")
	r.refused(api.RefusalDrillRequired, create("", "a/x", "early"))
	r.runDrill("d1")
	r.must(recordDrill("d1", true))
	return r
}

func TestWhatVoidsADrillsPass(t *testing.T) {
	for name, test := range map[string]struct {
		edit  func(*pb.Fleet)
		voids bool
	}{
		"the image":           {func(f *pb.Fleet) { f.Pools[0].Image = "registry.test/a@sha256:" + strings.Repeat("0", 64) }, true},
		"its env":             {func(f *pb.Fleet) { f.Pools[0].Env = map[string]string{"A": "b"} }, true},
		"a new grant":         {func(f *pb.Fleet) { f.Pools[0].Tools = []string{"granted/get", "other/get"} }, true},
		"a granted tool":      {func(f *pb.Fleet) { f.Destinations[0].Tools[0].Path = "/b" }, true},
		"another destination": {func(f *pb.Fleet) { f.Destinations[1].Tools[0].Path = "/b" }, false},
		"another pool":        {func(f *pb.Fleet) { f.Pools[1].Vcpus = 2 }, false},
		"require_drill":       {func(f *pb.Fleet) { f.Pools[0].RequireDrill = false }, false},
	} {
		t.Run(name, func(t *testing.T) {
			r := newDrilledFleet(t)
			r.must(gatedFleet(1, test.edit))
			if test.voids {
				r.refused(api.RefusalDrillRequired, create("", "a/x", "s1"))
			}
			r.must(gatedFleet(2, nil))
			if !test.voids {
				r.run("s1", "a/x")
				return
			}
			// Neither the old policy nor the old report brings the pass back, even once another drill has begun.
			r.refused(api.RefusalDrillStale, recordDrill("d1", true))
			r.runDrill("d2")
			r.refused(api.RefusalDrillStale, recordDrill("d1", true))
			r.refused(api.RefusalDrillRequired, create("", "a/x", "s1"))
		})
	}
}

func TestADrillsPassIsForOneRuntime(t *testing.T) {
	for _, offer := range [][2]string{{"kata", api.IsolationKVM}, {"microvm", api.IsolationEmulated}} {
		r := newDrilledFleet(t)
		r.must(create("", "a/x", "waiting"))
		changed := register("n1", machine(2, 2, 1, 4096))
		changed.GetRegisterNode().Offer.Runtime, changed.GetRegisterNode().Offer.Isolation = offer[0], offer[1]
		planned := r.plan()
		r.must(changed, planned)
		r.expect("d1:exited waiting:pending")
		r.refused(api.RefusalDrillRequired, create("", "a/x", "s1"))

		r.store = restored(t, encode(t, r.store.Snapshot()))
		r.must(grant("n2", "internal", "shared", r.now.Add(time.Hour)), join("n2", "n2"), register("n2", machine(2, 2, 1, 4096)))
		pinned := create("", "a/x", "s2", "s3")
		pinned.GetCreateSessions().GetSpecs()[1].Node = "n1"
		r.refused(api.RefusalDrillRequired, pinned)
		r.must(r.plan())
		r.store.Read(func(s *state.State) {
			if session, err := s.Session("waiting"); err != nil || session.Placement.Node != "n2" {
				t.Errorf("%s: got %+v (%v), want it on the node whose runtime was drilled", offer, session, err)
			}
		})
	}
}

func TestAFailedDrillHoldsBackTheQueueButNotTheNextDrill(t *testing.T) {
	r := newDrilledFleet(t)
	r.must(create("", "a/x", "waiting"))
	planned := r.plan()
	r.must(recordDrill("d1", false), planned)
	r.refused(api.RefusalDrillStale, recordDrill("d1", true))
	r.runDrill("d2")
	r.expect("d1:exited waiting:pending d2:exited")
	r.must(recordDrill("d2", true))
	r.must(r.plan(), report("n1", started("waiting")))
	r.expect("d1:exited waiting:running d2:exited")
}
