package reconcile

import (
	"context"
	"fmt"
	"sync"

	"github.com/bulkhead-fleet/bulkhead/internal/crashpoint"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// wantsWake is false under a hold, since the session could not use the cores.
func (r *Reconciler) wantsWake(s *session) bool {
	return (s.calls > 0 || s.stirred || s.assignment.GetTermination() != nil) && !s.doomed && !r.isHeld(s)
}

// awaitWake returns nil once a parked VM is on the cores of a new turn.
func (w *worker) awaitWake(ctx context.Context) error {
	var next turn
	var asked bool
	given := func() bool {
		// A request or some output may have left the guest just as it froze.
		w.s.stirred = w.s.stirred || w.s.stirredAfter(w.quietSince)
		if wants := w.r.wantsWake(w.s); wants != asked {
			asked = wants
			w.r.announce()
		}
		next = turnOf(w.s.assignment)
		return next.hasCores() && !next.is(w.s.turn) && !w.assignment.GetWarm() && w.r.mayTakeCores(w.s)
	}
	var warn sync.Once
	for {
		done, err := w.r.awaitFor(ctx, parkedConfinePeriod, given)
		if err != nil {
			return err
		}
		if !done {
			if err := w.moveAside(); err != nil {
				return err
			}
			continue
		}
		if err = w.admit(next); err == nil {
			w.log.Info().Uints32("cpus", next.cpus).Msg("waking")
			return w.sit(next)
		}
		warn.Do(func() { w.note(err, "wake the session yet") })
		transport.Sleep(ctx, period)
		// Ending the turn unused has the servers choose again. One of its cores may have gone offline.
		if w.pool.Parks(w.assignment.GetSpec()) {
			w.r.update(func() {
				w.s.turn = next
				w.r.announce()
			})
		}
	}
}

// sit moves a frozen VM onto cores that it was admitted to, and leaves the thaw to converge. It does
// not wait for the record: one that still says parked is safe, and keepRecord catches up.
func (w *worker) sit(next turn) error {
	if err := w.machine.Repin(wire.Convert[int](next.cpus)); err != nil {
		return fmt.Errorf("its VM could not be moved onto its cores: %w", err)
	}
	crashpoint.Reach("wake: moved")
	w.r.update(func() { w.s.turn, w.s.seat, w.s.stirred = next, seated, false })
	crashpoint.Reach("wake: thawed")
	return nil
}
