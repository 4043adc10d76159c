package main

import (
	"context"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/rig"
	"github.com/bulkhead-fleet/bulkhead/bench/simnode"
)

// nodes is what the simulated nodes have been seen to do.
type nodes struct {
	mu sync.Mutex
	// running lists the sessions in the order that they started, until they are taken.
	running []placed
	// starts counts by session, and so is never more than one.
	starts map[string]int
	// latest is each node's latest lease.
	latest map[string]simnode.Event
	leases leases
}

type placed struct{ node, session string }

// leases sums up the renewals since it was last taken.
type leases struct {
	// lapsed are the nodes whose lease ended before they had the next.
	lapsed map[string]bool
	// closest is the least that any node had left when it renewed.
	closest time.Duration
	times   []time.Duration
}

func newLeases() leases { return leases{lapsed: map[string]bool{}, closest: math.MaxInt64} }

// busiest returns the most renewals in any stretch of time of this length.
func (l leases) busiest(window time.Duration) (most int) {
	slices.Sort(l.times)
	for i, at := range l.times {
		end, _ := slices.BinarySearch(l.times, at+window)
		most = max(most, end-i)
	}
	return most
}

func (n *nodes) observe(event simnode.Event) {
	n.mu.Lock()
	defer n.mu.Unlock()
	switch event.Kind {
	case simnode.Started:
		n.starts[event.Session]++
		n.running = append(n.running, placed{event.Node, event.Session})
	case simnode.Leased:
		if last, had := n.latest[event.Node]; had {
			left := last.Until - event.At
			n.leases.closest, n.leases.times = min(n.leases.closest, left), append(n.leases.times, event.At)
			if left <= 0 {
				n.leases.lapsed[event.Node] = true
			}
		}
		n.latest[event.Node] = event
	}
}

func (n *nodes) takeLeases() (taken leases) {
	n.mu.Lock()
	defer n.mu.Unlock()
	taken, n.leases = n.leases, newLeases()
	return taken
}

// takeOldest returns the session that has run for longest, once.
func (n *nodes) takeOldest() (oldest placed, ok bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if len(n.running) == 0 {
		return placed{}, false
	}
	oldest, n.running = n.running[0], n.running[1:]
	return oldest, true
}

// awaitRenewed returns once every node has a lease that it asked for after a moment on host.Uptime's clock.
func (n *nodes) awaitRenewed(ctx context.Context, after time.Duration) error {
	return rig.Until(ctx, func() error {
		n.mu.Lock()
		defer n.mu.Unlock()
		for name, latest := range n.latest {
			if latest.Until-lease < after {
				return fmt.Errorf("%s has not renewed", name)
			}
		}
		return nil
	})
}

func (n *nodes) checkStartedOnce() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	for session, starts := range n.starts {
		if starts > 1 {
			return fmt.Errorf("session %s was started %d times", session, starts)
		}
	}
	return nil
}
