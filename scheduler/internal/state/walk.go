package state

import "iter"

// stride is how many sessions a walk visits under one hold of the lock, and so what a stop can wait behind.
const stride = 512

// WalkPending is State.Pending for a queue of any length. It lets writes through as it goes, so each
// session is seen in the state that it is yielded with, and the rules of Read hold for each turn.
func (st *Store) WalkPending() iter.Seq2[*State, *Session] {
	return st.walk(func(s *State) *sessionList { return &s.pending })
}

// WalkSessions is the same for every session.
func (st *Store) WalkSessions() iter.Seq2[*State, *Session] {
	return st.walk(func(s *State) *sessionList { return &s.all })
}

// walk yields no session twice, and ends however fast new ones come.
func (st *Store) walk(list func(*State) *sessionList) iter.Seq2[*State, *Session] {
	return func(yield func(*State, *Session) bool) {
		var after, last uint64
		st.Read(func(s *State) { last = s.sequence })
		for more := true; more; {
			more = false
			st.Read(func(s *State) {
				visited := 0
				for session := range list(s).after(after) {
					if more = visited == stride; more || session.Sequence > last || !yield(s, session) {
						return
					}
					visited, after = visited+1, session.Sequence
				}
			})
		}
	}
}
