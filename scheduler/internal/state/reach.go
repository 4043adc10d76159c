package state

import (
	"cmp"
	"slices"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
)

func (s *Session) in(scope fleet.Scope) bool {
	scopes := s.scopes()
	return slices.Contains(scopes[:], scope)
}

func (s *State) pendingIn(scope fleet.Scope) (sessions []*Session) {
	if scope.Kind == api.ScopeSession { // The commonest stop must not cost the length of the queue.
		if session := s.sessions[scope.Name]; session.Pending() {
			sessions = append(sessions, session)
		}
		return sessions
	}
	for session := range s.Pending() {
		if session.in(scope) {
			sessions = append(sessions, session)
		}
	}
	return sessions
}

// countPending does not walk the queue for the scopes that a tenant can stop, many times a second.
func (s *State) countPending(scope fleet.Scope) int {
	switch scope.Kind {
	case api.ScopePool:
		return s.queuedPerPool[scope.Name]
	case api.ScopeTenant:
		return s.backlogs[scope.Name].sessions
	}
	return len(s.pendingIn(scope))
}

// reach counts the placed sessions in a scope by node. It costs by nodes, not by sessions.
func (s *State) reach(scope fleet.Scope) map[string]int {
	reach := map[string]int{}
	if scope.Kind == api.ScopeSession {
		if session := s.sessions[scope.Name]; session.onNode() {
			reach[session.Placement.Node] = 1
		}
		return reach
	}
	for _, node := range s.nodes {
		if sessions := node.sessionsIn(scope); sessions > 0 {
			reach[node.Name] = sessions
		}
	}
	return reach
}

// sessionsIn counts the node's sessions in a scope that is wider than one session.
func (n *Node) sessionsIn(scope fleet.Scope) int { return n.sumIn(scope, n.perPool) }

// sumIn adds up the counts of the pools that such a scope covers on the node.
func (n *Node) sumIn(scope fleet.Scope, perPool map[string]int) (total int) {
	if scope.Kind == api.ScopePool {
		return perPool[scope.Name]
	}
	for pool, sessions := range perPool {
		if scopes := wideScopes(pool, n.Name); slices.Contains(scopes[:], scope) {
			total += sessions
		}
	}
	return total
}

// wideScopes are those that cover all of a pool's sessions on a node.
func wideScopes(pool, node string) [4]fleet.Scope {
	scopes := fleet.ScopesOver("", pool, node)
	return [4]fleet.Scope(scopes[:4])
}

func byKindAndName(a, b fleet.Scope) int {
	return cmp.Or(cmp.Compare(a.Kind, b.Kind), cmp.Compare(a.Name, b.Name))
}

// overlap reports whether a hold on one scope covers all or part of the other.
func (s *State) overlap(a, b fleet.Scope) bool {
	if b.Kind == api.ScopeSession || b.Kind == api.ScopeNode && a.Kind != api.ScopeSession {
		a, b = b, a
	}
	switch {
	case a == b || a.Kind == api.ScopeFleet || b.Kind == api.ScopeFleet:
		return true
	case a.Kind == api.ScopeSession:
		return s.sessions[a.Name].in(b)
	case a.Kind == api.ScopeNode:
		return s.nodes[a.Name].sessionsIn(b) > 0
	}
	return a.Kind != b.Kind && fleet.TenantOf(a.Name) == fleet.TenantOf(b.Name)
}

// HoldsLocally reports whether a node's own hold covers any of the sessions that it has in a scope.
func (s *State) HoldsLocally(hold *pb.Hold, scope fleet.Scope) bool {
	node, held := s.nodes[hold.GetNode()], fleet.ScopeOf(hold.GetScope())
	if node == nil {
		return false
	}
	for _, session := range node.sessions {
		if session.in(held) && session.in(scope) {
			return true
		}
	}
	return false
}
