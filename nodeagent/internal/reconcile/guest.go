package reconcile

import (
	"context"
	"errors"
	"time"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestclient"
)

// Why a call does not reach a session's guest.
var (
	ErrNoGuest = errors.New("the session has no VM on this node")
	ErrHeld    = errors.New("a hold came while the call waited for the session to run")
)

// Call runs an operation on a session's guest, once that runs and has the right time. A parked session
// is woken for it, and none is parked during it. It waits out any hold.
func (r *Reconciler) Call(ctx context.Context, id string, operation func(*guestclient.Client) error) error {
	return r.call(ctx, id, false, operation)
}

// CallUnlessHeld is Call, but gives up if a hold comes while it waits. It waits out one that was there
// before, which the servers must have lifted, or they would have refused the call.
func (r *Reconciler) CallUnlessHeld(ctx context.Context, id string, operation func(*guestclient.Client) error) error {
	return r.call(ctx, id, true, operation)
}

func (r *Reconciler) call(ctx context.Context, id string, unlessHeld bool, operation func(*guestclient.Client) error) error {
	r.mu.Lock()
	s := r.sessions[id]
	if s == nil || s.vm == nil || s.cancelBoot != nil || s.assignment.GetWarm() {
		r.mu.Unlock()
		return ErrNoGuest
	}
	holds := s.holds
	defer r.openCall(s)()
	r.mu.Unlock()

	var guest *guestclient.Client
	var refusal error
	err := r.await(ctx, func() bool {
		switch {
		case s.vm == nil:
			refusal = ErrNoGuest
		case unlessHeld && s.holds != holds:
			refusal = ErrHeld
		case s.started && s.answers():
			guest = s.vm.Guest()
		}
		return refusal != nil || guest != nil
	})
	if err := errors.Join(err, refusal); err != nil {
		return err
	}
	return operation(guest)
}

// openCall is called under the lock, and closeCall without it.
func (r *Reconciler) openCall(s *session) (closeCall func()) {
	s.calls++
	if s.seat == parked {
		r.announce()
	}
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		s.calls--
		s.lastCall = time.Now()
	}
}

// answers reports whether the guest runs, and no command would see the time at which it was frozen.
func (s *session) answers() bool { return s.onItsCores() && !s.frozen && s.clockSetAfter == s.thaws }

// HasGuest reports whether Call would find a VM.
func (r *Reconciler) HasGuest(id string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.sessions[id] != nil && r.sessions[id].vm != nil
}
