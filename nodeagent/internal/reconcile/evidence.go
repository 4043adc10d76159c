package reconcile

import (
	"cmp"
	"context"
	"errors"

	"github.com/bulkhead-fleet/bulkhead/internal/crashpoint"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
)

// Why a session's VM cannot be read, or was not read whole.
var (
	ErrNotHeld = errors.New("it is not paused")
	ErrThawed  = errors.New("it was resumed during the capture")
	ErrEnded   = errors.New("its VM ended during the capture")

	errFreezing = errors.New("its VM has yet to freeze; try again")
	errBanned   = errors.New("its node was revoked first")
)

// Frozen is a session whose VM does not run. It keeps nothing from thawing or destroying that VM.
type Frozen struct {
	Assignment *wire.Assignment
	vm.Contents
	// Undisturbed returns nil only if the VM has not run since, and is still there.
	Undisturbed func() error
	// Gone is closed when the VM has ended. Whoever has its files open must then close them.
	Gone <-chan struct{}
}

// Freezer is the part of a Reconciler that a capture needs.
type Freezer interface {
	Frozen(session string) (Frozen, error)
}

// Keeper preserves the VM of a session that was revoked with keep_evidence.
type Keeper interface {
	// Keep may take long. The VM is destroyed once it returns, whatever it returns, unless the
	// Reconciler is closing. Then, as after a crash, the next process calls it again.
	Keep(ctx context.Context, from Freezer, session *wire.Assignment) error
}

// Frozen returns a session that is held, or waits for its Keeper.
func (r *Reconciler) Frozen(id string) (Frozen, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s := r.sessions[id]
	switch {
	case s == nil || s.vm == nil || s.cancelBoot != nil || s.vm.Err() != nil:
		return Frozen{}, ErrNoGuest
	case !s.keep && !r.isHeld(s):
		return Frozen{}, ErrNotHeld
	}
	// Converge has asked for this freeze, but may have given up waiting for it. This only looks, since
	// every stop needs the lock.
	once, cancel := context.WithCancel(context.Background())
	cancel()
	machine, thaws := s.vm, s.thaws
	if err := machine.Freeze(once); errors.Is(err, context.Canceled) {
		return Frozen{}, errFreezing
	} else if err != nil {
		return Frozen{}, err
	}
	contents, err := machine.Contents()
	return Frozen{Assignment: s.assignment, Contents: contents, Gone: machine.Done(), Undisturbed: func() error {
		// A thaw is counted under this lock, so none falls between the count and the kernel's word.
		r.mu.Lock()
		defer r.mu.Unlock()
		frozen, err := machine.Frozen()
		switch {
		case s.vm != machine || machine.Err() != nil:
			return ErrEnded
		case s.thaws != thaws || err == nil && !frozen:
			return ErrThawed
		}
		return err
	}}, err
}

// takeKeepOrder is called under the lock. Nothing takes the order back, not even a restore.
func (s *session) takeKeepOrder() {
	if s.assignment.GetTermination().GetKeepEvidence() {
		s.keep = true
		s.condemn(errRevoked)
	}
}

// awaitsKeeper reports whether a condemned VM is to stay for now. It is frozen for good, so it holds
// up no thaw and no receipt.
func (s *session) awaitsKeeper() bool {
	return s.keep && s.vm != nil && s.cancelBoot == nil
}

// keepingUnlisted holds up starts. The servers give a kept VM's cores to nobody, unless a restore has
// made them forget it.
func (r *Reconciler) keepingUnlisted() bool {
	for _, s := range r.sessions {
		if s.awaitsKeeper() && s.unlisted {
			return true
		}
	}
	return false
}

func (r *Reconciler) keeping() bool {
	for _, s := range r.sessions {
		if s.awaitsKeeper() {
			return true
		}
	}
	return false
}

// keepEvidence comes before halt, so the VM is still converge's, which keeps it frozen.
func (w *worker) keepEvidence(outcome *wire.Outcome) {
	w.r.mu.Lock()
	ordered := w.s.keep
	w.r.mu.Unlock()
	if !ordered || w.run == nil || w.r.lifetime.Err() != nil {
		return
	}
	// With the order on disk, the next process can carry it out even if it reaches no server.
	w.note(w.save(), "record the order to keep evidence")
	crashpoint.Reach("keep: recorded")
	err := w.r.Keeper.Keep(w.r.captures, w.r, w.assignment)
	if outcome.EvidenceKept = err == nil; err != nil {
		outcome.EvidenceFailure = transport.Clip(cmp.Or(context.Cause(w.r.captures), err).Error(), maxFailureBytes)
	}
}
