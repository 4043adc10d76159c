// Package raftstore replicates a state.Store with hashicorp/raft, over a log and snapshots on disk.
package raftstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"connectrpc.com/connect"
	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/internal/durable"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	electionTimeout  = 500 * time.Millisecond
	barrierRetry     = 50 * time.Millisecond
	snapshotsKept    = 2
	snapshotInterval = 10 * time.Second
	snapshotEntries  = 2048
)

// Config describes one member of a Raft cluster.
type Config struct {
	Dir       string
	ID        raft.ServerID
	Transport raft.Transport
	// Founders are the members that a directory with no state starts from.
	Founders []raft.Server
	Log      zerolog.Logger
}

// Store is one member. Writes are accepted only while Run is running.
type Store struct {
	raft    *raft.Raft
	logs    *raftboltdb.BoltStore
	machine *machine

	urgent, ordinary chan *proposal
	// stopped is closed once nothing reads the lanes.
	stopped chan struct{}
	// caughtUpTerm is the last term in which this member led and had applied every earlier entry.
	caughtUpTerm atomic.Uint64
}

// Open loads the latest snapshot into target. The rest of the log follows once there is a leader.
func Open(config Config, target *state.Store) (*Store, error) {
	store, err := open(config, target)
	if err != nil {
		return nil, fmt.Errorf("cannot start Raft in %s: %w", config.Dir, err)
	}
	return store, nil
}

func open(config Config, target *state.Store) (*Store, error) {
	settings := raft.DefaultConfig()
	settings.LocalID, settings.Logger = config.ID, newLogger(config.Log)
	settings.HeartbeatTimeout, settings.ElectionTimeout, settings.LeaderLeaseTimeout = electionTimeout, electionTimeout, electionTimeout
	settings.SnapshotInterval, settings.SnapshotThreshold, settings.TrailingLogs = snapshotInterval, snapshotEntries, snapshotEntries
	snapshots, err := raft.NewFileSnapshotStoreWithLogger(config.Dir, snapshotsKept, settings.Logger)
	if err != nil {
		return nil, err
	}

	path := filepath.Join(config.Dir, "raft.db")
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		if err := found(path, config, settings, snapshots); err != nil {
			return nil, err
		}
	}
	logs, err := raftboltdb.NewBoltStore(path)
	if err != nil {
		return nil, err
	}
	store := &Store{
		logs: logs, machine: newMachine(target),
		urgent: make(chan *proposal), ordinary: make(chan *proposal), stopped: make(chan struct{}),
	}
	if err := store.start(settings, snapshots, config.Transport); err != nil {
		return nil, errors.Join(cmp.Or(store.machine.failure(), err), logs.Close())
	}
	return store, nil
}

func (s *Store) start(settings *raft.Config, snapshots raft.SnapshotStore, peers raft.Transport) (err error) {
	// NewRaft panics, before it has started anything, if the log does not reach back to the snapshot that it loaded.
	defer func() {
		switch cause := recover(); cause {
		case nil:
		case raft.ErrLogNotFound:
			err = errors.New("the latest snapshot is missing or damaged, and the log does not reach back far enough to do without it; restore the directory from a backup")
		default:
			panic(cause)
		}
	}()
	s.raft, err = raft.NewRaft(settings, s.machine, s.logs, s.logs, snapshots, peers)
	return err
}

// found writes the first log under another name: a crash half way would leave a term and no members.
func found(path string, config Config, settings *raft.Config, snapshots raft.SnapshotStore) error {
	draft := path + ".new"
	if err := durable.Remove(draft); err != nil {
		return err
	}
	logs, err := raftboltdb.NewBoltStore(draft)
	if err != nil {
		return err
	}
	err = raft.BootstrapCluster(settings, logs, logs, snapshots, config.Transport, raft.Configuration{Servers: config.Founders})
	if errors.Is(err, raft.ErrCantBootstrap) {
		err = fmt.Errorf("there are snapshots but %s is missing; put it back", path)
	}
	if err = errors.Join(err, logs.Close()); err != nil {
		return err
	}
	if err := os.Link(draft, path); err != nil {
		return err
	}
	return durable.Remove(draft)
}

// Run commits proposals until ctx ends, and then shuts the member down. For each term that this
// member leads it calls lead, once it has caught up, with a context that ends with the term.
func (s *Store) Run(ctx context.Context, lead func(context.Context)) error {
	ctx, cancel := context.WithCancel(ctx)
	var workers sync.WaitGroup
	workers.Go(func() { s.commit(ctx) })
	workers.Go(func() { s.followLeadership(ctx, lead) })

	var err error
	select {
	case <-ctx.Done():
	case <-s.machine.halted:
		err = s.machine.err
	}
	cancel()
	err = errors.Join(err, s.raft.Shutdown().Error())
	workers.Wait()
	return errors.Join(err, s.logs.Close())
}

func (s *Store) followLeadership(ctx context.Context, lead func(context.Context)) {
	endTerm := func() {}
	defer func() { endTerm() }()
	for {
		select {
		case <-ctx.Done():
			return
		case leading := <-s.raft.LeaderCh():
			endTerm()
			if leading {
				endTerm = s.beginTerm(ctx, lead)
			}
		}
	}
}

func (s *Store) beginTerm(ctx context.Context, lead func(context.Context)) (end func()) {
	ctx, cancel := context.WithCancel(ctx)
	var leading sync.WaitGroup
	leading.Go(func() {
		if s.catchUp(ctx) {
			lead(ctx)
		}
	})
	return func() {
		cancel()
		leading.Wait()
	}
}

// catchUp keeps trying, because a barrier can fail in a term that goes on, as during a transfer of
// leadership that comes to nothing.
func (s *Store) catchUp(ctx context.Context) bool {
	for {
		term := s.raft.CurrentTerm()
		if s.await(ctx, s.raft.Barrier(0)) == nil && s.machine.failure() == nil {
			s.caughtUpTerm.Store(term)
			return true
		}
		select {
		case <-time.After(barrierRetry):
		case <-ctx.Done():
			return false
		}
	}
}

// ConfirmLeader returns nil only if the state now holds every write that was acknowledged before
// the call: this member has caught up in its term, and a quorum still follows it.
func (s *Store) ConfirmLeader(ctx context.Context) error {
	term := s.caughtUpTerm.Load()
	if err := s.await(ctx, s.raft.VerifyLeader()); err != nil {
		return unavailable(err)
	}
	if err := s.machine.failure(); err != nil {
		return unavailable(err)
	}
	if s.raft.CurrentTerm() != term {
		return unavailable(errors.New("the new leader is still catching up"))
	}
	return nil
}

// await exists because a future that races with shutdown may never be answered.
func (s *Store) await(ctx context.Context, future raft.Future) error {
	done := make(chan error, 1)
	go func() { done <- future.Error() }()
	select {
	case err := <-done:
		return err
	case <-s.stopped:
		return raft.ErrRaftShutdown
	case <-ctx.Done():
		return ctx.Err()
	}
}

func unavailable(cause error) error {
	return transport.Errorf(connect.CodeUnavailable, "this server cannot commit just now (%w); try again", cause)
}
