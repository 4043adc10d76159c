package egress

import (
	"time"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/reconcile"
)

var _ reconcile.Waiter = (*session)(nil)

// Busy reports whether any of the guest's connections waits for something, and when one last did.
func (s *session) Busy() (inFlight bool, last time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	last = s.lastWait
	for f := range s.waiting {
		idle, answered := f.idle()
		if !idle {
			return true, time.Now()
		}
		if answered.After(last) {
			last = answered
		}
	}
	return false, last
}

// stopWaiting is called once nothing more can come to a flow. A client's pool may keep its own half open for ever.
func (s *session) stopWaiting(f *flow) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.waiting[f] {
		return
	}
	delete(s.waiting, f)
	idle, last := f.idle()
	if !idle {
		last = time.Now()
	}
	if last.After(s.lastWait) {
		s.lastWait = last
	}
}

// idle takes the gateway's word, since the node cannot see requests.
func (f *flow) idle() (_ bool, answered time.Time) {
	if far := f.tunnel.Load(); far != nil {
		return far.Idle()
	}
	return false, time.Time{}
}
