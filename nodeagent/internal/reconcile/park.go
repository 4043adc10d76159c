package reconcile

import (
	"context"
	"fmt"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/crashpoint"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// tryToPark freezes a session that has been idle since then, and records it as parked. If anything
// has come meanwhile, or a step fails, the session runs on.
func (w *worker) tryToPark(ctx context.Context, since time.Time) (recorded bool) {
	undisturbed := func() bool {
		w.r.mu.Lock()
		defer w.r.mu.Unlock()
		return !w.r.busyAfter(w.s, since)
	}
	w.r.update(func() { w.s.seat = moving })
	freezing, cancel := context.WithTimeout(ctx, freezeTimeout)
	defer cancel()
	err := w.machine.Freeze(freezing)
	crashpoint.Reach("park: frozen")
	if err == nil && undisturbed() {
		// The disk may be slow, and until the servers are told it is not too late to go back.
		if err = w.save(); err == nil && undisturbed() {
			w.quietSince = since
			return true
		}
	}
	w.note(err, "park the session")
	w.r.update(func() { w.s.seat = seated })
	return false
}

// leave parks a VM that has no choice: it is warm, its record says parked, or the servers have taken its cores.
func (w *worker) leave(ctx context.Context) error {
	if err := w.machine.Freeze(ctx); err != nil {
		return fmt.Errorf("its VM could not be parked: %w", err)
	}
	if w.run != nil {
		// Even without the record, the next process thaws nothing on cores that the servers have taken.
		w.note(w.save(), "record the session")
	}
	w.quietSince = time.Now()
	return w.vacate()
}

// vacate moves a frozen VM off its cores, and only then lets the servers know.
func (w *worker) vacate() error {
	crashpoint.Reach("park: recorded")
	if err := w.moveAside(); err != nil {
		return err
	}
	crashpoint.Reach("park: moved")
	w.r.admission.release(w.assignment.GetSession())
	w.log.Info().Msg("parked")
	w.r.update(func() {
		w.s.seat = parked
		w.r.announce()
	})
	return nil
}

// moveAside is for what a freeze does not stop: a shim, and the kernel's work when the VM is killed.
func (w *worker) moveAside() error {
	if err := w.machine.Repin(w.r.admission.aside(w.machine.CPUs())); err != nil {
		return fmt.Errorf("its VM could not be moved off its cores: %w", err)
	}
	return nil
}

// parkedStatus is nil once the servers have shown that they know all there is to know.
func (r *Reconciler) parkedStatus(s *session) *wire.Parked {
	if s.seat != parked || s.vm == nil {
		return nil
	}
	theirs := turnOf(s.assignment)
	// A warm VM takes no second turn, whichever a restore names.
	if theirs.hasCores() && (theirs.is(s.turn) || s.assignment.GetWarm()) {
		// A wake is asked for afterwards, so that an offer without those cores can come in between.
		return &wire.Parked{Wakes: theirs.wakes}
	}
	if !theirs.hasCores() && r.wantsWake(s) && !s.assignment.GetWaking() {
		return &wire.Parked{Wakes: theirs.wakes, Wake: true}
	}
	return nil
}
