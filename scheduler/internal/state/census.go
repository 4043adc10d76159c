package state

import (
	"maps"
	"slices"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// Census is the fleet in figures.
type Census struct {
	// Sessions counts by state, and Holds by kind.
	Sessions, Holds map[string]int
	// Supervised counts pools.
	Supervised int
	// Waiting counts the pending sessions that no hold keeps back. The oldest was made at WaitingSince.
	Waiting      int
	WaitingSince time.Time
	Tokens       []*wire.Token
	Receipts     []*wire.ReceiptRecord
}

// Census lets writes through as it goes. It counts no session twice, but not all at the same moment.
func (st *Store) Census() Census {
	c := Census{Sessions: map[string]int{}, Holds: map[string]int{}}
	st.Read(func(s *State) {
		c.Tokens, c.Receipts = slices.Collect(maps.Values(s.tokens)), slices.Collect(s.Receipts())
		c.Supervised = len(s.supervisions)
		for _, records := range s.holds {
			for _, record := range records {
				c.Holds[record.GetHold().GetKind()]++
			}
		}
	})
	for s, session := range st.WalkSessions() {
		c.Sessions[s.StateOf(session)]++
		if session.Pending() && !s.Held(session) {
			if c.Waiting++; c.Waiting == 1 {
				c.WaitingSince = time.Unix(0, session.created)
			}
		}
	}
	return c
}
