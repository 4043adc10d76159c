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
	// Sessions have not ended. Of them, Parked have no cores, and Frozen have cores and do not run.
	Sessions, Parked, Frozen int
	// Warm are the VMs that are ready to be claimed.
	Warm int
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
		if s.assignment.GetWarm() {
			if s.offer != nil && s.seat == parked {
				status.Warm++
			}
			continue
		}
		status.Sessions++
		if s.vm != nil && s.seat == parked {
			status.Parked++
		} else if s.vm != nil && s.seat == seated && s.frozen {
			status.Frozen++
		}
	}
	return status
}
