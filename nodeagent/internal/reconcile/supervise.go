package reconcile

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"sync"
	"syscall"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
)

// savePeriod is the most lifetime that a session gains from a crash of the node agent.
const savePeriod = 30 * time.Second

// supervise runs the command to its exit, unless something else ends the session first. No call to
// the guest has a deadline, because a pause may last any time; the session's lifetime bounds them all.
func (w *worker) supervise(ctx context.Context, adopted bool) (exitCode int, err error) {
	ctx, end := context.WithCancelCause(ctx)
	var helpers sync.WaitGroup
	defer helpers.Wait()
	defer end(nil)

	// A new session's first record is written while its guest's clock is set.
	recorded := make(chan error, 1)
	helpers.Go(func() {
		var err error
		if !adopted {
			err = w.save()
		}
		recorded <- err
		w.keepRecord(ctx)
	})
	helpers.Go(func() { end(w.watchVM(ctx)) })
	helpers.Go(func() { end(w.tendCores(ctx)) })
	helpers.Go(func() { end(w.watchLifetime(ctx)) })
	helpers.Go(func() { end(w.watchForStop(ctx, &helpers)) })
	if exitCode, err = w.runCommand(ctx, recorded); err != nil {
		return 0, cmp.Or(context.Cause(ctx), err)
	}
	w.copyArtifacts(ctx)
	return exitCode, nil
}

// watchVM returns when the VMM has died.
func (w *worker) watchVM(ctx context.Context) error {
	select {
	case <-ctx.Done():
		return nil
	case <-w.machine.Done():
		return w.machine.Err()
	}
}

// keepRecord saves the lifetime used now and then, and a wake or a change of on_disconnect, timeout or tripwires
// at once: an agent that starts while the node is cut off has only the record to go by.
func (w *worker) keepRecord(ctx context.Context) {
	for saved := time.Now(); ; saved = time.Now() {
		due := func() bool {
			now, recorded := w.s.assignment, w.run.GetAssignment()
			return time.Since(saved) >= savePeriod || w.run.GetParked() && w.s.answers() ||
				now.GetPool().GetOnDisconnect() != recorded.GetPool().GetOnDisconnect() || !proto.Equal(now.GetTimeout(), recorded.GetTimeout()) ||
				!proto.Equal(now.GetTripwires(), recorded.GetTripwires()) || !maps.Equal(now.GetTrips(), recorded.GetTrips())
		}
		if w.r.await(ctx, due) != nil {
			return
		}
		w.note(w.save(), "record the session")
	}
}

func (w *worker) watchLifetime(ctx context.Context) error {
	var over error
	err := w.r.await(ctx, func() bool {
		switch timeout := w.s.assignment.GetTimeout().GetLength(); {
		case w.s.elapsed >= w.pool.TTL:
			over = fmt.Errorf("it reached its pool's ttl of %s", w.pool.TTL)
		case timeout != nil && w.s.elapsed-w.s.timeoutFrom >= timeout.AsDuration():
			over = fmt.Errorf("it reached its timeout of %s", timeout.AsDuration())
		}
		return over != nil
	})
	return cmp.Or(err, over)
}

// watchForStop gives the command its grace, unless the session is held: it must not run again.
// A parked one spends its grace waiting for cores.
func (w *worker) watchForStop(ctx context.Context, helpers *sync.WaitGroup) error {
	if err := w.r.await(ctx, func() bool { return w.s.assignment.GetTermination() != nil }); err != nil {
		return err
	}
	ordered := time.Now()
	helpers.Go(func() {
		if w.r.await(ctx, func() bool { return w.s.started && w.s.answers() }) != nil {
			return
		}
		if err := w.machine.Guest().Signal(ctx, api.MainProcess, int(syscall.SIGTERM)); err != nil {
			w.log.Debug().Err(err).Msg("cannot signal the command")
		}
	})
	return cmp.Or(w.r.await(ctx, func() bool {
		return w.r.isHeld(w.s) || time.Since(ordered) >= w.s.assignment.GetTermination().GetGrace().AsDuration()
	}), errStopped)
}

// keepTime sets the guest's clock at the start and after each thaw, and again if another came while it did so.
func (w *worker) keepTime(ctx context.Context) {
	var thaws int
	behind := func() bool {
		thaws = w.s.thaws
		return w.s.clockSetAfter < thaws && !w.s.frozen
	}
	set := func(ctx context.Context) error {
		err := w.machine.Guest().SetClock(ctx, time.Now())
		// Calls go ahead even if this has failed: the guest may refuse, and they show if it is unreachable.
		w.r.mu.Lock()
		defer w.r.mu.Unlock()
		w.s.clockSetAfter = thaws
		w.r.notify()
		return err
	}
	for ctx.Err() == nil && w.r.await(ctx, behind) == nil {
		if err := w.callGuest(ctx, "set the guest's clock", set); ctx.Err() == nil {
			w.note(err, "keep the guest's time")
		}
	}
}
