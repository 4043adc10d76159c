// Package ramp is the leader's loop that keeps gradual resumes to their rates. It counts on the
// monotonic clock and never catches up, so neither a failover nor a stall ends in a burst.
package ramp

import (
	"context"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// stepsPerSecond bounds what one ramp writes to the log.
const stepsPerSecond = 10

// Config is what Run works on.
type Config struct {
	State *state.Store
	Raft  state.Proposer
	Log   zerolog.Logger
}

// Run advances every ramp, until ctx ends.
func Run(ctx context.Context, config Config) {
	var pacers sync.WaitGroup
	defer pacers.Wait()
	// Ramps are made in the order of their sequence numbers.
	var newest uint64
	for {
		known := newest
		changed := config.State.Read(func(s *state.State) {
			for record := range s.Ramps() {
				if record.GetSequence() > known {
					newest = max(newest, record.GetSequence())
					pacers.Go(func() { config.pace(ctx, record) })
				}
			}
		})
		select {
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
}

// pace returns when its ramp is gone. Each step waits for as long as its sessions are worth.
func (c Config) pace(ctx context.Context, record *wire.HoldRecord) {
	rate := int64(max(record.GetRamp().GetRate(), 1))
	sessions := (rate + stepsPerSecond - 1) / stepsPerSecond
	period := time.Duration(sessions * int64(time.Second) / rate)
	for due := time.After(period); ; {
		select {
		case <-due:
		case <-ctx.Done():
			return
		}
		due = time.After(period)
		if record = c.find(record.GetSequence()); record == nil {
			return
		}
		step := &wire.AdvanceRamp{
			Scope: record.GetHold().GetScope(), Sequence: record.GetSequence(), Watermark: record.GetRamp().GetWatermark(), Sessions: uint32(sessions),
		}
		if _, err := c.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_AdvanceRamp{AdvanceRamp: step}}); err != nil && ctx.Err() == nil {
			c.Log.Warn().Err(err).Str("hold", record.GetHold().GetId()).Msg("cannot advance a gradual resume; trying again")
			due = time.After(time.Second)
		}
	}
}

func (c Config) find(sequence uint64) (found *wire.HoldRecord) {
	c.State.Read(func(s *state.State) {
		for record := range s.Ramps() {
			if record.GetSequence() == sequence {
				found = record
			}
		}
	})
	return found
}
