package reconcile

import (
	"cmp"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
)

// Status is the node at one moment, for its monitors.
type Status struct {
	// Lease is what is left of the lease.
	Lease time.Duration
	// Sessions have not ended. Frozen are those of them whose VMs do not run.
	Sessions, Frozen int
	// Problem is why the node is unfit for new sessions.
	Problem error
}

// Status asks nothing of the kernel, so that it cannot hold up a freeze.
func (r *Reconciler) Status() Status {
	r.mu.Lock()
	defer r.mu.Unlock()
	status := Status{Lease: max(0, r.leaseEnd-host.Uptime()), Problem: cmp.Or(r.localProblem(), r.problem, r.overdue())}
	for _, s := range r.sessions {
		if s.outcome != nil {
			continue
		}
		status.Sessions++
		if s.vm != nil && s.frozen {
			status.Frozen++
		}
	}
	return status
}
