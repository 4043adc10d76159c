package nomad

import (
	"context"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// stopPeriod costs Nomad nothing while there is no job to stop.
const stopPeriod = 250 * time.Millisecond

// Proposer commits a command to the log.
type Proposer interface {
	Propose(context.Context, *wire.Command) (state.Result, error)
}

// Controller is the leader's loops. Each pass compares the state with what Nomad says now, so none
// depends on an earlier one, on an event, or on an earlier leader.
type Controller struct {
	Nomad *Client
	State *state.Store
	Raft  Proposer
	Audit audit.Recorder
	Log   zerolog.Logger
}

// Run returns when the term ends, or at once in a fleet without Nomad.
func (c Controller) Run(term context.Context) {
	if c.Nomad == nil {
		return
	}
	var loops sync.WaitGroup
	loops.Go(func() { c.repeat(term, stopPeriod, "stop the Nomad jobs of revoked pools", c.stopJobs) })
	loops.Go(func() { c.repeat(term, c.Nomad.poll, "follow Nomad's drains", c.followDrains) })
	loops.Go(func() {
		c.repeat(term, c.Nomad.poll, "look for sessions whose Nomad allocations have gone", c.endOrphans)
	})
	loops.Wait()
}

// repeat logs a failure when it begins, each minute while it lasts, and when it ends.
func (c Controller) repeat(term context.Context, period time.Duration, job string, pass func(context.Context) error) {
	var complained time.Time
	for {
		began, rest := time.Now(), period
		switch err := pass(term); {
		case term.Err() != nil:
			return
		case err != nil:
			if rest = c.Nomad.poll; time.Since(complained) > time.Minute {
				complained = time.Now()
				c.Log.Warn().Err(err).Msg("cannot " + job + "; trying again")
			}
		case !complained.IsZero():
			complained = time.Time{}
			c.Log.Info().Msg("can " + job + " again")
		}
		// A Nomad that is slow to answer is left as long to itself.
		select {
		case <-time.After(max(rest, min(time.Since(began), callTimeout))):
		case <-term.Done():
			return
		}
	}
}
