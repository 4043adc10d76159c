package state_test

import (
	"bytes"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

func holdIDs(holds []*pb.Hold) (ids []string) {
	for _, hold := range holds {
		ids = append(ids, hold.GetId())
	}
	return ids
}

func expectList(t *testing.T, what string, got []string, want ...string) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Fatalf("%s: got %q, want %q", what, got, want)
	}
}

func TestCoresStayHeldUntilTheNodeConfirms(t *testing.T) {
	r := newFleet(t, roomy())
	r.run("old", "a/x")
	r.run("other", "a/x")
	r.run("next", "b/x")
	r.expect("old:running other:running next:pending")

	// Neither a stop, nor a revocation, nor another node's word frees a core.
	r.must(stop("old", 0), revoke("session other"), report("n2", exited("old")))
	r.must(r.plan())
	r.expect("old:stopping other:stopping next:pending")

	r.must(report("n1", exited("old")))
	r.must(r.plan())
	r.expect("old:exited other:stopping next:starting")

	// The release comes again, with one that pairs with nothing. The replacement keeps its core.
	r.must(create("", "a/x", "late"), report("n1", exited("old"), exited("late"), exited("never")))
	r.must(r.plan())
	r.expect("old:exited other:stopping next:starting late:pending")
}

func TestPlanIsCheckedAgainWhenItIsApplied(t *testing.T) {
	oneSession := setFleet(1, "a/x")
	oneSession.GetSetFleet().Fleet.Tenants[0].Quota = &pb.Quota{Sessions: new(uint32(1))}
	for name, test := range map[string]struct {
		meanwhile *wire.Command
		placed    []string
	}{
		"nothing changed": {setLease(time.Minute), []string{"s1", "s2"}},
		"quota lowered":   {oneSession, []string{"s1"}},
		"session stopped": {stop("s1", 0), []string{"s2"}},
		"tenant paused":   {pause("tenant a"), nil},
		"node paused":     {pause("node n1"), nil},
		"node unfit":      {register("n1", nil), nil},
		"node drained":    {drain("n1", nil), nil},
		"node removed":    {removeNode("n1"), nil},
	} {
		r := newFleet(t, roomy())
		r.must(create("", "a/x", "s1", "s2"))
		expectList(t, name, r.must(test.meanwhile, r.plan()).Sessions, test.placed...)
	}
}

func TestHoldsStackAndResumeListsWhatRemains(t *testing.T) {
	r := newFleet(t, roomy())
	r.run("s1", "a/x")
	r.run("s2", "b/x")
	r.must(pause("pool a/x"), hold(api.ActionPause, "pool a/x", "bo"), pause("pool a/x"), pause("tenant a"), pause("session s1"), pause("pool a/y"))
	r.expect("s1:paused s2:running")
	expectList(t, "in the way", holdIDs(r.refused(api.RefusalHeld, create("", "a/x", "s3")).GetHolds()), "ana/tenant a", "ana/pool a/x", "bo/pool a/x")

	r.must(pause("node n1"), pause("tenant b"))
	resumed := r.must(resume("pool a/x")).Stop
	expectList(t, "lifted", holdIDs(resumed.Lifted), "ana/pool a/x", "bo/pool a/x")
	expectList(t, "remaining", holdIDs(resumed.Remaining), "ana/tenant a", "ana/session s1", "ana/node n1")

	// Resuming a wider scope lifts nothing inside it.
	r.must(resume("node n1"), resume("tenant a"), resume("tenant b"))
	expectList(t, "remaining", holdIDs(r.must(resume("fleet")).Stop.Remaining), "ana/session s1", "ana/pool a/y")
	r.expect("s1:paused s2:running")
	r.must(resume("session s1"))
	r.expect("s1:running s2:running")
}

func TestRevokeWorksInAScopeThatIsFullOfHolds(t *testing.T) {
	r := newFleet(t, roomy())
	r.run("s1", "a/x")
	for _, reason := range strings.Fields("a b c d e f") {
		command := pause("fleet")
		command.GetAddHold().Hold.Id, command.GetAddHold().Hold.Reason = reason+"/fleet", reason
		r.must(command)
	}
	r.must(revoke("fleet"))
	r.expect("s1:stopping")
	expectList(t, "lifted", holdIDs(r.must(resume("fleet")).Stop.Lifted), "a/fleet", "b/fleet", "c/fleet", "d/fleet", "ana/fleet")
}

func TestResumeAfterRevokeRevivesNothing(t *testing.T) {
	r := newFleet(t, roomy())
	r.run("placed", "a/x")
	r.must(create("", "a/x", "waiting"))
	stale := r.plan()

	r.must(revoke("pool a/x"))
	r.refused(api.RefusalHeld, create("", "a/x", "new"))
	r.must(resume("pool a/x"), stale, stop("placed", time.Minute))
	r.expect("placed:stopping waiting:revoked")
	r.refused(api.RefusalNotRunning, resume("session placed"))

	// The node says that it exited by itself. The order outranks that.
	r.must(report("n1", exited("placed")))
	r.run("new", "a/x")
	r.expect("placed:revoked waiting:revoked new:running")
}

func TestHoldSurvivesDeletingAndRecreatingItsPool(t *testing.T) {
	r := newFleet(t, roomy())
	r.must(pause("pool a/x"), pause("tenant b"), setFleet(1, "a/y"))
	r.must(setFleet(2, "a/x", "b/x"))
	r.refused(api.RefusalHeld, create("", "a/x", "s1"))
	r.refused(api.RefusalHeld, create("", "b/x", "s1"))

	// It can be lifted while the pool is gone, too.
	r.must(setFleet(3), resume("pool a/x"), setFleet(4, "a/x"))
	r.run("s1", "a/x")
	r.expect("s1:running")
}

func TestFleetCannotChangeUnderSessionsOrNodes(t *testing.T) {
	r := newFleet(t, roomy())
	r.run("s1", "a/x")
	r.addNode("n2", "b")
	r.refused(api.RefusalInUse, setFleet(1, "a/y", "b/x"))
	r.refused(api.RefusalInUse, setFleet(1, "a/x"))
	relabelled := setFleet(1, "a/x", "b/x")
	relabelled.GetSetFleet().Fleet.Pools[0].Sensitivity = "restricted"
	r.refused(api.RefusalInUse, relabelled)
	if err := r.do(setFleet(0, "a/x", "b/x"))[0].Err; !errors.Is(err, state.ErrStaleFleet) {
		t.Fatalf("a fleet derived from an old one gave %v", err)
	}
}

func TestRevokedNodeCanOnlyBeRemoved(t *testing.T) {
	r := newFleet(t, roomy())
	r.run("s1", "a/x")
	r.refused(api.RefusalInUse, removeNode("n1"))
	r.must(revoke("node n1"))
	r.refused(api.RefusalNodeRevoked, resume("node n1"))
	r.refused(api.RefusalNodeRevoked, register("n1", machine(4, 2, 1, 4096)))
	if r.do(join("n1", "n1"))[0].Err == nil {
		t.Fatal("a revoked node joined again with its old token")
	}
	r.expect("s1:stopping")
	r.must(removeNode("n1"))
	r.addNode("n1", "shared")
	r.run("s2", "a/x")
	r.expect("s1:revoked s2:running")
}

func TestIdempotencyKeyLastsUntilItsLastSessionIsPruned(t *testing.T) {
	limits := roomy()
	limits.EndedSessions = 0
	r := newFleet(t, limits)
	r.must(create("key", "a/x", "s1", "s2"))
	r.refused(api.RefusalKeyReused, create("key", "a/y", "s3"))

	// A repeat creates nothing, so neither a hold nor the loss of one session changes its answer.
	r.must(stop("s1", 0))
	r.must(pause("fleet"))
	expectList(t, "a repeat", r.must(create("key", "a/x", "s3", "s4")).Sessions, "s1", "s2")
	r.expect("s2:pending")
	r.must(resume("fleet"))
	if r.do(create("", "b/x", "s1"))[0].Err == nil {
		t.Fatal("a stranger took an id that the key still stands for")
	}

	r.must(stop("s2", 0))
	r.do()
	expectList(t, "after pruning", r.must(create("key", "a/y", "s3")).Sessions, "s3")
}

func TestQueueIsBounded(t *testing.T) {
	r := newFleet(t, &wire.Limits{Pending: 3, PendingPerTenant: 2, PendingBytesPerTenant: 1000, EndedSessions: 10})
	large := create("", "a/x", "large")
	large.GetCreateSessions().Specs[0].Files = []*pb.File{{Content: make([]byte, 1000)}}
	r.refused(api.RefusalQueueFull, large)
	r.refused(api.RefusalQueueFull, create("", "a/x", "a1", "a2", "a3"))
	r.expect("")

	// One tenant's full share leaves room for another, up to the fleet's limit.
	r.must(create("", "a/x", "a1", "a2"))
	r.refused(api.RefusalQueueFull, create("", "a/y", "a3"))
	r.must(create("", "b/x", "b1"))
	r.refused(api.RefusalQueueFull, create("", "b/x", "b2"))

	// Ending and placing both make room.
	r.must(stop("b1", 0), r.plan())
	r.must(create("", "a/x", "a3"), create("", "b/x", "b2"))
}

func TestEndedSessionForgetsItsEnvironment(t *testing.T) {
	r := newFleet(t, roomy())
	r.run("s1", "a/x")
	for _, want := range []bool{true, false} {
		if got := bytes.Contains(encode(t, r.store.Snapshot()), []byte("private")); got != want {
			t.Fatalf("the snapshot has the environment: %t, want %t", got, want)
		}
		r.must(report("n1", exited("s1")))
	}
}

func TestCommandsWithPartsMissingHarmNothing(t *testing.T) {
	r := newRig(t)
	if r.do(emptyCommands()[0])[0].Err == nil {
		t.Fatal("an empty bootstrap was accepted")
	}
	r = newFleet(t, roomy())
	r.run("s1", "a/x")
	noOffer := register("n1", nil)
	noOffer.GetRegisterNode().Offer = nil
	r.do(append(emptyCommands(), noOffer, grant("t", "internal", "shared", r.now.Add(time.Hour)), join("t", ""))...)
	r.expect("s1:running")
	restored(t, encode(t, r.store.Snapshot())).Read(func(s *state.State) {
		if nodes := s.Nodes(); len(nodes) != 1 || nodes[0].Problem == "" || s.Cluster().GetLease().AsDuration() != 10*time.Second {
			t.Fatalf("the nodes are %v and the lease is %v", nodes, s.Cluster().GetLease())
		}
	})
}

func TestWatcherIsToldWhatChangedOrToLookAgain(t *testing.T) {
	r := newFleet(t, roomy())
	var cursor state.Cursor
	next := func() (changed []string) {
		r.store.ReadSince(&cursor, func(_ *state.State, ids []string, all bool) {
			if changed = slices.Clone(ids); all {
				changed = []string{"all"}
			}
		})
		return changed
	}
	expectList(t, "at first", next(), "all")
	r.must(create("", "a/x", "s1", "s2"))
	r.must(pause("session s1"))
	expectList(t, "after changes to sessions", next(), "s1", "s2", "s1")
	expectList(t, "with no change", next())
	r.must(pause("pool a/x"))
	expectList(t, "after a wide hold", next(), "all")
}
