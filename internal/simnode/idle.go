package simnode

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// Park parks a session at once, and reports whether it was running and of a pool that parks.
func (n *Node) Park(session string) bool { return n.sessions.tell(session, n.sessions.park) }

// Wake asks for cores as an exec would, and reports whether the session was parked.
func (n *Node) Wake(session string) bool { return n.sessions.tell(session, n.sessions.wake) }

// Fidget parks and wakes sessions at random until ctx ends, each about once in four periods. Warm VMs
// take as long to boot meanwhile; otherwise they take no time.
func (n *Node) Fidget(ctx context.Context, period time.Duration) {
	ss := n.sessions
	for fidgeting := true; fidgeting; {
		select {
		case <-time.After(period):
		case <-ctx.Done():
			fidgeting = false
		}
		ss.lock()
		ss.slowBoots = fidgeting
		for _, s := range ss.byID {
			if ss.finishBoot(s); fidgeting && rand.IntN(4) == 0 && !ss.park(s) {
				ss.wake(s)
			}
		}
		ss.mu.Unlock()
	}
}

func (ss *sessions) tell(id string, act func(*session) bool) bool {
	ss.lock()
	defer ss.mu.Unlock()
	s := ss.byID[id]
	return s != nil && act(s)
}

func (ss *sessions) park(s *session) bool {
	if !s.alive() || s.frozen || !s.assignment.GetWarm() && s.assignment.GetPool().GetParkAfter() == nil {
		return false
	}
	s.frozen, s.parked = true, &wire.Parked{Wakes: s.assignment.GetWakes()}
	ss.observe(s, Parked, "", host.Uptime())
	ss.announce()
	return true
}

// wake asks even under a hold, which a real node does not, so that an observer sees what the servers make of it.
func (ss *sessions) wake(s *session) bool {
	if !s.alive() || s.parked == nil || s.assignment.GetWarm() {
		return false
	}
	s.parked = &wire.Parked{Wakes: s.parked.GetWakes(), Wake: true}
	ss.announce()
	return true
}

// takeTurn thaws a parked session if the servers have given it cores since.
func (ss *sessions) takeTurn(s *session, now time.Duration) {
	if s.assignment.GetWakes() > s.parked.GetWakes() {
		s.frozen, s.parked = false, nil
		ss.observe(s, Woken, "", now)
	}
}

// parkingNews is nil once the servers have shown that they know.
func (s *session) parkingNews() *wire.Parked {
	hasCores := len(s.assignment.GetPlacement().GetCpus()) > 0
	if s.parked.GetWakes() == s.assignment.GetWakes() && (hasCores || s.parked.GetWake() && !s.assignment.GetWaking()) {
		return s.parked
	}
	return nil
}

func (ss *sessions) bootWarm(s *session, now time.Duration) {
	if ss.config.BootWarm != nil {
		if err := ss.config.BootWarm(s.assignment.GetSpec().GetPool()); err != nil {
			s.outcome = &wire.Outcome{Failure: err.Error()}
			return
		}
	}
	ss.observe(s, Booted, "", now)
	ss.finishBoot(s)
}

func (ss *sessions) finishBoot(s *session) {
	if s.assignment.GetWarm() && !ss.slowBoots {
		ss.park(s)
	}
}

func (ss *sessions) loseWarm() {
	ss.lock()
	defer ss.mu.Unlock()
	for _, s := range ss.byID {
		if s.assignment.GetWarm() && s.started {
			ss.end(s, Restarted, nil)
			ss.announce()
		}
	}
}
