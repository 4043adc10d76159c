package state

import (
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
)

// checkExceptions only refuses, so a leader whose clock is wrong does no lasting harm.
func (s *State) checkExceptions(pool *fleet.Pool) error {
	if !fleet.ExceptionsExpired(pool.Spec, time.Unix(0, s.now)) {
		return nil
	}
	return refuse(api.RefusalExceptionExpired, "cannot create a session in pool %s: its exceptions expired at %s; remove those that `bulkhead exceptions` lists for it, or apply a later exception_expires",
		pool.Name, pool.Spec.GetExceptionExpires().AsTime().Format(time.RFC3339))
}
