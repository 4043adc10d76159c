package state

import (
	"iter"
	"slices"
)

// sessionList keeps sessions in sequence order. One that stops being a member stays in the slice
// until half have, which makes leaving cheap wherever it stood.
type sessionList struct {
	member func(*Session) bool
	items  []*Session
	gone   int
}

func (l *sessionList) add(session *Session) { l.items = append(l.items, session) }

func (l *sessionList) len() int { return len(l.items) - l.gone }

// left must be called once for each session that has stopped being a member, and not while iterating.
func (l *sessionList) left() {
	if l.gone++; l.gone > len(l.items)/2 {
		l.items = slices.DeleteFunc(l.items, func(s *Session) bool { return !l.member(s) })
		l.gone = 0
	}
}

func (l *sessionList) after(sequence uint64) iter.Seq[*Session] {
	return func(yield func(*Session) bool) {
		from, found := slices.BinarySearchFunc(l.items, &Session{Sequence: sequence}, bySequence)
		if found {
			from++
		}
		for _, session := range l.items[from:] {
			if l.member(session) && !yield(session) {
				return
			}
		}
	}
}
