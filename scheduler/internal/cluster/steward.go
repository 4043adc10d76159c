package cluster

import (
	"context"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/raftstore"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	stewardPeriod = 250 * time.Millisecond
	// caughtUpWithin is how many entries a server may be behind and still get its vote.
	caughtUpWithin = 64
)

// steward is the leader's care of the members: it gives a vote to those that have caught up,
// and moves to a newer version of the log once all can apply it.
func (c *Cluster) steward(term context.Context) {
	for ok := true; ok; ok = transport.Sleep(term, stewardPeriod) {
		err := c.change(term, func() error {
			members, statuses := c.Raft.Members(), map[string]*wire.StatusResponse{c.config.Self.ID: c.status()}
			for id, status := range c.directory.answers() {
				statuses[id] = status
			}
			if member, changed := amendment(members, statuses, statuses[c.config.Self.ID]); changed {
				c.config.Log.Info().Str("server", NameOf(member.ID)).Str("address", member.Address).Bool("voter", member.Voter).Msg("updating a server")
				return c.Raft.Put(term, member)
			}
			return c.raiseLogVersion(term, commonVersion(members, statuses))
		})
		if err != nil && term.Err() == nil {
			c.config.Log.Warn().Err(err).Msg("cannot update the servers")
		}
	}
}

// amendment returns the first member that has earned its vote. It leaves a new address to the directory:
// hashicorp/raft changes one without the lock that replication reads it under.
func amendment(members []raftstore.Member, statuses map[string]*wire.StatusResponse, leader *wire.StatusResponse) (raftstore.Member, bool) {
	for _, member := range members {
		status := statuses[member.ID]
		if status == nil {
			continue
		}
		// The epoch shows that it has any state at all, which a short log would otherwise hide.
		caughtUp := status.GetEpoch() == leader.GetEpoch() && status.GetAppliedIndex()+caughtUpWithin >= leader.GetAppliedIndex()
		if amended := (raftstore.Member{ID: member.ID, Address: member.Address, Voter: member.Voter || caughtUp}); amended != member {
			return amended, true
		}
	}
	return raftstore.Member{}, false
}

// commonVersion is the newest version of the log that every member can apply, or zero if any is silent.
func commonVersion(members []raftstore.Member, statuses map[string]*wire.StatusResponse) uint32 {
	var version uint32
	for i, member := range members {
		if own := statuses[member.ID].GetLogVersion(); i == 0 || own < version {
			version = own
		}
	}
	return version
}

func (c *Cluster) raiseLogVersion(ctx context.Context, version uint32) error {
	var written uint32
	c.state.Read(func(s *state.State) { written = s.LogVersion() })
	if version <= written {
		return nil
	}
	c.config.Log.Info().Uint32("version", version).Msg("every server has been upgraded; raising the version of the log")
	_, err := c.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_RaiseLogVersion{RaiseLogVersion: &wire.RaiseLogVersion{Version: version}}})
	return err
}
