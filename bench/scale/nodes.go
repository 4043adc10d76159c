package main

import (
	"fmt"
	"sync"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/outage"
	"github.com/bulkhead-fleet/bulkhead/internal/simnode"
)

// nodes is what the simulated nodes have been seen to do.
type nodes struct {
	*outage.Leases

	mu sync.Mutex
	// running lists the sessions in the order that they started, until they are taken.
	running []placed
	// starts counts by session, and so is never more than one.
	starts map[string]int
}

type placed struct{ node, session string }

func (n *nodes) observe(event simnode.Event) {
	if n.Observe(event); event.Kind == simnode.Started {
		n.mu.Lock()
		defer n.mu.Unlock()
		n.starts[event.Session]++
		n.running = append(n.running, placed{event.Node, event.Session})
	}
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
