package rig

import (
	"sync"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/simnode"
)

// An Ender has sessions on simulated nodes finish their commands, oldest first.
type Ender struct {
	fleet *Fleet

	mu      sync.Mutex
	started []simnode.Event
}

// NewEnder knows of no session.
func NewEnder(f *Fleet) *Ender { return &Ender{fleet: f} }

// Add takes the event of a session's start.
func (e *Ender) Add(started simnode.Event) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.started = append(e.started, started)
}

// Len counts the sessions that have yet to be ended.
func (e *Ender) Len() int {
	e.mu.Lock()
	defer e.mu.Unlock()
	return len(e.started)
}

// End ends those that started at least so long ago. One that is frozen just now waits for a later call,
// so none may have ended in any other way.
func (e *Ender) End(age time.Duration) {
	e.mu.Lock()
	old, limit := 0, host.Uptime()-age
	for old < len(e.started) && e.started[old].At <= limit {
		old++
	}
	due := e.started[:old]
	e.started = e.started[old:]
	e.mu.Unlock()

	for _, started := range due {
		if !e.fleet.Nodes[started.Node].Exit(started.Session, 0) {
			e.Add(started)
		}
	}
}
