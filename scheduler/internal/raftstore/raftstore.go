// Package raftstore replicates a state.Store with hashicorp/raft, over a log and snapshots on disk.
package raftstore

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/logschema"
)

const retryPause = 50 * time.Millisecond

// Store is one member. Writes are accepted only while Run is running.
type Store struct {
	raft    *raft.Raft
	logs    *haltingLog
	machine *machine
	id      raft.ServerID
	peers   Transport

	checker          atomic.Pointer[logschema.Checker]
	urgent, ordinary chan *proposal
	// stopped is closed once nothing reads the lanes.
	stopped chan struct{}
	// committing is held while a batch is in flight, and while leadership is handed over.
	committing sync.Mutex
	// stopInFlight closes once the latest batch of stops has been applied, or has failed.
	stopInFlight atomic.Pointer[chan struct{}]
	// reign is the last term in which this member led and had applied every earlier entry.
	reign atomic.Pointer[reign]
	// leaderChanged is closed and replaced whenever this member's idea of the leader changes.
	leaderChanged atomic.Pointer[chan struct{}]
}

// Run commits proposals until ctx ends, and then shuts the member down. For each term that this
// member leads it calls lead, once it has caught up, with a context that ends with the term.
func (s *Store) Run(ctx context.Context, lead func(context.Context)) error {
	ctx, cancel := context.WithCancel(ctx)
	var workers sync.WaitGroup
	workers.Go(func() { s.commit(ctx) })
	workers.Go(func() { s.followLeadership(ctx, lead) })
	workers.Go(func() { s.announceLeaders(ctx) })

	var err error
	select {
	case <-ctx.Done():
	case <-s.machine.halted:
		err = s.machine.err
	}
	cancel()
	err = errors.Join(err, s.Close())
	workers.Wait()
	return err
}

// Close shuts down a member that is not going to be Run.
func (s *Store) Close() error {
	shutdown := s.raft.Shutdown()
	// Closing the transport first ends calls to a peer that hangs, which the shutdown would wait for.
	return errors.Join(s.peers.Close(), shutdown.Error(), s.logs.Close())
}

// await exists because a future that races with shutdown may never be answered, nor one of a
// former leader whose disk hangs.
func (s *Store) await(ctx context.Context, future raft.Future) error {
	done := make(chan error, 1)
	go func() { done <- future.Error() }()
	for {
		select {
		case err := <-done:
			return err
		case <-s.stopped:
			return raft.ErrRaftShutdown
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(retryPause):
			if s.logs.stalled() && s.raft.State() != raft.Leader {
				return raft.ErrLeadershipLost
			}
		}
	}
}
