package reconcile

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
)

// Watchdog freezes the VMs when the lease ends, even if this process cannot.
type Watchdog interface {
	Extend(ctx context.Context, until time.Duration, spare ...string) error
}

// Extend tells the watchdog first, so that nothing thaws unguarded. If that works, the lease is
// extended, and the error is why the node is unfit for new sessions.
func (r *Reconciler) Extend(ctx context.Context, until time.Duration) (problem error) {
	r.guarding.Lock()
	defer r.guarding.Unlock()
	if err := r.tellWatchdog(ctx, until); err != nil {
		return err
	}
	r.update(func() { r.leaseEnd, problem = until, cmp.Or(r.problem, r.overdue()) })
	r.lapse.Reset(until - host.Uptime())
	return problem
}

func (r *Reconciler) watchLease() {
	for {
		select {
		case <-r.lapse.C:
			r.update(func() {})
		case <-r.lifetime.Done():
			return
		}
	}
}

// tellWatchdog is called with guarding held.
func (r *Reconciler) tellWatchdog(ctx context.Context, until time.Duration) error {
	r.mu.Lock()
	r.toldSpared = r.sparedVMs()
	spare := r.toldSpared
	r.mu.Unlock()
	return r.Watchdog.Extend(ctx, until, spare...)
}

// keepWatchdogTold does not leave a change in what is spared to the next renewal, which may never come.
func (r *Reconciler) keepWatchdogTold() {
	for r.await(r.lifetime, func() bool { return r.leased() && !slices.Equal(r.sparedVMs(), r.toldSpared) }) == nil {
		r.guarding.Lock()
		// Only Extend changes leaseEnd. A watchdog that cannot be reached is its to report, too.
		_ = r.tellWatchdog(r.lifetime, r.leaseEnd)
		r.guarding.Unlock()
	}
}

// leased is false until the servers have been heard, since what a record says may have been revoked.
func (r *Reconciler) leased() bool { return r.applied != nil && host.Uptime() < r.leaseEnd }

// spared reports whether a VM is left as it is when there is no lease. It is not thawed without one.
func (r *Reconciler) spared(s *session) bool {
	return s.assignment.GetPool().GetOnDisconnect() == api.OnDisconnectKeepRunning &&
		s.vm != nil && s.cancelBoot == nil && s.onItsCores() && !s.doomed && !r.isHeld(s)
}

func (r *Reconciler) sparedVMs() (ids []string) {
	for _, s := range r.sessions {
		if r.spared(s) {
			ids = append(ids, s.vm.ID())
		}
	}
	slices.Sort(ids)
	return ids
}
