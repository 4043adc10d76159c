package reconcile

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/rs/zerolog"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/crashpoint"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/lease"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/spool"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
)

const maxFailureBytes = 2048

// worker takes one session from its assignment to its end.
type worker struct {
	r   *Reconciler
	s   *session
	log zerolog.Logger

	// assignment is the first one seen. Later ones differ only in their turn, orders, grants and on_disconnect, which are read from s.
	assignment *wire.Assignment
	pool       *fleet.Pool
	// vmID names whatever must be destroyed, and machine is that VM once it has booted.
	vmID    string
	machine *vm.VM
	image   *vm.Image
	claimed *warmVM
	// run is on disk before the command starts, so that no restart can start it again.
	run       *wire.Run
	saving    sync.Mutex
	output    *spool.Writer
	followers []Follower
	exports   []*wire.ExportedPath
	// quietSince is when a parked session was last known to do anything.
	quietSince time.Time
	// fault ends the session before it begins.
	fault error
}

// launch is called under the lock.
func (r *Reconciler) launch(s *session, w *worker) {
	w.r, w.s, w.assignment = r, s, s.assignment
	w.log = r.Log.With().Str("session", s.assignment.GetSession()).Logger()
	ctx, doom := context.WithCancelCause(r.lifetime)
	s.doom, s.clockSetAfter = doom, -1
	s.takeKeepOrder()
	r.sessions[s.assignment.GetSession()] = s
	r.workers.Go(func() {
		defer doom(nil)
		w.work(ctx)
	})
}

// adopt is called under the lock, and before anything is served, so that the first pass sees the VM.
func (r *Reconciler) adopt(run *wire.Run) {
	w := &worker{r: r, assignment: run.GetAssignment(), run: run, vmID: run.GetVm()}
	s := &session{
		assignment: run.GetAssignment(), elapsed: run.GetElapsed().AsDuration(), isolation: run.GetIsolation(),
		turn: turn{run.GetWakes(), run.GetCpus()}, audience: audience{awaited: true}, timeoutFrom: run.GetTimeoutFrom().AsDuration(),
	}
	if run.GetParked() {
		s.seat = moving // It may have been woken since, or have yet to be moved.
	}
	if run.GetOutcome() == nil {
		w.fault = w.readopt(s.turn)
	}
	s.vm, s.started, s.loose = w.machine, w.machine == nil || run.GetParked(), w.machine == nil
	r.launch(s, w)
}

func (w *worker) readopt(last turn) (err error) {
	if w.pool, err = fleet.CompilePool(w.assignment.GetPool()); err != nil {
		return err
	}
	if !w.run.GetParked() {
		if err := w.admit(last); err != nil {
			return err
		}
	}
	if w.output, err = w.r.Logs.Append(w.assignment.GetSession()); err != nil {
		return err
	}
	if w.machine, err = w.r.Host.Adopt(w.vmSpec(last)); errors.Is(err, vm.ErrGone) {
		return errors.New("its VM was gone when the node agent restarted")
	}
	return err
}

func (w *worker) work(ctx context.Context) {
	if w.claimed != nil {
		<-w.claimed.released
		w.vmID, w.machine, w.image = w.claimed.machine.ID(), w.claimed.machine, w.claimed.image
	}
	outcome := w.run.GetOutcome()
	if w.assignment.GetWarm() {
		err := w.keepWarm(ctx)
		if errors.Is(err, errClaimed) {
			return
		}
		outcome = failure(err)
	} else if outcome == nil {
		outcome = w.live(ctx)
		w.unbind()
		w.keepEvidence(outcome)
	}
	if w.r.lifetime.Err() != nil {
		w.detach()
		return
	}
	if w.finish(ctx, outcome) != nil {
		return
	}
	w.forget()
}

func failure(err error) *wire.Outcome {
	return &wire.Outcome{Failure: transport.Clip(err.Error(), maxFailureBytes)}
}

func (w *worker) live(ctx context.Context) *wire.Outcome {
	err, adopted := w.fault, w.run != nil
	if err == nil && !adopted {
		err = w.start(ctx)
	}
	if err != nil {
		return failure(err)
	}
	// A guest's first call after a thaw is slow, so it goes out before the node does its own part.
	ctx, end := context.WithCancel(ctx)
	var clock sync.WaitGroup
	defer clock.Wait()
	defer end()
	clock.Go(func() { w.keepTime(ctx) })

	if adopted {
		err = w.bind(w.run, true)
	} else {
		err = w.prepare()
	}
	var code int
	if err == nil {
		code, err = w.supervise(ctx, adopted)
	}
	if err != nil {
		return failure(err)
	}
	return &wire.Outcome{ExitCode: new(int32(code)), Artifacts: w.exports}
}

// detach leaves the VM for the next process to adopt.
func (w *worker) detach() {
	if w.run != nil {
		w.note(w.save(), "record the session")
	}
	if w.output != nil {
		w.note(w.output.Close(), "close the log")
	}
}

// finish tells the servers only when nothing is left, since that is when they give the cores away.
// It fails only if the process is shutting down.
func (w *worker) finish(ctx context.Context, outcome *wire.Outcome) error {
	w.halt()
	crashpoint.Reach("destroy: frozen")
	if w.run != nil {
		w.run.Outcome = outcome
		w.note(w.save(), "record the outcome")
	}
	crashpoint.Reach("destroy: recorded")
	if err := w.destroy(); err != nil {
		return err
	}
	crashpoint.Reach("destroy: files")
	if err := w.scanArtifacts(ctx, outcome); err != nil {
		return err
	}
	if w.output != nil {
		w.note(w.output.Finish(), "finish the log")
	}
	w.note(w.spend(), "record that the session has ended")
	w.r.admission.release(w.assignment.GetSession())
	w.log.Info().Any("exit_code", outcome.ExitCode).Str("failure", outcome.GetFailure()).Msg("ended")
	w.r.record(w.assignment, audit.KindSession, "destroy", outcome.GetFailure())
	w.r.update(func() {
		w.s.outcome = outcome
		w.r.announce()
	})
	w.note(w.r.Logs.Prune(), "prune logs")
	return nil
}

// halt takes the VM out of converge's hands frozen, so that no pause is confirmed while it still runs.
func (w *worker) halt() {
	ctx, cancel := context.WithTimeout(context.Background(), freezeTimeout)
	defer cancel()
	w.r.mu.Lock()
	defer w.r.mu.Unlock()
	if w.s.vm != nil {
		err := w.s.vm.Freeze(ctx)
		w.note(err, "freeze the VM before destroying it")
		w.s.loose = err != nil
	}
	w.s.vm, w.s.cancelBoot, w.s.frozen, w.s.dying, w.machine = nil, nil, false, time.Now(), nil
}

// destroy follows halt.
func (w *worker) destroy() error {
	if w.vmID != "" {
		err := lease.Retry(w.r.lifetime, w.log, "destroy the VM", func(ctx context.Context) error { return w.r.Host.Destroy(ctx, w.vmID) })
		if err != nil {
			return err
		}
	}
	w.r.update(func() { w.s.loose, w.s.dying = false, time.Time{} })
	return nil
}

// forget waits until the servers have dropped the session. Its record stays for as long as nothing
// else on disk says that it has run.
func (w *worker) forget() {
	id := w.assignment.GetSession()
	dropped := func() bool {
		if w.s.unlisted {
			delete(w.r.sessions, id)
		}
		return w.s.unlisted
	}
	if w.r.await(w.r.lifetime, dropped) == nil && w.spend() == nil && w.run != nil {
		w.note(w.r.records.removeRun(id), "remove the session's record")
	}
}

// spend keeps a session from starting again. A warm VM has run nothing, so its id may.
func (w *worker) spend() error {
	if w.assignment.GetWarm() {
		return nil
	}
	return w.r.spent.add(w.assignment.GetSession())
}

// save says parked even of a VM that may yet stay. That costs a wake after a crash, and no more.
func (w *worker) save() error {
	w.saving.Lock()
	defer w.saving.Unlock()
	w.r.mu.Lock()
	w.run.Wakes, w.run.Cpus, w.run.Parked = w.s.turn.wakes, w.s.turn.cpus, w.s.seat != seated
	w.run.Assignment, w.run.Elapsed, w.run.TimeoutFrom = w.s.assignment, durationpb.New(w.s.elapsed), durationpb.New(w.s.timeoutFrom)
	if w.r.applied != nil {
		w.run.Position = w.r.applied
	}
	w.r.mu.Unlock()
	if err := w.r.records.saveRun(w.run); err != nil {
		return fmt.Errorf("its node cannot record it: %w", err)
	}
	return nil
}

// note logs a failure that must not keep a session from running or ending, such as a full disk.
func (w *worker) note(err error, action string) {
	if err != nil {
		w.log.Warn().Err(err).Msgf("cannot %s", action)
	}
}
