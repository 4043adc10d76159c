package state

import (
	"fmt"
	"slices"
	"sync"
)

// pastSessions are the sessions as they were when a snapshot was taken. Copying them all then would hold
// up the log, so each is copied only when it is about to change, or to be written.
type pastSessions struct {
	// mu is the store's, which guards state, the sessions and changed.
	mu    *sync.RWMutex
	state *State

	index, sequence uint64
	now             int64 // by the ledger's clock
	sessions        []*Session
	clocks          map[*holdClock]holdClock
	changed         map[*Session]Session
}

// keepPast needs the store's lock whole, and must be followed by release.
func (st *Store) keepPast() *pastSessions {
	s := st.state
	past := &pastSessions{
		mu: &st.mu, state: s, index: s.index, sequence: s.sequence, now: s.ledger.now,
		sessions: slices.AppendSeq(make([]*Session, 0, s.all.len()), s.Sessions(0)),
		clocks:   make(map[*holdClock]holdClock, len(s.holdClocks)), changed: map[*Session]Session{},
	}
	for _, clock := range s.holdClocks {
		past.clocks[clock] = *clock
	}
	s.pasts = append(s.pasts, past)
	return past
}

func (p *pastSessions) release() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.state.pasts = slices.DeleteFunc(p.state.pasts, func(other *pastSessions) bool { return other == p })
}

// preserve must come before any change to a session or its meter.
func (s *State) preserve(session *Session) {
	for _, past := range s.pasts {
		if _, kept := past.changed[session]; !kept && session.Sequence <= past.sequence {
			past.changed[session] = *session
		}
	}
}

// each visits them oldest first, with their meters settled and no lock held.
func (p *pastSessions) each(visit func(*Session)) error {
	copies := make([]Session, min(stride, len(p.sessions)))
	for sessions := range slices.Chunk(p.sessions, stride) {
		p.copy(copies, sessions)
		for i := range sessions {
			session := &copies[i]
			// A missing preserve must cost a snapshot, and never corrupt one.
			if session.changedIndex > p.index || session.meter.settled > p.now {
				return fmt.Errorf("session %s changed while the snapshot was being written; this is a bug", session.ID)
			}
			if session.meter.clock != nil {
				clock := p.clocks[session.meter.clock]
				session.meter = session.meter.by(clock.read(p.now), p.now)
			}
			visit(session)
		}
	}
	return nil
}

func (p *pastSessions) copy(into []Session, sessions []*Session) {
	p.mu.RLock()
	defer p.mu.RUnlock()
	for i, session := range sessions {
		var kept bool
		if into[i], kept = p.changed[session]; !kept {
			into[i] = *session
		}
	}
}
