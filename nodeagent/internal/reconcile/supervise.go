package reconcile

import (
	"cmp"
	"context"
	"encoding/pem"
	"errors"
	"fmt"
	"maps"
	"sync"
	"syscall"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/crashpoint"
	"github.com/bulkhead-fleet/bulkhead/internal/lease"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestclient"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/spool"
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

// runCommand is the same for an adopted VM: the guest binds and starts only once.
func (w *worker) runCommand(ctx context.Context, recorded <-chan error) (exitCode int, err error) {
	if err := <-recorded; err != nil {
		return 0, err
	}
	crashpoint.Reach("create: recorded")
	if err := w.r.await(ctx, w.s.answers); err != nil {
		return 0, err
	}
	started := sync.OnceFunc(func() {
		crashpoint.Reach("create: started")
		w.r.update(func() {
			w.s.started = true
			w.r.announce()
		})
		w.log.Info().Str("isolation", w.run.GetIsolation()).Msg("running")
		w.r.record(w.assignment, audit.KindSession, "run", "with isolation "+w.run.GetIsolation())
	})
	var warn sync.Once
	keep := func(output guestclient.Output) error {
		w.s.writing.begin()
		defer w.s.writing.end()
		if err := w.output.Write(ctx, spool.Chunk{Offset: output.Offset, Stderr: output.Stderr, Data: output.Data}); err != nil {
			warn.Do(func() { w.note(err, "keep all of the output") })
		}
		return nil
	}
	err = w.callGuest(ctx, "start the command", func(ctx context.Context) (err error) {
		exitCode, err = w.machine.Guest().Run(ctx, w.binding(), w.mainProcess(), w.output.Offset(), started, keep)
		return err
	})
	return exitCode, err
}

// callGuest repeats a call until the guest has answered it, one way or the other.
func (w *worker) callGuest(ctx context.Context, action string, call func(context.Context) error) (refusal error) {
	err := lease.Retry(ctx, w.log, action, func(ctx context.Context) error {
		err := call(ctx)
		if _, refused := errors.AsType[*guestclient.Error](err); refused {
			refusal = fmt.Errorf("cannot %s: %w", action, err)
			return nil
		}
		return err
	})
	return cmp.Or(err, refusal)
}

func (w *worker) binding() guestclient.Binding {
	binding := guestclient.Binding{Hostname: w.assignment.GetSession(), Env: w.run.GetEnv(), User: w.run.GetUser(), Workdir: w.run.GetWorkdir()}
	if ca := w.run.GetCaCertificate(); ca != nil {
		binding.CA = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: ca})
	}
	for _, file := range w.assignment.GetSpec().GetFiles() {
		binding.Files = append(binding.Files, guestclient.File{Path: file.GetPath(), Content: file.GetContent(), Mode: cmp.Or(file.GetMode(), 0o644)})
	}
	return binding
}

func (w *worker) mainProcess() guestclient.Process {
	spec := w.assignment.GetSpec()
	process := guestclient.Process{ID: api.MainProcess, Argv: w.run.GetArgv(), Stdin: spec.GetStdin()}
	if size := spec.GetTerminal(); size != nil {
		process.Terminal = &guestclient.Size{Rows: uint16(size.GetRows()), Columns: uint16(size.GetColumns())}
	}
	return process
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
