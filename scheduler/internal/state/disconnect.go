package state

import (
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// announceOnDisconnect tells the nodes of each placed session whose pool's on_disconnect has changed.
//
// A session's own Pool takes up keep_running, and never goes back: a node that is cut off may have
// heard of the first change and not of the second, so no receipt may promise that it freezes.
func (s *State) announceOnDisconnect(was *fleet.Compiled) {
	changed := map[string]bool{}
	for name := range s.livePerPool {
		if before, after := was.Pools[name], s.fleet.Pools[name]; before != nil && after != nil && before.KeepRunning != after.KeepRunning {
			changed[name] = true
		}
	}
	if len(changed) == 0 {
		return
	}
	spared := map[*fleet.Pool]*fleet.Pool{}
	for _, node := range s.Nodes() {
		for _, session := range node.sortedSessions() {
			if !changed[session.Spec.GetPool()] {
				continue
			}
			if spared[session.Pool] == nil {
				spared[session.Pool] = session.Pool.WithKeepRunning(true)
			}
			if !session.Pool.KeepRunning {
				count(node.keepRunning, session.Spec.GetPool(), +1)
			}
			s.preserve(session)
			session.Pool = spared[session.Pool]
			s.touchSession(session)
		}
	}
}

// assignmentOf gives the node the pool as it was placed, but with today's on_disconnect, grants and tripwires.
func (s *State) assignmentOf(session *Session) *wire.Assignment {
	assignment := session.assignment()
	if pool := s.fleet.Pools[session.Spec.GetPool()]; pool != nil {
		assignment.Pool = session.Pool.WithKeepRunning(pool.KeepRunning).Spec
		assignment.Tripwires = pool.Spec.GetTripwires()
		assignment.Grants, assignment.WorkloadApi = session.withDecoys(s.grants[pool.Name]), pool.Spec.GetWorkloadApi() && !s.Supervised(pool.Name)
	}
	if id, err := s.IdentityOf(session); err == nil {
		assignment.SpiffeId = id.String()
	}
	return assignment
}
