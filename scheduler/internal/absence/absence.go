// Package absence is the leader's loop that gives up the sessions of nodes that stay away. It counts
// on the monotonic clock, and only while this leader was there to listen.
package absence

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/rs/zerolog"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	// Default is how long a node may stay away, unless the lease is long.
	Default = 10 * time.Minute
	// minLeases leaves a node whose lease has ended time to come back.
	minLeases = 3
	period    = time.Second
)

// Limit returns the absence to allow: wanted, or the default if that is zero.
func Limit(wanted, lease time.Duration) (time.Duration, error) {
	least := minLeases * lease
	if limit := cmp.Or(wanted, max(Default, least)); limit >= least {
		return limit, nil
	}
	return 0, fmt.Errorf("cannot give up a node's sessions after %s: --lost-after must be at least %d leases, which is %s", wanted, minLeases, least)
}

// Config is what Watch works on.
type Config struct {
	State *state.Store
	Raft  state.Proposer
	// Silence returns how long it is since a node was heard from.
	Silence func(node string) time.Duration
	// After is the silence that loses a node's sessions.
	After time.Duration
	Log   zerolog.Logger
}

// Watch proposes the loss of each node that has been silent for too long, until ctx ends.
func Watch(ctx context.Context, config Config) {
	listening, looked := time.Now(), time.Now()
	for {
		select {
		case <-time.After(period):
		case <-ctx.Done():
			return
		}
		// A leader that was itself stopped for a while would otherwise wake to find every node absent.
		if stalled := time.Since(looked) - period; stalled > config.After/minLeases {
			listening = time.Now()
		}
		if looked = time.Now(); time.Since(listening) >= config.After {
			var losses sync.WaitGroup
			for _, loss := range config.absent() {
				losses.Go(func() { config.lose(ctx, loss) })
			}
			losses.Wait()
		}
	}
}

func (c Config) absent() (losses []*wire.LoseNode) {
	c.State.Read(func(s *state.State) {
		for _, node := range s.Nodes() {
			if c.Silence(node.Name) >= c.After && (node.HasLive() || node.HasWarm()) {
				losses = append(losses, &wire.LoseNode{Name: node.Name, KeyHash: node.KeyHash, After: durationpb.New(c.After)})
			}
		}
	})
	return losses
}

func (c Config) lose(ctx context.Context, loss *wire.LoseNode) {
	if _, err := c.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_LoseNode{LoseNode: loss}}); err == nil {
		c.Log.Warn().Str("node", loss.GetName()).Stringer("after", c.After).Msg("a node has stayed away, and its sessions are lost")
	} else if ctx.Err() == nil {
		c.Log.Warn().Err(err).Str("node", loss.GetName()).Msg("cannot record that a node's sessions are lost; trying again")
	}
}
