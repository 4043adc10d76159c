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

const (
	confinePeriod = 2 * time.Second
	// savePeriod is the most lifetime that a session gains from a crash of the node agent.
	savePeriod = 30 * time.Second
)

// supervise runs the command to its exit, unless something else ends the session first. No call to
// the guest has a deadline, because a pause may last any time; the session's lifetime bounds them all.
func (w *worker) supervise(ctx context.Context) (exitCode int, err error) {
	ctx, end := context.WithCancelCause(ctx)
	var helpers sync.WaitGroup
	defer helpers.Wait()
	defer end(nil)

	helpers.Go(func() { end(w.watchVM(ctx)) })
	helpers.Go(func() { end(w.watchLifetime(ctx)) })
	helpers.Go(func() { end(w.watchForStop(ctx, &helpers)) })
	helpers.Go(func() { w.keepTime(ctx) })
	helpers.Go(func() { w.keepRecord(ctx) })
	if exitCode, err = w.runCommand(ctx); err != nil {
		return 0, cmp.Or(context.Cause(ctx), err)
	}
	w.copyArtifacts(ctx)
	return exitCode, nil
}

// runCommand is the same for an adopted VM: the guest ignores a repeated Bind or Start.
func (w *worker) runCommand(ctx context.Context) (exitCode int, err error) {
	crashpoint.Reach("create: recorded")
	guest := w.machine.Guest()
	err = w.callGuest(ctx, "start the command", func(ctx context.Context) error {
		if err := guest.SetClock(ctx, time.Now()); err != nil {
			w.log.Debug().Err(err).Msg("cannot set the guest's clock")
		}
		if err := guest.Bind(ctx, w.binding()); err != nil {
			return err
		}
		return guest.Start(ctx, w.mainProcess())
	})
	if err != nil {
		return 0, err
	}
	crashpoint.Reach("create: started")
	w.r.update(func() {
		w.s.started = true
		w.r.announce()
	})
	w.log.Info().Str("isolation", w.run.GetIsolation()).Msg("running")
	w.r.record(w.assignment, audit.KindSession, "run", "with isolation "+w.run.GetIsolation())

	var warn sync.Once
	keep := func(output guestclient.Output) error {
		if err := w.output.Write(ctx, spool.Chunk{Offset: output.Offset, Stderr: output.Stderr, Data: output.Data}); err != nil {
			warn.Do(func() { w.note(err, "keep all of the output") })
		}
		return nil
	}
	err = w.callGuest(ctx, "follow the command", func(ctx context.Context) (err error) {
		exitCode, err = guest.Attach(ctx, api.MainProcess, w.output.Offset(), keep)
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

// watchVM returns when the VMM has died, or can no longer be held to its cores.
func (w *worker) watchVM(ctx context.Context) error {
	confine := time.NewTicker(confinePeriod)
	defer confine.Stop()
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-w.machine.Done():
			return w.machine.Err()
		case <-confine.C:
			repaired, err := w.machine.Confine()
			if err != nil {
				return fmt.Errorf("its VM could not be kept on its cores: %w", err)
			}
			if repaired {
				w.log.Warn().Str("event", "affinity_repaired").Msg("the VM's CPUs were changed from outside, and have been restored")
				w.r.record(w.assignment, audit.KindPlacement, "repair", "the VM's CPUs were changed from outside")
			}
		}
	}
}

// keepRecord saves the lifetime used now and then, and a change of on_disconnect or tripwires at once: an
// agent that starts while the node is cut off has only the record to go by.
func (w *worker) keepRecord(ctx context.Context) {
	for {
		saved, recorded := time.Now(), w.run.GetAssignment()
		due := func() bool {
			now := w.s.assignment
			return time.Since(saved) >= savePeriod || now.GetPool().GetOnDisconnect() != recorded.GetPool().GetOnDisconnect() ||
				!proto.Equal(now.GetTripwires(), recorded.GetTripwires()) || !maps.Equal(now.GetTrips(), recorded.GetTrips())
		}
		if w.r.await(ctx, due) != nil {
			return
		}
		w.note(w.save(), "record the session")
	}
}

func (w *worker) watchLifetime(ctx context.Context) error {
	if err := w.r.await(ctx, func() bool { return w.s.elapsed >= w.pool.TTL }); err != nil {
		return err
	}
	return fmt.Errorf("it reached its pool's ttl of %s", w.pool.TTL)
}

// watchForStop gives the command its grace, unless the session is frozen: it must not run again.
func (w *worker) watchForStop(ctx context.Context, helpers *sync.WaitGroup) error {
	if err := w.r.await(ctx, func() bool { return w.s.assignment.GetTermination() != nil }); err != nil {
		return err
	}
	ordered := time.Now()
	helpers.Go(func() {
		if err := w.machine.Guest().Signal(ctx, api.MainProcess, int(syscall.SIGTERM)); err != nil {
			w.log.Debug().Err(err).Msg("cannot signal the command")
		}
	})
	return cmp.Or(w.r.await(ctx, func() bool {
		return w.r.isHeld(w.s) || time.Since(ordered) >= w.s.assignment.GetTermination().GetGrace().AsDuration()
	}), errStopped)
}

// keepTime sets the guest's clock after each thaw, and again if another came while it did so.
func (w *worker) keepTime(ctx context.Context) {
	var thaws int
	behind := func() bool {
		thaws = w.s.thaws
		return w.s.clockSetAfter < thaws && !w.s.frozen
	}
	for ctx.Err() == nil && w.r.await(ctx, behind) == nil {
		err := w.callGuest(ctx, "set the guest's clock", func(ctx context.Context) error { return w.machine.Guest().SetClock(ctx, time.Now()) })
		if ctx.Err() == nil {
			w.note(err, "keep the guest's time")
		}
		w.r.mu.Lock()
		w.s.clockSetAfter = thaws
		w.r.mu.Unlock()
	}
}
