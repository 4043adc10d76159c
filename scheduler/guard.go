package scheduler

import (
	"net/http"

	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
)

// TenantLimits are what one server allows each tenant's tokens together. A zero is given its default.
type TenantLimits = authz.Limits

// DefaultTenantLimits returns those defaults.
func DefaultTenantLimits() TenantLimits { return authz.DefaultLimits() }

// guard lets through the calls that the role table and the tenants' limits allow.
func (s *server) guard(handler http.Handler) http.Handler {
	return authz.Guard(s.state, s.emit, s.limiter.Limit(handler))
}
