package raftstore

import (
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/hashicorp/raft"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// machine is a state.Store as a raft.FSM. At an entry that it cannot apply it halts for good, and
// takes no snapshot, which would claim to include that entry.
type machine struct {
	store  *state.Store
	timer  Timer
	halted chan struct{}
	once   sync.Once
	err    error // set before halted is closed
}

func newMachine(store *state.Store) *machine {
	return &machine{store: store, halted: make(chan struct{})}
}

func (m *machine) failure() error {
	select {
	case <-m.halted:
		return m.err
	default:
		return nil
	}
}

func (m *machine) Apply(entry *raft.Log) any {
	if m.failure() != nil {
		return nil
	}
	defer m.timer.since(StepApply, time.Now())
	batch := &wire.Batch{}
	if err := proto.Unmarshal(entry.Data, batch); err != nil {
		m.halt(fmt.Errorf("log entry %d is corrupt: %w", entry.Index, err))
		return nil
	}
	results, err := m.store.Apply(entry.Index, batch)
	if err != nil {
		m.halt(err)
		return nil
	}
	return results
}

func (m *machine) halt(err error) {
	m.once.Do(func() {
		m.err = err
		close(m.halted)
	})
}

func (m *machine) Snapshot() (raft.FSMSnapshot, error) {
	if err := m.failure(); err != nil {
		return nil, err
	}
	defer m.timer.since(StepSnapshotCopy, time.Now())
	return snapshot{m.store.Snapshot(), m.timer}, nil
}

// Restore halts at another release's snapshot, which Raft would otherwise retry for ever. After a
// damaged one, Raft may still succeed with an older snapshot or a fresh copy.
func (m *machine) Restore(r io.ReadCloser) error {
	defer r.Close()
	if err := m.failure(); err != nil {
		return err
	}
	defer m.timer.since(StepRestore, time.Now())
	err := m.store.Restore(r)
	if errors.Is(err, state.ErrOtherRelease) {
		m.halt(err)
	}
	return err
}

type snapshot struct {
	*state.Snapshot
	timer Timer
}

func (s snapshot) Persist(sink raft.SnapshotSink) error {
	defer s.timer.since(StepSnapshotWrite, time.Now())
	if err := s.Encode(sink); err != nil {
		return errors.Join(err, sink.Cancel())
	}
	return sink.Close()
}
