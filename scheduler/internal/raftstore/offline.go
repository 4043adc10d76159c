package raftstore

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime/debug"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
	"go.etcd.io/bbolt"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// Tail is the end of a stopped member's log. Of two, the one with the later term, and then the later
// index, has every committed entry that the other has.
type Tail struct {
	Term, Index uint64
	// Written is the time of the last command, or zero if only a snapshot has it.
	Written time.Time
}

// Replay builds the state from a stopped member's files, and changes none. It applies the whole log: the
// member cannot tell which of its last entries were acknowledged.
func Replay(dir string) (*state.Store, Tail, error) {
	store := state.NewStore()
	tail, err := replay(dir, store)
	if err != nil {
		return nil, Tail{}, fmt.Errorf("cannot read the log in %s: %w", dir, err)
	}
	return store, tail, nil
}

func replay(dir string, store *state.Store) (tail Tail, err error) {
	// Bolt panics at a damaged page, and faults on a file that was cut short.
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("it is damaged (%v); use another server, or a backup", cause)
		}
	}()
	path := filepath.Join(dir, LogFile)
	if _, err := os.Stat(path); err != nil {
		return tail, err
	}
	logs, err := raftboltdb.New(raftboltdb.Options{Path: path, BoltOptions: &bbolt.Options{ReadOnly: true, Timeout: time.Second}})
	if err != nil {
		return tail, err
	}
	defer logs.Close()
	tail, reached, err := loadSnapshot(dir, store)
	if err != nil {
		return tail, err
	}
	last, err := logs.LastIndex()
	if err != nil {
		return tail, err
	}
	for tail.Index < max(last, reached) {
		var entry raft.Log
		if err := logs.GetLog(tail.Index+1, &entry); err != nil {
			return tail, fmt.Errorf("entry %d is in no sound snapshot, nor in the log (%w); use another server, or a backup", tail.Index+1, err)
		}
		// A snapshot from the leader leaves in place the entries of an earlier term that it overruled.
		if entry.Term < tail.Term && tail.Index >= reached {
			break
		}
		if tail.Term, tail.Index = entry.Term, entry.Index; entry.Type != raft.LogCommand {
			continue
		}
		batch := &wire.Batch{}
		if err := proto.Unmarshal(entry.Data, batch); err != nil {
			return tail, fmt.Errorf("entry %d is corrupt (%w); use another server, or a backup", entry.Index, err)
		}
		if _, err := store.Apply(entry.Index, batch); err != nil {
			return tail, err
		}
		tail.Written = time.Unix(0, batch.GetUnixNano())
	}
	if entry := (raft.Log{}); tail.Written.IsZero() && logs.GetLog(tail.Index, &entry) == nil {
		tail.Written = entry.AppendedAt
	}
	return tail, nil
}

// loadSnapshot loads the newest one that is sound, if any. The log must make up the way to reached,
// which is the index of the newest, sound or not.
func loadSnapshot(dir string, store *state.Store) (loaded Tail, reached uint64, err error) {
	snapshots, err := raft.NewFileSnapshotStoreWithLogger(dir, snapshotsKept, hclog.NewNullLogger())
	if err != nil {
		return loaded, 0, err
	}
	newestFirst, err := snapshots.List()
	for _, meta := range newestFirst {
		reached = max(reached, meta.Index)
		_, content, err := snapshots.Open(meta.ID)
		if err == nil {
			err = errors.Join(store.Restore(content), content.Close())
		}
		if err == nil || errors.Is(err, state.ErrOtherRelease) {
			return Tail{Term: meta.Term, Index: meta.Index}, reached, err
		}
	}
	return loaded, reached, err
}

// Seed gives an empty directory the files of a new cluster, which has one member and starts from a state.
func Seed(dir string, member Member, store *state.Store) error {
	snapshots, err := raft.NewFileSnapshotStoreWithLogger(dir, snapshotsKept, hclog.NewNullLogger())
	if err != nil {
		return err
	}
	var index uint64
	store.Read(func(s *state.State) { index = s.Position().GetIndex() })
	_, encoder := raft.NewInmemTransport(member.RaftAddress()) // It only encodes the address.
	alone := raft.Configuration{Servers: []raft.Server{{ID: raft.ServerID(member.ID), Address: member.RaftAddress()}}}
	sink, err := snapshots.Create(raft.SnapshotVersionMax, index, 1, alone, index, encoder)
	if err != nil {
		return err
	}
	taken := snapshot{Snapshot: store.Snapshot()}
	defer taken.Release()
	if err := taken.Persist(sink); err != nil {
		return err
	}
	logs, err := raftboltdb.NewBoltStore(filepath.Join(dir, LogFile))
	if err != nil {
		return err
	}
	return logs.Close()
}
