package state

import (
	"runtime"
	"sync"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

func TestAWalkLetsWritesThroughAndSeesEachSessionOnce(t *testing.T) {
	const sessions = 3*stride + 1
	store := NewStore()
	add := func(s *State) {
		s.pending.add(&Session{Sequence: s.nextSequence(), phase: wire.Phase_PHASE_PENDING})
	}
	for range sessions {
		add(store.state)
	}

	var writer sync.WaitGroup
	defer writer.Wait()
	var seen, seenBeforeWrite uint64
	for s, session := range store.WalkPending() {
		if seen++; session.Sequence != seen {
			t.Fatalf("turn %d has session %d", seen, session.Sequence)
		}
		if s.sequence == sessions {
			seenBeforeWrite = seen
		}
		if seen == 1 {
			writer.Go(func() { store.Exclusive(add) })
			for store.mu.TryRLock() { // Until the writer waits.
				store.mu.RUnlock()
				runtime.Gosched()
			}
		}
	}
	if seen != sessions || seenBeforeWrite != stride {
		t.Errorf("saw %d sessions, %d of them before the write; want %d and %d", seen, seenBeforeWrite, sessions, stride)
	}
}
