package outage

import (
	"context"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/rig"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/simnode"
)

// Lease is the servers' default.
const Lease = 10 * time.Second

// Leases follows those of the simulated nodes.
type Leases struct {
	mu sync.Mutex
	// latest is each node's.
	latest   map[string]simnode.Event
	renewals Renewals
}

// NewLeases knows of no node until it has observed its lease.
func NewLeases() *Leases { return &Leases{latest: map[string]simnode.Event{}, renewals: noRenewals()} }

// Renewals sums up those of a stretch of time.
type Renewals struct {
	// Lapsed are the nodes whose lease ended before they had the next.
	Lapsed map[string]bool
	// Closest is the least that any node had left when it renewed.
	Closest time.Duration
	Times   []time.Duration
}

func noRenewals() Renewals { return Renewals{Lapsed: map[string]bool{}, Closest: math.MaxInt64} }

// Busiest returns the most renewals in any stretch of time of this length.
func (r Renewals) Busiest(window time.Duration) (most int) {
	slices.Sort(r.Times)
	for i, at := range r.Times {
		end, _ := slices.BinarySearch(r.Times, at+window)
		most = max(most, end-i)
	}
	return most
}

// Observe must be told what the nodes do.
func (l *Leases) Observe(event simnode.Event) {
	if event.Kind != simnode.Leased {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if last, had := l.latest[event.Node]; had {
		left := last.Until - event.At
		l.renewals.Closest, l.renewals.Times = min(l.renewals.Closest, left), append(l.renewals.Times, event.At)
		if left <= 0 {
			l.renewals.Lapsed[event.Node] = true
		}
	}
	l.latest[event.Node] = event
}

// Take returns the renewals since it was last called.
func (l *Leases) Take() (taken Renewals) {
	l.mu.Lock()
	defer l.mu.Unlock()
	taken, l.renewals = l.renewals, noRenewals()
	return taken
}

// Lost counts the nodes that have no lease now, or have been without one since the last Take.
func (l *Leases) Lost() (nodes int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for name, latest := range l.latest {
		if l.renewals.Lapsed[name] || latest.Until <= host.Uptime() {
			nodes++
		}
	}
	return nodes
}

// AwaitRenewed returns once every node has a lease that it asked for after a moment on host.Uptime's clock.
func (l *Leases) AwaitRenewed(ctx context.Context, after time.Duration) error {
	return rig.Until(ctx, func() error {
		l.mu.Lock()
		defer l.mu.Unlock()
		for name, latest := range l.latest {
			if latest.Until-Lease < after {
				return fmt.Errorf("%s has not renewed", name)
			}
		}
		return nil
	})
}
