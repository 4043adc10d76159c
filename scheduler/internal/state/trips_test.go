package state_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"pgregory.net/rapid"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// withTripwires has every pool of a setFleet pause for a tunnel, revoke for a canary, and count to a number.
func withTripwires(command *wire.Command, pausePoolAfter uint32) *wire.Command {
	for _, pool := range command.GetSetFleet().GetFleet().GetPools() {
		pool.Tripwires = &pb.Tripwires{
			DnsTunnel: &pb.DNSTunnelTripwire{Action: api.ActionPause}, Canary: &pb.CanaryTripwire{Action: api.ActionRevoke},
			PausePoolAfter: pausePoolAfter, PausePoolWithin: durationpb.New(time.Hour),
		}
	}
	return command
}

func tripped(reporter, session, tripwire string, round uint32) *wire.Command {
	report := &wire.TripReport{Id: fmt.Sprint(session, tripwire, round), Session: session, Tripwire: tripwire, Round: round, Stopped: true}
	return &wire.Command{Kind: &wire.Command_TakeTrips{TakeTrips: &wire.TakeTrips{Reporter: reporter, Trips: []*wire.TripReport{report}}}}
}

func newWiredFleet(t *testing.T, pausePoolAfter uint32, sessions ...string) *rig {
	r := newRig(t)
	r.must(bootstrap(roomy()), withTripwires(setFleet(0, "a/x"), pausePoolAfter))
	r.must(grant("n1", "internal", "shared", r.now.Add(time.Hour)), join("n1", "n1"), register("n1", machine(8, 1, 1, 4096)))
	for _, id := range sessions {
		command := create("", "a/x", id)
		command.GetCreateSessions().GetSpecs()[0].Drill = id == "drill"
		r.must(command)
		r.must(r.plan(), report("n1", started(id)))
	}
	return r
}

// takes compares what a report caused with a list like "pause dns_tunnel, pause pause_pool_after".
func (r *rig) takes(command *wire.Command, want string) {
	r.t.Helper()
	var got []string
	for _, trip := range r.must(command).Trips {
		got = append(got, trip.GetAction()+" "+trip.GetTripwire())
		r.store.Read(func(s *state.State) {
			if receipt := s.Receipt(trip.GetReceipt()); receipt.GetKind() != api.HoldTripwire || receipt.GetHead().GetAction() != trip.GetAction() {
				r.t.Fatalf("%v has the receipt %v", trip, receipt)
			}
		})
	}
	if got := strings.Join(got, ", "); got != want {
		r.t.Fatalf("%v caused %q, want %q", command, got, want)
	}
}

func TestATripIsTakenOnceAndItsCountComesWithItsHold(t *testing.T) {
	r := newWiredFleet(t, 0, "s1")
	var view state.View
	next := func() (update *wire.FollowResponse) {
		r.store.Read(func(s *state.State) { update = view.Next(s, s.Nodes()[0]) })
		return update
	}
	next()
	r.takes(tripped("n1", "s1", api.TripwireDNSTunnel, 0), "pause dns_tunnel")
	if update := next(); len(update.GetHeld()) != 1 || update.GetAssignments()[0].GetTrips()[api.TripwireDNSTunnel] != 1 {
		t.Fatalf("the node is told %v", update)
	}
	r.must(resume("session s1"), lift("pool a/x", api.HoldTripwire))
	r.expect("s1:paused")

	r.must(lift("session s1", api.HoldTripwire))
	r.takes(tripped("n1", "s1", api.TripwireDNSTunnel, 0), "") // A late repeat must not undo the resume.
	r.expect("s1:running")
	// The node is ahead of servers that were restored.
	r.takes(tripped("n1", "s1", api.TripwireDNSTunnel, 5), "pause dns_tunnel")
	r.takes(tripped("n1", "s1", api.TripwireDenialBurst, 0), "pause denial_burst")
	r.takes(tripped("n1", "s1", api.TripwireCanary, 0), "revoke canary")
	r.must(report("n1", exited("s1")))
	r.expect("s1:revoked")
}

func TestOnlyItsOwnNodeCanTripASession(t *testing.T) {
	r := newWiredFleet(t, 1, "s1")
	r.addNode("n2", "shared")
	r.must(create("", "a/x", "s2"))
	for _, command := range []*wire.Command{
		tripped("n2", "s1", api.TripwireCanary, 0), tripped("gateway/none", "s1", api.TripwireCanary, 0), tripped("", "s2", api.TripwireCanary, 0),
		tripped("n1", "s2", api.TripwireCanary, 0), tripped("n1", "s3", api.TripwireCanary, 0),
		tripped("n1", "s1", api.TripwirePool, 0), tripped("n1", "s1", api.TripwireCanary, math.MaxUint32),
	} {
		r.takes(command, "")
	}
	r.expect("s1:running s2:pending")
	r.must(revoke("node n1"))
	r.takes(tripped("n1", "s1", api.TripwireCanary, 0), "")
}

func TestAPoolIsPausedOnceEnoughOfItsSessionsHaveTripped(t *testing.T) {
	const tunnel, alone = api.TripwireDNSTunnel, "pause dns_tunnel"
	r := newWiredFleet(t, 2, "s1", "s2", "s3", "s4", "drill")
	r.takes(tripped("n1", "s1", tunnel, 0), alone)
	r.now = r.now.Add(time.Hour)
	r.takes(tripped("n1", "s2", tunnel, 0), alone)
	r.must(lift("session s1", api.HoldTripwire), lift("session s2", api.HoldTripwire))
	r.takes(tripped("n1", "s2", tunnel, 1), alone)
	r.takes(tripped("n1", "drill", tunnel, 0), alone)
	r.takes(tripped("n1", "s1", api.TripwireDenialBurst, 0), "pause denial_burst") // The pool only logs this.

	r.must(report("n1", exited("s3")))
	r.takes(tripped("n1", "s3", tunnel, 0), alone+", pause pause_pool_after")
	r.expect("s1:paused s2:paused s3:exited s4:paused drill:paused")
	r.refused(api.RefusalHeld, create("", "a/x", "s5"))
	r.takes(tripped("n1", "s1", tunnel, 1), alone)

	r.must(lift("pool a/x", api.HoldTripwire))
	r.expect("s1:paused s2:paused s3:exited s4:running drill:paused")
	r.takes(tripped("n1", "s4", tunnel, 0), alone)
}

func TestANodeCannotPauseAPoolWithSessionsThatAreStoppedOrLongOver(t *testing.T) {
	const tunnel, alone = api.TripwireDNSTunnel, "pause dns_tunnel"
	r := newWiredFleet(t, 1, "old", "over", "held", "bystander")
	r.must(report("n1", exited("old")))
	r.now = r.now.Add(time.Hour)
	r.must(report("n1", exited("over")))
	r.takes(tripped("n1", "old", tunnel, 0), alone)
	for _, id := range []string{"over", "held"} {
		r.takes(tripped("n1", id, tunnel, 0), alone+", pause pause_pool_after")
		r.must(lift("pool a/x", api.HoldTripwire))
		r.takes(tripped("n1", id, tunnel, 1), alone)
	}
	r.expect("old:exited over:exited held:paused bystander:running")

	r.must(lift("session held", api.HoldTripwire))
	r.takes(tripped("n1", "held", tunnel, 2), alone+", pause pause_pool_after")
}

func TestHistoriesWithTripsComeOutAlikeAfterARestore(t *testing.T) {
	t.Parallel()
	seen := map[string]bool{}
	rapid.Check(t, func(t *rapid.T) {
		h := history{snapshots: []*state.Snapshot{state.NewStore().Snapshot()}}
		observe := func(r *rig, _ *wire.Batch, results []state.Result) {
			h.snapshots, h.transcripts = append(h.snapshots, r.store.Snapshot()), append(h.transcripts, transcript(results))
		}
		g := &generator{rig: play(t, 0, observe), dice: rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "trips"), 0)), ids: 100}
		observe(g.rig, nil, g.do(withTripwires(g.fleet(), 2), g.placements()))
		for range 10 {
			g.now = g.now.Add(pick(g, time.Second, time.Second, time.Second, -time.Hour, 2*time.Hour))
			session := g.session()
			trip := tripped(session.GetNode(), session.GetId(), pick(g, api.TripwireDNSTunnel, api.TripwireCanary), g.between(0, 1))
			results := g.do(append(g.commands(), trip, lift(g.heldScope(), pick(g, api.HoldTripwire, api.HoldHarness)))...)
			observe(g.rig, nil, results)
			for _, taken := range results[len(results)-2].Trips {
				seen[taken.GetTripwire()] = true
			}
		}
		h.log = g.log
		for cut := len(h.log) - 10; cut < len(h.log); cut += 2 {
			h.replayFrom(t, cut)
		}
	})
	if len(seen) != 3 && !t.Failed() {
		t.Errorf("the histories tripped only %v", seen)
	}
}
