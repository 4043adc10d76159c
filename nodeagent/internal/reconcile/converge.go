package reconcile

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/local"
)

// freezeTimeout bounds one pass. A freeze that takes longer stays in force, and unconfirmed.
const freezeTimeout = time.Second

// converge freezes what may not run and thaws what may. It asks the kernel each time, since the
// watchdog and `node local pause` freeze too. The caller holds the lock.
func (r *Reconciler) converge() {
	ctx, cancel := context.WithTimeout(context.Background(), freezeTimeout)
	defer cancel()
	leased, destroying := r.leased(), r.destroying()
	var unfrozen, unthawed bool
	var allowed, stopping []*session
	var settles []func()
	for _, s := range r.sessions {
		if s.loose {
			unfrozen = true
		}
		if s.vm == nil {
			continue
		}
		held := r.isHeld(s)
		if held && !s.held {
			s.holds++
		}
		s.held = held
		stopped, away := s.doomed || held, !s.onItsCores()
		settles = append(settles, s.audience.tell(s.assignment, leased && !stopped)...)
		if !stopped && !away && (leased || r.spared(s)) {
			allowed, s.confirmed = append(allowed, s), time.Time{}
			continue
		}
		if !stopped && !away {
			unthawed = true
		}
		// No other process thaws, and a pass must stay quick however many VMs are parked, or are being adopted as such.
		if s.seat != seated && time.Since(s.confirmed) < period {
			continue
		}
		s.vm.BeginFreeze()
		stopping = append(stopping, s)
	}
	for _, s := range stopping {
		if !r.freeze(ctx, s) {
			unfrozen = true
		}
	}
	for _, settle := range settles {
		settle()
	}
	for _, s := range allowed {
		if !r.thaw(s, destroying || s.audience.awaited) {
			unthawed = true
		}
	}

	r.advance(&r.progress.frozen, !unfrozen)
	// A VM that waits for the Keeper counts once it is frozen. The servers know which those are.
	r.advance(&r.progress.destroyed, !destroying && (!unfrozen || !r.keeping()))
	r.advance(&r.progress.thawed, !unthawed)
	r.notify()
}

func (r *Reconciler) advance(progress **wire.Position, reached bool) {
	if reached && *progress != r.applied {
		*progress = r.applied
		r.announce()
	}
}

// freeze also cancels a boot, which starts afresh later: a kernel frozen while it boots may not finish.
func (r *Reconciler) freeze(ctx context.Context, s *session) bool {
	err := s.vm.Freeze(ctx)
	if s.cancelBoot != nil {
		s.cancelBoot()
	}
	if !s.frozen {
		s.forTurn = !s.onItsCores() // The servers record parks and wakes.
	}
	if err != nil {
		r.Log.Error().Err(err).Str("session", s.assignment.GetSession()).Msg("cannot freeze; trying again")
	} else if s.confirmed = time.Now(); !s.frozen && !s.forTurn {
		r.Log.Info().Str("session", s.assignment.GetSession()).Bool("leased", r.leased()).Msg("frozen")
		r.record(s.assignment, audit.KindStop, "freeze", r.whyFrozen(s))
	}
	s.frozen = true
	return err == nil
}

// thaw is told to wait while condemned VMs are being destroyed, so that nothing runs beside what must be gone.
func (r *Reconciler) thaw(s *session, wait bool) bool {
	frozen, err := s.vm.Frozen()
	switch {
	case err != nil || !frozen:
	case s.cancelBoot != nil:
		s.cancelBoot() // Another process has frozen it in the middle of its boot.
	case !wait:
		err = r.local.WhileCurrent(func() error {
			// The lease may have ended since this pass began, and be the very reason for the freeze.
			if !r.leased() {
				return nil
			}
			frozen = false
			return s.vm.Thaw()
		})
		if err == nil && !frozen {
			s.thaws++
			if !s.forTurn {
				r.Log.Info().Str("session", s.assignment.GetSession()).Msg("thawed")
				r.record(s.assignment, audit.KindStop, "thaw", "")
			}
			s.forTurn = false
		}
	}
	if err != nil && !errors.Is(err, local.ErrStale) {
		r.Log.Error().Err(err).Str("session", s.assignment.GetSession()).Msg("cannot thaw; trying again")
		return false
	}
	s.frozen = frozen
	return !frozen
}

func (r *Reconciler) isHeld(s *session) bool {
	return s.isUnder(r.held, r.Node.Name) || r.isHeldLocally(s) || s.audience.holds(s.assignment)
}

func (s *session) isUnder(held map[fleet.Scope]bool, node string) bool {
	scopes := fleet.ScopesOver(s.assignment.GetSession(), s.assignment.GetSpec().GetPool(), node)
	return slices.ContainsFunc(scopes[:], func(scope fleet.Scope) bool { return held[scope] })
}

func (r *Reconciler) destroying() bool {
	for _, s := range r.sessions {
		if s.doomed && s.outcome == nil && !s.awaitsKeeper() {
			return true
		}
	}
	return false
}

// overdue names a VM that will not go. If it is condemned, it also holds up every thaw and start.
func (r *Reconciler) overdue() error {
	for id, s := range r.sessions {
		if !s.dying.IsZero() && time.Since(s.dying) > destroyTimeout {
			return fmt.Errorf("the VM of session %s cannot be destroyed; the node's log says why", id)
		}
	}
	return nil
}

// account charges running and parked sessions for the time since it was last called. Past the lease's end the
// watchdog had them frozen, even if this process was not there to see it, unless it spared them.
func (r *Reconciler) account() {
	now := host.Uptime()
	passed, leased := now-r.accounted, max(0, min(now, r.leaseEnd)-r.accounted)
	r.accounted = now
	for _, s := range r.sessions {
		if s.vm == nil || s.cancelBoot != nil || s.held || s.frozen && s.onItsCores() {
			continue
		}
		ran := leased
		if leased < passed && r.spared(s) {
			if frozen, _ := s.vm.Frozen(); !frozen {
				ran = passed
			}
		}
		s.elapsed += ran
	}
}
