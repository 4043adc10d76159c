package reconcile

import (
	"context"
	"errors"
	"time"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestclient"
)

// ErrNoGuest means that a session has no booted VM on this node.
var ErrNoGuest = errors.New("the session has no VM on this node")

// Guest returns the client of a session's guest. After a thaw it first sets the guest's clock, so that
// no new command sees the time of the pause.
func (r *Reconciler) Guest(ctx context.Context, id string) (*guestclient.Client, error) {
	r.mu.Lock()
	s := r.sessions[id]
	if s == nil || s.vm == nil || s.cancelBoot != nil {
		r.mu.Unlock()
		return nil, ErrNoGuest
	}
	guest, behind := s.vm.Guest(), s.clockSetAfter < s.thaws
	r.mu.Unlock()
	if behind {
		// Not fatal: the guest may refuse, and the call that follows shows if it is unreachable.
		_ = guest.SetClock(ctx, time.Now())
	}
	return guest, nil
}

// HasGuest reports whether Guest would find a VM.
func (r *Reconciler) HasGuest(id string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.sessions[id] != nil && r.sessions[id].vm != nil
}
