package state

import "slices"

// recentChanges is how far a watcher may fall behind before it has to look at every session again.
const recentChanges = 1 << 14

// tail numbers changes, and keeps the latest in a ring, so that a steady stream of them makes no garbage.
type tail[T any] struct {
	ring []T
	// from is the number of the oldest change that is kept, and next that of the one to come.
	from, next uint64
}

func (t *tail[T]) add(change T) {
	at := int(t.next % recentChanges)
	if at >= len(t.ring) {
		grown := make([]T, min(8*(at+1), recentChanges))
		copy(grown, t.ring)
		t.ring = grown
	}
	t.ring[at] = change
	if t.next++; t.next-t.from > recentChanges {
		t.from++
	}
}

// skip stands for changes that are too many to list.
func (t *tail[T]) skip() {
	t.next++
	t.from = t.next
}

// since returns the changes from a number on, until the next add. It fails if some are no longer kept.
func (t *tail[T]) since(number uint64) (changes []T, ok bool) {
	if number < t.from || number >= t.next {
		return nil, number >= t.from
	}
	start, end := number%recentChanges, t.next%recentChanges
	if start < end {
		return t.ring[start:end], true
	}
	return slices.Concat(t.ring[start:], t.ring[:end]), true
}
