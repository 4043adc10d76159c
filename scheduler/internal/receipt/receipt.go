// Package receipt matches what nodes and gateways report against the stops that they were sent. Receipts are in the
// replicated state. The leader answers with a confirmation as soon as it has heard it, and commits
// it in the background; what one leader had no time to commit, the next hears from the nodes again.
package receipt

import (
	"context"
	"sync"
	"time"

	"github.com/rs/zerolog"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// Margin is added to the lease for the watchdog's period, the freeze itself, and clocks that run apart.
const Margin = 2 * time.Second

// Config is what a Book works on.
type Config struct {
	State *state.Store
	Raft  state.Proposer
	// WallClock is read once for each receipt, to learn how old it is.
	WallClock func() time.Time
	Log       zerolog.Logger
}

// Book follows the open receipts for one term of leadership. It must not be called while the state is being read.
type Book struct {
	config Config
	news   chan struct{}

	mu      sync.Mutex        // taken before the state's lock
	entries map[uint64]*entry // by the receipt's sequence number
	// unsaved holds the entries that have confirmations to commit.
	unsaved map[uint64]*entry
}

// entry is a receipt that the log does not yet show as confirmed.
type entry struct {
	record *wire.ReceiptRecord
	// acknowledged is on the monotonic clock.
	acknowledged time.Time
	// heard is what this leader was told, and unsaved the part of it that is not yet committed.
	heard   map[string]*durationpb.Duration
	unsaved []*wire.Confirmation
	missing int
	// confirmed closes when no party is missing.
	confirmed chan struct{}
}

// NewBook times the receipts that earlier leaders left open, so that no later step of the clock moves them.
func NewBook(config Config) *Book {
	b := &Book{config: config, news: make(chan struct{}, 1), entries: map[uint64]*entry{}, unsaved: map[uint64]*entry{}}
	config.State.Read(func(s *state.State) {
		for record := range s.Receipts() {
			b.entryOf(record)
		}
	})
	return b
}

// entryOf takes a record as the state now has it. The caller holds the lock.
func (b *Book) entryOf(record *wire.ReceiptRecord) *entry {
	if e := b.entries[record.GetSequence()]; e != nil {
		e.record = record
		return e
	}
	// However wrong the wall clock is, nobody waits for longer than from the acknowledgement to the deadline.
	age := max(0, b.config.WallClock().Sub(record.GetHead().GetAcknowledgedAt().AsTime()))
	e := &entry{record: record, acknowledged: time.Now().Add(-age), heard: map[string]*durationpb.Duration{}, confirmed: make(chan struct{})}
	for _, party := range record.GetParties() {
		if !party.GetConfirmed() {
			e.missing++
		}
	}
	if e.missing == 0 {
		close(e.confirmed)
	} else {
		b.entries[record.GetSequence()] = e
	}
	return e
}

// latest is entryOf for a record of any age, even one that has since been dropped.
func (b *Book) latest(record *wire.ReceiptRecord) (e *entry) {
	b.config.State.Read(func(s *state.State) {
		if kept := s.Receipt(record.GetHead().GetId()); kept.GetSequence() == record.GetSequence() {
			record = kept
		}
		e = b.entryOf(record)
	})
	return e
}

// Advance records how far the party with this key has carried out its stops. A report that comes late,
// or says less than an earlier one, takes nothing back.
func (b *Book) Advance(node string, progress *wire.Progress) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.config.State.Read(func(s *state.State) {
		for record := range s.Owed(node) {
			if reached(progress, record.GetHead().GetAction()).Compare(record.GetPosition()) < 0 {
				continue
			}
			b.confirm(b.entryOf(record), node)
		}
	})
}

func reached(progress *wire.Progress, action string) *wire.Position {
	switch action {
	case api.ActionPause, api.ActionSupervise:
		return progress.GetFrozen()
	case api.ActionRevoke:
		return progress.GetDestroyed()
	}
	return progress.GetThawed()
}

func (b *Book) confirm(e *entry, node string) {
	if e.heard[node] != nil {
		return
	}
	e.heard[node] = durationpb.New(time.Since(e.acknowledged))
	e.unsaved, b.unsaved[e.record.GetSequence()] = append(e.unsaved, &wire.Confirmation{Node: node, After: e.heard[node]}), e
	if e.missing--; e.missing == 0 {
		close(e.confirmed)
	}
	select {
	case b.news <- struct{}{}:
	default:
	}
}

// Summary returns a receipt as it stands, without its parties.
func (b *Book) Summary(record *wire.ReceiptRecord) *pb.Receipt {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.latest(record).summary()
}

func (e *entry) summary() *pb.Receipt {
	receipt := proto.CloneOf(e.record.GetHead())
	receipt.Confirmed, receipt.Unconfirmed = e.missing == 0, uint32(e.missing)
	return receipt
}

// Await returns a receipt as it stands once it is confirmed, its deadline has passed or ctx has ended.
// In the last case alone it also returns an error.
func (b *Book) Await(ctx context.Context, record *wire.ReceiptRecord) (*pb.Receipt, error) {
	b.mu.Lock()
	e := b.latest(record)
	b.mu.Unlock()
	head := record.GetHead()
	deadline := e.acknowledged.Add(head.GetDeadline().AsTime().Sub(head.GetAcknowledgedAt().AsTime()))
	select {
	case <-e.confirmed:
	case <-time.After(time.Until(deadline)):
	case <-ctx.Done():
	}

	b.mu.Lock()
	defer b.mu.Unlock()
	receipt := e.summary()
	for _, party := range e.record.GetParties() {
		party = proto.CloneOf(party)
		if after := e.heard[state.PartyKey(party)]; after != nil {
			party.Confirmed, party.ConfirmedAfter, party.Removed = true, after, false
		}
		receipt.Parties = append(receipt.Parties, party)
	}
	b.config.State.Read(func(s *state.State) { s.CountCaptures(receipt) })
	if !receipt.GetConfirmed() && time.Now().Before(deadline) {
		return receipt, ctx.Err()
	}
	return receipt, nil
}
