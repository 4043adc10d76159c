package simnode

import "time"

// Kind says what an Event is.
type Kind string

// A session is Started, then Frozen and Thawed or Parked and Woken any number of times, then Ended.
// One that never starts has no events. A warm VM is Booted in place of Started, and is never Woken.
// Leased is about the whole node.
const (
	Started Kind = "started"
	Frozen  Kind = "frozen"
	Thawed  Kind = "thawed"
	Booted  Kind = "booted"
	Parked  Kind = "parked"
	Woken   Kind = "woken"
	Ended   Kind = "ended"
	Leased  Kind = "leased"
)

// Cause says why a session froze or ended.
type Cause string

// The causes of freezes, and then of ends.
const (
	Held       Cause = "held"
	LeaseEnded Cause = "lease ended"

	Exited   Cause = "exited"
	Stopped  Cause = "stopped"
	Revoked  Cause = "revoked"
	Lost     Cause = "lost"
	Unlisted Cause = "unlisted"
	// Restarted ends a warm VM, which does not outlast the agent.
	Restarted Cause = "restarted"
)

// Event is something that a simulated node did.
type Event struct {
	Kind  Kind
	Cause Cause
	Node  string
	// At is on host.Uptime's clock. The simulated watchdog is never late: a freeze for want of a
	// lease is dated when the lease ended.
	At time.Duration
	// Until is when the lease that was just taken up ends.
	Until time.Duration

	Session string
	// Pool is "tenant/name".
	Pool        string
	Group       string
	Sensitivity string
	CPUs        []int
	// WarmVM is the one that the servers gave the session, whether or not the node still had it.
	WarmVM string
}
