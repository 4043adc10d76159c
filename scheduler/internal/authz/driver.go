package authz

import (
	"slices"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// orDriver also admits Nomad's task driver, which calls with its host's node certificate. In such a
// call the node owns itself and the Nomad sessions that were placed on it, and nothing else.
func (r rule) orDriver() rule {
	r.roles, r.driver = append(slices.Clip(r.roles), Node), true
	return r
}

// Driver reports whether the caller is a node, in a call that Nomad's task driver makes.
func (c Caller) Driver() bool { return c.driver }

// veiled includes a driver, because Nomad shows its errors and events to a job's author.
func (c Caller) veiled() bool { return c.Confined() || c.driver }

func (c Caller) drives(s *state.State, scope fleet.Scope) bool {
	node, err := c.Node(s)
	if err != nil {
		return false
	}
	if scope.Kind == api.ScopeSession {
		session, err := s.Session(scope.Name)
		return err == nil && node.Drives(session)
	}
	return scope == fleet.Scope{Kind: api.ScopeNode, Name: node.Name}
}
