package state_test

import (
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

func TestANewStreamSkipsTheSnapshotOnlyIfTheNodeHasItAll(t *testing.T) {
	first := func(store *state.Store, mark []byte) (update *wire.FollowResponse) {
		view := state.ResumeView(mark)
		store.Read(func(s *state.State) {
			node, _ := s.Node("n1")
			update = view.Next(s, node)
		})
		return update
	}
	r := newFleet(t, roomy())
	r.run("s1", "a/x")
	mark := first(r.store, nil).GetMark()

	r.must(create("", "a/x", "elsewhere"))
	if update := first(restored(t, encode(t, r.store.Snapshot())), mark); update.GetSnapshot() || len(update.GetAssignments()) > 0 {
		t.Errorf("a leader that came from a snapshot told a node that is up to date %v", update)
	}

	// After a restore, the same index may stand for other sessions.
	other := newFleet(t, roomy())
	other.now = other.now.Add(time.Nanosecond)
	other.run("s2", "a/x")
	r.must(r.plan())
	for what, store := range map[string]*state.Store{"another history": other.store, "a change": r.store} {
		if update := first(store, mark); !update.GetSnapshot() || len(update.GetAssignments()) == 0 {
			t.Errorf("after %s the node was told %v", what, update)
		}
	}
}
