package state

import (
	"maps"
	"slices"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// censusStride is how many sessions are counted under one hold of the lock, and so what a stop can wait behind.
const censusStride = 512

// Census is the fleet in figures.
type Census struct {
	// Sessions counts by state, and Holds by kind.
	Sessions, Holds map[string]int
	// Waiting counts the pending sessions that no hold keeps back. The oldest was made at WaitingSince.
	Waiting      int
	WaitingSince time.Time
	Tokens       []*wire.Token
	Receipts     []*wire.ReceiptRecord
}

// Census lets writes through as it goes. It counts no session twice, but not all at the same moment.
func (st *Store) Census() Census {
	c := Census{Sessions: map[string]int{}, Holds: map[string]int{}}
	var last uint64
	st.Read(func(s *State) {
		last, c.Tokens, c.Receipts = s.sequence, slices.Collect(maps.Values(s.tokens)), slices.Collect(s.Receipts())
		for _, records := range s.holds {
			for _, record := range records {
				c.Holds[record.GetHold().GetKind()]++
			}
		}
	})
	for after := uint64(0); after < last; {
		st.Read(func(s *State) { after = c.count(s, after, last) })
	}
	return c
}

// count takes one stride, and returns the sequence number that it came to.
func (c *Census) count(s *State, after, last uint64) uint64 {
	counted := 0
	for session := range s.Sessions(after) {
		c.Sessions[s.StateOf(session)]++
		if session.Pending() && !s.Held(session) {
			if c.Waiting++; c.Waiting == 1 {
				c.WaitingSince = time.Unix(0, session.created)
			}
		}
		if counted++; counted == censusStride {
			return session.Sequence
		}
	}
	return last
}
