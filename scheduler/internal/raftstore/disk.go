package raftstore

import (
	"fmt"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
)

// haltingLog stops the member at the first write that fails. Raft would carry on, and a member that
// cannot record a hold must neither lead nor count towards the quorum that grants leases.
type haltingLog struct {
	*raftboltdb.BoltStore
	halt func(error)
	// started is set by the first write of a term, which NewRaft makes in its caller's goroutine.
	started atomic.Bool
	// appending is when the write of entries that is under way began, if one is.
	appending atomic.Pointer[time.Time]
}

// stallLimit is how long a leader may wait for its disk before it lets another take over.
const stallLimit = 2 * time.Second

func (l *haltingLog) stalled() bool {
	began := l.appending.Load()
	return began != nil && time.Since(*began) > stallLimit
}

func (l *haltingLog) check(err error) error {
	if err != nil {
		l.halt(fmt.Errorf("cannot write the Raft log: %w; free space on its disk, or repair it, and start the server again", err))
	}
	return err
}

func (l *haltingLog) StoreLog(entry *raft.Log) error { return l.StoreLogs([]*raft.Log{entry}) }

func (l *haltingLog) StoreLogs(entries []*raft.Log) error {
	l.appending.Store(new(time.Now()))
	defer l.appending.Store(nil)
	return l.check(l.BoltStore.StoreLogs(entries))
}

// DeleteRange comes before StoreLogs on a follower whose last entries are overruled.
func (l *haltingLog) DeleteRange(first, last uint64) error {
	return l.check(l.BoltStore.DeleteRange(first, last))
}

func (l *haltingLog) Set(key, value []byte) error { return l.check(l.BoltStore.Set(key, value)) }

// SetUint64 writes a term. Raft would panic at an error and must not be told of a success, so the
// goroutine that asked is ended.
func (l *haltingLog) SetUint64(key []byte, value uint64) error {
	err := l.check(l.BoltStore.SetUint64(key, value))
	if running := l.started.Swap(true); running && err != nil {
		runtime.Goexit()
	}
	return err
}
