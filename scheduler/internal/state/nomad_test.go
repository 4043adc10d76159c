package state_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"testing"

	"connectrpc.com/connect"
	"pgregory.net/rapid"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// newNomadFleet is newFleet with a second node, where each tenant has the namespace of its name.
func newNomadFleet(t tester, limits *wire.Limits) *rig {
	r, fleet := newFleet(t, limits), setFleet(1, "a/x", "a/y", "b/x")
	for _, tenant := range fleet.GetSetFleet().GetFleet().GetTenants() {
		tenant.NomadNamespaces = []string{tenant.Name}
	}
	r.must(fleet)
	r.addNode("n2", "claimable")
	return r
}

// admission plans on the present state, and may be stale by the time that it is applied.
func (r *rig) admission(id, pool, node string, task *pb.NomadTask) *wire.Command {
	admit := &wire.AdmitNomadTask{Session: id, Spec: &pb.SessionSpec{Pool: pool, Node: node, Nomad: task}}
	r.store.Read(func(s *state.State) {
		where, _ := s.Placer().Place(s.Request(&state.Session{ID: id, Spec: admit.Spec}), nil)
		admit.Placement = wire.NewPlacement(where)
	})
	return &wire.Command{Kind: &wire.Command_AdmitNomadTask{AdmitNomadTask: admit}}
}

func nomadTask(namespace, job string, index uint64, run string) *pb.NomadTask {
	return &pb.NomadTask{Namespace: namespace, Job: job, JobIndex: index, Allocation: job, Task: "task", TaskId: job + "/task/" + run}
}

func orderStop(pool string, task *pb.NomadTask) *wire.Command {
	return &wire.Command{Kind: &wire.Command_OrderNomadStop{OrderNomadStop: &wire.OrderNomadStop{Pool: pool, Task: task}}}
}

func settle(order *wire.NomadStop) *wire.Command {
	return &wire.Command{Kind: &wire.Command_SettleNomadStop{SettleNomadStop: &wire.SettleNomadStop{Order: order}}}
}

func (r *rig) orders() (orders []*wire.NomadStop) {
	r.store.Read(func(s *state.State) { orders = s.NomadStops() })
	return orders
}

func (g *generator) nomadCommand() *wire.Command {
	g.ids++
	id, pool, node := fmt.Sprint("s", g.ids), pick(g, "a/x", "a/x", "a/y", "b/x"), pick(g, "n1", "n2")
	task := nomadTask(pick(g, pool[:1], pool[:1], pool[:1], "b"), pick(g, "j", "k", "l"), uint64(g.between(1, 3)), pick(g, id, id, "again"))
	over := pick(g, "pool a/x", "pool a/x", "tenant a", "fleet", "session "+g.session().GetId())
	follow := &wire.FollowNomadDrain{Node: node, Draining: g.oneIn(3)}
	admission := g.admission(id, pool, node, task)
	return pick(g, admission, admission, admission, admission, g.report(), g.report(), create("", pool, id), g.plan(),
		g.asked(pick(g, revoke(over), revoke(over), pause(over))), g.asked(resume(g.heldScope())), g.asked(resume(g.heldScope())),
		orderStop(pool, task), settle(pick(g, append(g.orders(), nil)...)),
		&wire.Command{Kind: &wire.Command_FollowNomadDrain{FollowNomadDrain: follow}})
}

func TestRandomNomadHistories(t *testing.T) {
	t.Parallel()
	seen := map[string]bool{}
	rapid.Check(t, func(t *rapid.T) {
		limits := roomy()
		limits.EndedSessions = 2
		g := &generator{rig: newNomadFleet(t, limits), dice: rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))}
		setUp := len(g.log)
		h := history{snapshots: make([]*state.Snapshot, setUp), transcripts: make([]string, setUp)}
		h.snapshots = append(h.snapshots, g.store.Snapshot())
		for range 30 {
			// The second was drawn before the first was applied, and so is often stale.
			for _, command := range []*wire.Command{g.nomadCommand(), g.nomadCommand()} {
				results := g.do(command)
				h.snapshots, h.transcripts = append(h.snapshots, g.store.Snapshot()), append(h.transcripts, transcript(results))
				if command.GetAdmitNomadTask() != nil {
					seen[fmt.Sprint("admission ", len(results[0].Sessions), " ", connect.CodeOf(results[0].Err))] = true
				}
				g.store.Read(func(s *state.State) { checkNomadState(t, s, seen) })
			}
		}
		h.log = g.log
		h.replayFrom(t, setUp+g.below(60))
	})
	for _, event := range []string{"admission 1 unknown", "admission 0 aborted", "admission 0 permission_denied", "admission 0 failed_precondition", "stopped", "owed after a resume"} {
		if !seen[event] && !t.Failed() {
			t.Errorf("no history reached %q, so the generator has become too tame", event)
		}
	}
}

func checkNomadState(t tester, s *state.State, seen map[string]bool) {
	owners, runs := map[string]string{}, map[string]bool{}
	for session := range s.Sessions(0) {
		task := session.Spec.GetNomad()
		if task != nil && (session.Placement.Node != session.Spec.GetNode() || task.GetNamespace() != session.Tenant()) {
			t.Fatalf("session %s of %v is on node %q, in pool %s", session.ID, task, session.Placement.Node, session.Spec.GetPool())
		}
		if session.Ended() {
			continue
		}
		for _, cpu := range session.Placement.CPUs {
			core := fmt.Sprint(session.Placement.Node, "/", cpu%2)
			if owner := owners[core]; owner != "" && owner != session.ID {
				t.Fatalf("sessions %s and %s share core %s", owner, session.ID, core)
			}
			owners[core] = session.ID
		}
		if run := session.Placement.Node + task.GetAllocation(); task != nil && session.Termination == nil {
			if runs[run] || s.PoolRevoked(session.Spec.GetPool()) {
				t.Fatalf("session %s is its task's second, or lives in a revoked pool", session.ID)
			}
			runs[run] = true
		}
	}
	for _, order := range s.NomadStops() {
		switch stopped, revoked := order.GetJob().GetStopped(), s.PoolRevoked(order.GetJob().GetPool()); {
		case stopped && !revoked:
			t.Fatalf("%v is kept for nothing", order)
		case stopped:
			seen["stopped"] = true
		case !revoked:
			seen["owed after a resume"] = true
		}
	}
}

func TestAStaleAdmissionLeavesNoTrace(t *testing.T) {
	r, twin := newNomadFleet(t, roomy()), newNomadFleet(t, roomy())
	stale := r.admission("s1", "a/x", "n2", nomadTask("a", "j", 1, "1"))
	r.must(register("n2", nil))
	twin.must(register("n2", nil))
	if err := r.do(stale)[0].Err; connect.CodeOf(err) != connect.CodeAborted {
		t.Fatalf("got %v, want it aborted", err)
	}
	twin.do()
	if !bytes.Equal(encode(t, r.store.Snapshot()), encode(t, twin.store.Snapshot())) {
		t.Error("it left a session, a key or a claim on the node")
	}
}

func TestAJobIsStoppedForGoodAndNamedByTheLastResume(t *testing.T) {
	r := newNomadFleet(t, roomy())
	r.must(r.admission("s1", "a/x", "n1", nomadTask("a", "j", 5, "1")))
	named := func(command *wire.Command, want int) {
		t.Helper()
		if stop := r.must(command).Stop; stop.NomadJobCount != want {
			t.Errorf("%v names %v, want %d jobs", command, stop.NomadJobs, want)
		}
	}
	named(pause("pool a/x"), 0)
	named(revoke("session s1"), 0)
	named(revoke("pool a/y"), 0)
	named(revoke("pool a/x"), 1)
	r.must(report("n1", exited("s1")), revoke("fleet"))
	if err := r.do(r.admission("s2", "a/x", "n1", nomadTask("a", "j", 5, "2")))[0].Err; !state.IsRevocation(err) {
		t.Errorf("a restart got %v", err)
	}
	named(resume("pool a/x"), 0)
	named(resume("fleet"), 1)

	// Nomad has yet to hear of any of it, and restarts the task.
	if err := r.do(r.admission("s2", "a/x", "n1", nomadTask("a", "j", 5, "2")))[0].Err; connect.CodeOf(err) != connect.CodePermissionDenied {
		t.Errorf("a restart after the resume got %v", err)
	}
	r.must(r.admission("s2", "a/x", "n1", nomadTask("a", "j", 6, "2")))
	outdated := r.orders()[0]
	r.must(revoke("tenant a"), settle(outdated))
	if order := r.orders()[0]; order.JobIndex != 6 || order.Job.Stopped {
		t.Errorf("word of the first order settled the second: %v", order)
	}
}

func TestAPoolsOrdersAreBounded(t *testing.T) {
	r := newNomadFleet(t, roomy())
	r.must(revoke("pool a/x"))
	for i := range 1024 {
		r.must(orderStop("a/x", nomadTask("a", fmt.Sprint("j", i), 1, "")))
	}
	oneMore := orderStop("a/x", nomadTask("a", "k", 1, ""))
	if err := r.do(oneMore)[0].Err; connect.CodeOf(err) != connect.CodeResourceExhausted {
		t.Errorf("got %v, want no order dropped that Nomad has yet to carry out", err)
	}
	r.must(settle(r.orders()[0]), oneMore)
	stop := r.must(lift("pool a/x", api.HoldOperator)).Stop
	if stop.NomadJobCount != 1024 || len(stop.NomadJobs) != 100 || stop.NomadJobs[0].Id != "j1" {
		t.Errorf("the resume names %d of %d jobs, from %v", len(stop.NomadJobs), stop.NomadJobCount, stop.NomadJobs[0])
	}
}
