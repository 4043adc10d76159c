package state_test

import (
	"testing"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

func TestAChangeOfOnDisconnectReachesRunningSessions(t *testing.T) {
	r := newFleet(t, roomy())
	r.run("s1", "a/x")
	r.run("s2", "a/y")
	var view state.View
	next := func() (update *wire.FollowResponse) {
		r.store.Read(func(s *state.State) {
			node, _ := s.Node("n1")
			update = view.Next(s, node)
		})
		return update
	}
	next()

	for i, word := range []string{api.OnDisconnectKeepRunning, api.OnDisconnectFreeze} {
		command := setFleet(uint64(i+1), "a/x", "a/y", "b/x")
		pool := command.GetSetFleet().GetFleet().GetPools()[0]
		pool.OnDisconnect, pool.Memory = word, "256MiB"
		r.must(command)
		told := next().GetAssignments()
		if len(told) != 1 || told[0].GetSession() != "s1" || told[0].GetPool().GetOnDisconnect() != word || told[0].GetPool().GetMemory() != "128MiB" {
			t.Fatalf("the node was told %v, want only s1, with %s and its old size", told, word)
		}
	}

	restored(t, encode(t, r.store.Snapshot())).Read(func(s *state.State) {
		for session := range s.Sessions(0) {
			if want := session.ID == "s1"; session.Pool.KeepRunning != want {
				t.Errorf("that %s may keep running is %t, want %t", session.ID, !want, want)
			}
		}
	})
}
