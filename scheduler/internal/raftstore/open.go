package raftstore

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/internal/durable"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// LogFile is the name of the log in a member's directory.
const LogFile = "raft.db"

const (
	electionTimeout = 500 * time.Millisecond
	// commitNotice bounds how long an idle follower goes without hearing that an entry is committed.
	commitNotice = 20 * time.Millisecond
	// entriesPerMessage keeps a message to a follower that is catching up near 16 MiB at worst.
	entriesPerMessage = 16
	// entriesCached spares replication from reading back what was just written.
	entriesCached    = 4
	snapshotsKept    = 2
	snapshotInterval = 10 * time.Second
	snapshotEntries  = 2048
)

// Config describes one member of a Raft cluster.
type Config struct {
	Dir       string
	ID        raft.ServerID
	Transport Transport
	// Founders are the members that a directory with no state starts from. With none, it waits to be added.
	Founders []raft.Server
	Timer    Timer
	Log      zerolog.Logger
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
	settings.LocalID, settings.Logger = config.ID, NewLogger(config.Log)
	settings.HeartbeatTimeout, settings.ElectionTimeout, settings.LeaderLeaseTimeout = electionTimeout, electionTimeout, electionTimeout
	settings.SnapshotInterval, settings.SnapshotThreshold, settings.TrailingLogs = snapshotInterval, snapshotEntries, snapshotEntries
	settings.CommitTimeout, settings.MaxAppendEntries, settings.ShutdownOnRemove = commitNotice, entriesPerMessage, false
	snapshots, err := raft.NewFileSnapshotStoreWithLogger(config.Dir, snapshotsKept, settings.Logger)
	if err != nil {
		return nil, err
	}

	path := filepath.Join(config.Dir, LogFile)
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) && len(config.Founders) > 0 {
		if err := found(path, config, settings, snapshots); err != nil {
			return nil, err
		}
	}
	logs, err := raftboltdb.NewBoltStore(path)
	if err != nil {
		return nil, err
	}
	store := &Store{
		machine: newMachine(target), id: config.ID, peers: config.Transport,
		urgent: make(chan *proposal), ordinary: make(chan *proposal), stopped: make(chan struct{}),
	}
	store.machine.timer = config.Timer
	store.logs = &haltingLog{BoltStore: logs, halt: store.machine.halt}
	store.leaderChanged.Store(new(make(chan struct{})))
	if err := store.start(settings, snapshots); err != nil {
		return nil, errors.Join(cmp.Or(store.machine.failure(), err), logs.Close())
	}
	return store, nil
}

func (s *Store) start(settings *raft.Config, snapshots raft.SnapshotStore) (err error) {
	// NewRaft panics, before it has started anything, if it cannot write its term, or if the log does
	// not reach back to the snapshot that it loaded.
	defer func() {
		switch cause := recover(); {
		case cause == nil:
		case s.machine.failure() != nil:
			err = s.machine.failure()
		case cause == any(raft.ErrLogNotFound):
			err = errors.New("the latest snapshot is missing or damaged, and the log does not reach back far enough to do without it; restore the directory from a backup")
		default:
			panic(cause)
		}
	}()
	peers := &persistent{Transport: s.peers, disk: s.logs}
	cached, err := raft.NewLogCache(entriesCached, s.logs)
	if err != nil {
		return err
	}
	s.raft, err = raft.NewRaft(settings, s.machine, cached, s.logs, snapshots, peers)
	peers.member.Store(s.raft)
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
