package state

import (
	"maps"
	"slices"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// lifting is a resume that has yet to be carried out.
type lifting struct {
	*State
	scope  fleet.Scope
	lifted []*wire.HoldRecord
	// local are the scopes that each node holds by itself.
	local map[string][]fleet.Scope
}

// countFreed counts the sessions that the lifted holds cover, and that nothing else but a ramp will.
func (s *State) countFreed(scope fleet.Scope, nodes map[string]int, lifted []*wire.HoldRecord, local []*pb.Hold) (freed int) {
	if len(lifted) == 0 {
		return 0
	}
	l := lifting{s, scope, lifted, map[string][]fleet.Scope{}}
	for _, hold := range local {
		l.local[hold.GetNode()] = append(l.local[hold.GetNode()], fleet.ScopeOf(hold.GetScope()))
	}
	if scope.Kind != api.ScopeSession && slices.ContainsFunc(lifted, coversAll) {
		freed, nodes = l.countPlaced(nodes), nil
	}
	for session := range s.sessionsIn(scope, nodes) {
		if l.frees(session) {
			freed++
		}
	}
	return freed
}

func (l lifting) frees(session *Session) bool {
	var was bool
	for record := range l.covering(session) {
		if l.stays(record) {
			return false
		}
		was = was || slices.Contains(l.lifted, record)
	}
	return was && session.Termination == nil && !slices.ContainsFunc(l.local[session.Placement.Node], session.in)
}

func (l lifting) stays(record *wire.HoldRecord) bool {
	return coversAll(record) && !slices.Contains(l.lifted, record)
}

// countPlaced counts by pools, and then takes off the exceptions, so that a pause that comes next does not
// wait for a walk over every session. A hold that covers all of the scope must be among the lifted.
func (l lifting) countPlaced(nodes map[string]int) (freed int) {
	for name := range nodes {
		for pool, sessions := range l.nodes[name].perPool {
			if l.freesPool(pool, name) {
				freed += sessions
			}
		}
	}
	for session := range l.exceptions() {
		if session != nil && session.onNode() && l.freesPool(session.Spec.GetPool(), session.Placement.Node) && !l.frees(session) {
			freed--
		}
	}
	return freed
}

func (l lifting) freesPool(pool, node string) bool {
	scopes := wideScopes(pool, node)
	return slices.Contains(scopes[:], l.scope) && !slices.ContainsFunc(scopes[:], func(scope fleet.Scope) bool {
		return slices.ContainsFunc(l.holds[scope], l.stays) || slices.Contains(l.local[node], scope)
	})
}

// exceptions are the sessions that have an order to end or a hold of their own. A node can name one that is nil.
func (l lifting) exceptions() map[*Session]bool {
	sessions := maps.Clone(l.ordered)
	note := func(scope fleet.Scope) {
		if scope.Kind == api.ScopeSession {
			sessions[l.sessions[scope.Name]] = true
		}
	}
	for scope := range l.holds {
		note(scope)
	}
	for _, scopes := range l.local {
		for _, scope := range scopes {
			note(scope)
		}
	}
	return sessions
}
