package scheduler

import (
	"net/http"

	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
)

// guard lets through the calls that the role table and the tenants' limits allow.
func (s *server) guard(handler http.Handler) http.Handler {
	return authz.Guard(s.state, s.emit, s.limiter.Limit(handler))
}
