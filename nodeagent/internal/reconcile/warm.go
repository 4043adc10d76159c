package reconcile

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/crashpoint"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
)

const (
	// rehearsalTimeout bounds how much longer a warm VM keeps its cores once it has booted.
	rehearsalTimeout = time.Minute
	// settleTime lets a guest finish what a rehearsal leaves to its timers. It would otherwise do that when it is claimed.
	settleTime = 250 * time.Millisecond
)

var (
	errNotWarm = errors.New("its node no longer has it: a warm VM does not outlast the node agent")
	errClaimed = errors.New("a session has claimed it")
)

// warmVM is what the worker of a warm VM offers to the session that claims it.
type warmVM struct {
	machine *vm.VM
	image   *vm.Image
	// released is closed once that worker has let go of the VM.
	released chan struct{}
}

// keepWarm boots a VM that is nobody's, and keeps it parked. It has no record, so the next process
// destroys it. The error is errClaimed if the VM has become a session's.
func (w *worker) keepWarm(ctx context.Context) error {
	if err := w.bootUninterrupted(ctx); err != nil {
		return err
	}
	offer := &warmVM{machine: w.machine, image: w.image, released: make(chan struct{})}
	defer close(offer.released)
	w.r.update(func() { w.s.seat, w.s.offer = moving, offer })
	crashpoint.Reach("warm: booted")

	ctx, end := context.WithCancelCause(ctx)
	var helpers sync.WaitGroup
	helpers.Go(func() { end(w.watchVM(ctx)) })
	end(w.tendCores(ctx))
	helpers.Wait()

	w.r.mu.Lock()
	defer w.r.mu.Unlock()
	if w.s.offer == nil {
		return errClaimed
	}
	w.s.offer = nil
	return context.Cause(ctx)
}

// rehearse is the last step of a warm VM's boot. Without it a claim is only slower.
func (w *worker) rehearse(booting context.Context, machine *vm.VM) {
	ctx, cancel := context.WithTimeout(booting, rehearsalTimeout)
	defer cancel()
	if err := machine.Guest().Rehearse(ctx); booting.Err() == nil {
		w.note(err, "rehearse a start")
	}
	if machine.Isolation() != vm.Process {
		transport.Sleep(ctx, settleTime)
	}
}

// claim gives a new session the warm VM that it names, if that is there and fits. It is called under
// the lock, before the update that brought the session can condemn the VM as unlisted.
func (r *Reconciler) claim(s *session) *warmVM {
	id := s.assignment.GetPlacement().GetWarmVm()
	warm := r.sessions[id]
	if warm == nil || warm.offer == nil || warm.seat != parked || warm.doomed || !fits(warm.assignment, s.assignment) {
		return nil
	}
	offer := warm.offer
	s.vm, s.isolation = warm.vm, warm.isolation
	s.seat, s.frozen, s.forTurn = moving, true, true
	warm.vm, warm.offer = nil, nil
	warm.doom(errClaimed)
	delete(r.sessions, id)
	return offer
}

func fits(warm, session *wire.Assignment) bool {
	a, b := warm.GetPool(), session.GetPool()
	return !session.GetWarm() && a.GetTenant() == b.GetTenant() && a.GetName() == b.GetName() && a.GetSensitivity() == b.GetSensitivity() &&
		a.GetImage() == b.GetImage() && a.GetVcpus() == b.GetVcpus() && a.GetMemory() == b.GetMemory() && a.GetDisk() == b.GetDisk()
}

// takeOver moves the claimed VM onto the session's cores. If it has died, another is booted there.
func (w *worker) takeOver(ctx context.Context) error {
	first, err := w.takeFirstTurn(ctx)
	if err != nil {
		return err
	}
	crashpoint.Reach("claim: admitted")
	if err = w.machine.Err(); err == nil {
		err = w.sit(first)
	}
	if err != nil {
		w.note(err, "use the warm VM")
		if err := w.discardVM(); err != nil {
			return err
		}
		return w.bootUninterrupted(ctx)
	}
	w.log.Info().Str("vm", w.vmID).Uints32("cpus", first.cpus).Msg("claimed a warm VM")
	w.r.record(w.assignment, audit.KindSession, "boot", "in "+w.vmID+", which was warm")
	return nil
}
