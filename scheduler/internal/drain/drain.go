// Package drain is the leader's loop that times the deadlines of drains. It counts them on the
// monotonic clock, so that a step of the wall clock stops no session.
package drain

import (
	"context"
	"time"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// retryPeriod is the pause after an expiry that could not be committed.
const retryPeriod = time.Second

// Config is what Expire works on.
type Config struct {
	State *state.Store
	Raft  state.Proposer
	// WallClock is read only for drains that began before this leader did.
	WallClock func() time.Time
	Log       zerolog.Logger
}

// countdown is one drain's deadline, on the monotonic clock.
type countdown struct {
	node string
	due  time.Time
}

// countdowns are by the drain's sequence number, which a new deadline changes.
type countdowns map[uint64]countdown

// Expire proposes the expiry of each drain when its deadline has passed, until ctx ends.
func Expire(ctx context.Context, config Config) {
	var running countdowns
	config.State.Read(func(s *state.State) { running = running.follow(s, config.inherited) })
	for ctx.Err() == nil {
		changed := config.State.Read(func(s *state.State) { running = running.follow(s, whole) })
		var due <-chan time.Time
		sequence, next, found := running.earliest()
		if found {
			due = time.After(time.Until(next.due))
		}
		select {
		case <-changed:
		case <-ctx.Done():
		case <-due:
			expiry := &wire.ExpireDrain{Name: next.node, Sequence: sequence}
			if _, err := config.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_ExpireDrain{ExpireDrain: expiry}}); err != nil {
				config.Log.Warn().Err(err).Str("node", next.node).Msg("cannot record that a drain's deadline has passed; trying again")
				running[sequence] = countdown{next.node, time.Now().Add(retryPeriod)}
			} else {
				config.Log.Info().Str("node", next.node).Msg("a drain's deadline has passed")
			}
		}
	}
}

func whole(drain *wire.DrainRecord) time.Duration { return drain.GetDeadline().AsDuration() }

// inherited is what is left of a deadline that another leader began to count. Only the wall clock
// can tell, and however wrong that is, the answer is between nothing and the whole deadline.
func (c Config) inherited(drain *wire.DrainRecord) time.Duration {
	end := time.Unix(0, drain.GetStartedUnixNano()).Add(whole(drain))
	return min(max(end.Sub(c.WallClock()), 0), whole(drain))
}

// follow returns the countdowns that s calls for. Those that are new get the time that left gives.
func (c countdowns) follow(s *state.State, left func(*wire.DrainRecord) time.Duration) countdowns {
	current := countdowns{}
	for drain := range s.Drains() {
		if drain.GetDeadline() == nil || drain.GetExpired() {
			continue
		}
		known, ok := c[drain.GetSequence()]
		if !ok {
			known = countdown{drain.GetNode(), time.Now().Add(left(drain))}
		}
		current[drain.GetSequence()] = known
	}
	return current
}

func (c countdowns) earliest() (sequence uint64, first countdown, found bool) {
	for key, candidate := range c {
		if !found || candidate.due.Before(first.due) {
			sequence, first, found = key, candidate, true
		}
	}
	return sequence, first, found
}
