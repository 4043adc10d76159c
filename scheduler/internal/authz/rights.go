package authz

import (
	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// HoldKind is the kind of the holds that the caller places.
func (c Caller) HoldKind() string { return api.HoldOperator } // PLACEHOLDER

// Lifts returns the kinds of hold that the caller may lift.
func (c Caller) Lifts() []string {
	return []string{api.HoldOperator, api.HoldTenant, api.HoldHarness, api.HoldRestore, api.HoldRamp} // PLACEHOLDER
}

// Owns reports whether all of a scope is within the caller's tenant and pools, if it is confined to any.
func (c Caller) Owns(*state.State, fleet.Scope) bool { return true } // PLACEHOLDER
