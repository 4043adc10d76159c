package state

import (
	"context"
	"fmt"
	"sync"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// changes is what one batch touched.
type changes struct {
	nodes    []string
	sessions []string
	// holds is set when the derived state of any number of sessions may have changed.
	holds  bool
	tokens bool
	meters meterChanges
	// witness is the store's, and time is shared by the events that it records.
	witness *witness
	time    *timestamppb.Timestamp
	// The rest is for gateways.
	secrets                    []Owner
	wideHolds, ramps, gateways bool
}

// reset keeps the lists' room for the next batch, unless it is unusually large.
func (c *changes) reset() {
	if cap(c.sessions) > recentChanges {
		c.sessions = nil
	}
	*c = changes{nodes: c.nodes[:0], sessions: c.sessions[:0]}
}

// Store guards a State, and wakes those who wait for it to change.
type Store struct {
	mu    sync.RWMutex
	state *State
	// witness is nil unless this server leads.
	witness *witness

	changed       chan struct{}
	tokensChanged chan struct{}
	// Whoever holds mu only for reading needs nodeChangedMu too. Were mu taken whole for this, each of the
	// streams that a pause wakes would hold up all the others.
	nodeChanged   map[string]chan struct{}
	nodeChangedMu sync.Mutex
	// recent holds the ids of changed sessions.
	recent tail[string]
}

// NewStore returns the store of a fleet that has not been bootstrapped.
func NewStore() *Store {
	return &Store{
		state:         newState(),
		changed:       make(chan struct{}),
		nodeChanged:   map[string]chan struct{}{},
		tokensChanged: make(chan struct{}),
		recent:        tail[string]{from: 1, next: 1},
	}
}

// Apply applies one entry of the log. It fails, having applied nothing, only if a newer release
// wrote the entry. The caller must then stop: skipping an entry would fork the state.
func (st *Store) Apply(index uint64, batch *wire.Batch) ([]Result, error) {
	if batch.GetVersion() == 0 || batch.GetVersion() > LogVersion {
		return nil, fmt.Errorf("log entry %d has version %d and this release reads %d; %w", index, batch.GetVersion(), LogVersion, ErrOtherRelease)
	}
	for _, command := range batch.GetCommands() {
		if command.GetKind() == nil {
			return nil, fmt.Errorf("log entry %d holds a command that this release does not know; %w", index, ErrOtherRelease)
		}
	}

	st.mu.Lock()
	defer st.mu.Unlock()
	s := st.state
	s.index, s.now, s.changes.witness = index, batch.GetUnixNano(), st.witness
	s.ledger.advance(s.now)
	results := make([]Result, len(batch.GetCommands()))
	for i, command := range batch.GetCommands() {
		results[i] = s.apply(command)
	}
	s.setMeters()
	s.ledger.trim(s.cluster.GetLimits())
	s.pruneEnded()
	s.feedGateways()
	st.announce(s.changes)
	s.changes.reset()
	return results, nil
}

func (st *Store) announce(c changes) {
	for _, name := range c.nodes {
		if changed, ok := st.nodeChanged[name]; ok {
			close(changed)
			delete(st.nodeChanged, name)
		}
	}
	if c.tokens {
		close(st.tokensChanged)
		st.tokensChanged = make(chan struct{})
	}
	for _, id := range c.sessions {
		st.recent.add(id)
	}
	if c.holds {
		st.recent.skip()
	}
	close(st.changed)
	st.changed = make(chan struct{})
}

// Read calls view, which must not block or keep a *Session or *Node. The channel closes at the next change.
func (st *Store) Read(view func(*State)) <-chan struct{} {
	st.mu.RLock()
	defer st.mu.RUnlock()
	view(st.state)
	return st.changed
}

// Query is Read for a view that computes a value.
func Query[T any](st *Store, view func(*State) (T, error)) (value T, err error) {
	st.Read(func(s *State) { value, err = view(s) })
	return value, err
}

// Await calls view after each change, until it returns true or an error.
func (st *Store) Await(ctx context.Context, view func(*State) (bool, error)) error {
	for {
		var done bool
		var err error
		changed := st.Read(func(s *State) { done, err = view(s) })
		if done || err != nil {
			return err
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// Exclusive is Read with no other reader present, for trials on the placer.
func (st *Store) Exclusive(view func(*State)) <-chan struct{} {
	st.mu.Lock()
	defer st.mu.Unlock()
	view(st.state)
	return st.changed
}

// NodeChanged returns a channel that closes when what this node must enforce next changes.
func (st *Store) NodeChanged(name string) <-chan struct{} {
	st.mu.RLock()
	defer st.mu.RUnlock()
	st.nodeChangedMu.Lock()
	defer st.nodeChangedMu.Unlock()
	if st.nodeChanged[name] == nil {
		st.nodeChanged[name] = make(chan struct{})
	}
	return st.nodeChanged[name]
}

// TokensChanged returns a channel that closes when any API token next changes.
func (st *Store) TokensChanged() <-chan struct{} {
	st.mu.RLock()
	defer st.mu.RUnlock()
	return st.tokensChanged
}

// Cursor marks how much of the changes to sessions a watcher has seen. Zero has seen nothing.
type Cursor uint64

// ReadSince is Read for a watcher, and advances its cursor. Unless all is set, only the sessions
// with the given ids have changed.
func (st *Store) ReadSince(cursor *Cursor, view func(s *State, ids []string, all bool)) <-chan struct{} {
	return st.Read(func(s *State) {
		ids, listed := st.recent.since(uint64(*cursor))
		view(s, ids, !listed)
		*cursor = Cursor(st.recent.next)
	})
}
