package nodesync

import (
	"context"
	"fmt"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// outrank returns nil once the state is at or beyond what the caller has seen, which it would
// otherwise ignore. It checks before it proposes, so that a node cannot grow the log.
func (v *Service) outrank(ctx context.Context, seen *wire.Position) error {
	caller := authz.CallerOf(ctx)
	first, err := state.Query(v.State, func(s *state.State) (bool, error) {
		if _, err := caller.Node(s); err != nil {
			return false, err
		}
		return s.CheckSeen(caller.Name, seen, time.Now().UnixNano())
	})
	if !first {
		return err
	}
	// A copy leaves out unknown fields, which may be of any size.
	raise := &wire.RaiseEpoch{Node: caller.Name, Seen: &wire.Position{Epoch: seen.GetEpoch(), Index: seen.GetIndex()}}
	_, err = v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_RaiseEpoch{RaiseEpoch: raise}})
	return err
}

// suspension gives an operator the node's own account of the claim that a recovery may have lost.
func suspension(silent bool, claimedBy string) string {
	account := "it says that it has run no tenant"
	switch {
	case silent:
		account = "it is not in touch"
	case claimedBy != "":
		account = fmt.Sprintf("it says that it has run tenant %q", claimedBy)
	}
	return "a recovery may have lost its claim, and " + account + "; see `bulkhead node confirm --help`"
}
