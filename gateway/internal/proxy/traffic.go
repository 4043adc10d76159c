package proxy

import (
	"sync"
	"sync/atomic"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// A tally is what one link has passed on since it was last taken. It may outlive the link.
type tally struct {
	due                        *dueTallies
	session, pool, destination string

	sent, received atomic.Uint64
	// listed is set while the tally is among those that are due, so that counting seldom takes a lock.
	listed atomic.Bool
}

// dueTallies are those that have counted something, oldest first. Nothing is forwarded without a
// lease, so they stop growing soon after the servers go out of reach.
type dueTallies struct {
	mu      sync.Mutex
	tallies []*tally
}

// A till is one direction of a tally. The zero value counts nothing.
type till struct {
	tally *tally
	bytes *atomic.Uint64
}

func (t *tally) tills() (sent, received till) { return till{t, &t.sent}, till{t, &t.received} }

func (t till) add(n int) {
	if t.tally == nil || n == 0 {
		return
	}
	t.bytes.Add(uint64(n))
	if t.tally.listed.Load() || t.tally.listed.Swap(true) {
		return
	}
	due := t.tally.due
	due.mu.Lock()
	defer due.mu.Unlock()
	due.tallies = append(due.tallies, t.tally)
}

// TakeTraffic returns as much as one report holds of what has been passed on, open streams included.
// Each byte is returned once. If more is set, there is more already.
func (p *Proxy) TakeTraffic() (sessions []*wire.SessionTraffic, more bool) {
	due := &p.dueTallies
	due.mu.Lock()
	count := min(len(due.tallies), wire.MaxTrafficCounts)
	taken := due.tallies[:count]
	if due.tallies = due.tallies[count:]; len(due.tallies) == 0 {
		due.tallies = nil
	}
	more = due.tallies != nil
	due.mu.Unlock()

	byID := map[string]*wire.SessionTraffic{}
	for _, t := range taken {
		t.listed.Store(false) // First, so that whatever the swaps miss lists it again.
		used := &pb.DestinationUsage{Destination: t.destination, BytesSent: t.sent.Swap(0), BytesReceived: t.received.Swap(0)}
		if used.BytesSent+used.BytesReceived == 0 {
			continue
		}
		if byID[t.session] == nil {
			byID[t.session] = &wire.SessionTraffic{Session: t.session, Pool: t.pool}
			sessions = append(sessions, byID[t.session])
		}
		byID[t.session].Destinations = append(byID[t.session].Destinations, used)
	}
	return sessions, more
}
