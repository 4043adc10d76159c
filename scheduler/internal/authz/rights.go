package authz

import (
	"slices"
	"strings"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// Confined reports whether the caller's token is a tenant's, and so knows of no other tenant.
func (c Caller) Confined() bool { return c.Tenant != "" }

// HoldKind is the kind of the holds that the caller places.
func (c Caller) HoldKind() string {
	switch {
	case c.Role == Harness:
		return api.HoldHarness
	case c.Confined():
		return api.HoldTenant
	}
	return api.HoldOperator
}

// Lifts returns the kinds of hold that the caller may lift.
func (c Caller) Lifts() []string {
	switch c.Role {
	case Operator:
		return []string{api.HoldOperator, api.HoldTenant, api.HoldHarness, api.HoldRamp, api.HoldTripwire, api.HoldRestore}
	case OnCall: // A restore's hold stands in for stops that were lost, and an operator has to place those again.
		return []string{api.HoldOperator, api.HoldTenant, api.HoldHarness, api.HoldRamp, api.HoldTripwire}
	case TenantAdmin:
		return []string{api.HoldTenant, api.HoldHarness}
	case Harness:
		return []string{api.HoldHarness}
	}
	return nil
}

// Owns reports whether all of a scope is within the caller's tenant and pools, if it is confined to any.
func (c Caller) Owns(s *state.State, scope fleet.Scope) bool {
	if c.driver {
		return c.drives(s, scope)
	}
	if !c.Confined() {
		return true
	}
	switch scope.Kind {
	case api.ScopeSession:
		session, err := s.Session(scope.Name)
		// A tenant could otherwise work in a drill's session while require_drill keeps its own out, or sway the drill.
		return err == nil && c.OwnsPool(session.Spec.GetPool()) && (!session.Spec.GetDrill() || c.Role != Harness && c.Role != TenantAdmin)
	case api.ScopePool:
		return c.OwnsPool(scope.Name)
	case api.ScopeTenant:
		return scope.Name == c.Tenant && len(c.Pools) == 0
	}
	return false
}

// OwnsPool goes by the name alone, and so says nothing of whether the pool exists.
func (c Caller) OwnsPool(pool string) bool {
	if len(c.Pools) > 0 {
		return slices.Contains(c.Pools, pool)
	}
	return !c.Confined() || fleet.TenantOf(pool) == c.Tenant
}

// CheckOwns is Owns with an error for the caller, which is the same whether or not the scope exists.
func (c Caller) CheckOwns(s *state.State, scope fleet.Scope) error {
	switch {
	case c.Owns(s, scope):
		return nil
	case scope.Kind == api.ScopeSession:
		return state.NoSession(scope.Name)
	case c.driver:
		return transport.Errorf(connect.CodePermissionDenied, "node %s may ask only about itself", c.Name)
	}
	return c.Outside(scope.String())
}

// Outside refuses something that is beyond a confined caller's tenant or pools.
func (c Caller) Outside(what string) error {
	within := "tenant " + c.Tenant
	if len(c.Pools) > 0 {
		within = strings.Join(c.Pools, ", ")
	}
	return transport.Errorf(connect.CodePermissionDenied, "token %s is confined to %s, and cannot reach %.160s; check the name, or use another token", c.Name, within, what)
}

// Session is State.Session for the caller, to whom another's session does not exist.
func (c Caller) Session(s *state.State, id string) (*state.Session, error) {
	if err := c.CheckOwns(s, fleet.Scope{Kind: api.ScopeSession, Name: id}); err != nil {
		return nil, err
	}
	return s.Session(id)
}
