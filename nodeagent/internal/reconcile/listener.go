package reconcile

import (
	"fmt"
	"slices"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/gate"
)

// Listener serves sessions through their gates.
type Listener interface {
	// Bind is called once a session's VM has booted, before anything of the tenant's runs in it, and
	// again by each process that adopts the VM, before it is thawed. The session starts out closed.
	// An error ends it.
	Bind(Bound) (Follower, error)
}

// Bound is a session that has a VM.
type Bound struct {
	// Run is the session's record, with its assignment. What Bind adds to a new one is saved, and
	// comes back with an adopted VM. It must not be used after Bind.
	Run     *wire.Run
	Adopted bool
	Gate    *gate.Gate
	// Dir is for small files that are to last as long as the VM does.
	Dir string
	// Converge returns once the node has acted on what the session's Holders now say. It must not be called from Change or Holds.
	Converge func()
}

// Follower is told the rest of one session's life. Its calls never overlap.
type Follower interface {
	// Change gives the present assignment, and says whether the session is open: it has a lease, no
	// hold of any kind, and has not been condemned. It comes just before the VM is frozen or thawed,
	// so it must not block. Settle, which may be nil, is called after the freeze and before the node
	// confirms it, to cut what may no longer be open. It must wait for no disk and no peer.
	Change(assignment *wire.Assignment, open bool) (settle func())
	// End comes last, with the session closed, when its VM is about to be destroyed or left to the
	// next process. It returns once nothing of the follower's is open in the gate.
	End()
}

// Holder is a Follower that can hold its session, as a hold of the servers does.
type Holder interface {
	// Holds is asked at any time, even after End, and must not block.
	Holds(*wire.Assignment) bool
}

// Waiter is a Follower through which its session can wait for something outside. Such a session is not idle.
type Waiter interface {
	// Busy reports whether the session waits for something outside, and when it last did. It must not block.
	Busy() (inFlight bool, last time.Time)
}

// audience is a session's followers, and what they were last told. The reconciler's lock guards it.
type audience struct {
	followers []Follower
	// holders outlast the followers, so that nothing thaws a VM that is left to the next process.
	holders    []Holder
	assignment *wire.Assignment
	open       bool
	// awaited keeps an adopted VM frozen until it has its followers.
	awaited bool
}

func (a *audience) holds(assignment *wire.Assignment) bool {
	return slices.ContainsFunc(a.holders, func(h Holder) bool { return h.Holds(assignment) })
}

func (a *audience) tell(assignment *wire.Assignment, open bool) (settles []func()) {
	if assignment == a.assignment && open == a.open {
		return nil
	}
	a.assignment, a.open = assignment, open
	for _, follower := range a.followers {
		if settle := follower.Change(assignment, open); settle != nil {
			settles = append(settles, settle)
		}
	}
	return settles
}

// bind introduces the session to the listeners. Even if it fails, unbind must follow.
func (w *worker) bind(run *wire.Run, adopted bool) error {
	bound := Bound{Run: run, Adopted: adopted, Gate: w.machine.Gate(), Dir: w.machine.RunDir(), Converge: func() { w.r.update(func() {}) }}
	var holders []Holder
	for _, listener := range w.r.Listeners {
		follower, err := listener.Bind(bound)
		if err != nil {
			return fmt.Errorf("its node cannot serve its gate: %w", err)
		}
		w.followers = append(w.followers, follower)
		if holder, ok := follower.(Holder); ok {
			holders = append(holders, holder)
		}
	}
	w.r.update(func() { w.s.audience = audience{followers: w.followers, holders: holders} })
	return nil
}

func (w *worker) unbind() {
	w.r.mu.Lock()
	for _, settle := range w.s.audience.tell(w.s.assignment, false) {
		settle()
	}
	w.s.audience.followers = nil
	w.r.mu.Unlock()
	for _, follower := range w.followers {
		follower.End()
	}
}
