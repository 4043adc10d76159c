// Package receipt matches what nodes report against the stops that they were sent.
// It lives in the leader's memory: the holds are durable, and asking again gives a new receipt.
package receipt

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	// Margin is added to the lease for the watchdog's period, the freeze itself, and clocks that run apart.
	Margin = 2 * time.Second
	// kept is how many receipts can be fetched again.
	kept = 1024
)

// Book holds the latest receipts.
type Book struct {
	mu       sync.Mutex
	entries  map[string]*entry
	order    []string
	progress map[string]*wire.Progress
	// owed holds, for each node, the receipts that it has yet to confirm.
	owed map[string]map[*entry]*pb.Party
}

type entry struct {
	receipt                *pb.Receipt
	position               *wire.Position
	acknowledged, deadline time.Time
	unconfirmed            int
	confirmed              chan struct{}
}

// NewBook returns an empty book.
func NewBook() *Book {
	return &Book{entries: map[string]*entry{}, progress: map[string]*wire.Progress{}, owed: map[string]map[*entry]*pb.Party{}}
}

// Open starts the receipt of a stop that has just been committed. A lease granted before now was
// asked for earlier still, so it ends within one lease; any later one covers this stop.
func (b *Book) Open(id, action string, scope *pb.Scope, stop *state.Stop, lease time.Duration) {
	now := time.Now()
	e := &entry{position: stop.Position, acknowledged: now, deadline: now.Add(lease + Margin), unconfirmed: len(stop.Nodes), confirmed: make(chan struct{})}
	e.receipt = &pb.Receipt{
		Id: id, Action: action, Scope: scope, Sessions: uint32(stop.Sessions),
		AcknowledgedAt: timestamppb.New(now), Deadline: timestamppb.New(e.deadline),
		Hold: stop.Hold, Lifted: stop.Lifted, Remaining: stop.Remaining,
	}
	e.closeIfConfirmed()

	b.mu.Lock()
	defer b.mu.Unlock()
	b.entries[id], b.order = e, append(b.order, id)
	for _, node := range slices.Sorted(maps.Keys(stop.Nodes)) {
		party := &pb.Party{Kind: api.ScopeNode, Name: node, Sessions: uint32(stop.Nodes[node])}
		e.receipt.Parties = append(e.receipt.Parties, party)
		if b.owed[node] == nil {
			b.owed[node] = map[*entry]*pb.Party{}
		}
		b.owed[node][e] = party
		b.settle(node) // A quick node reports before the receipt is opened.
	}
	if len(b.order) > kept {
		b.dropOne(now)
	}
}

// dropOne makes room, if it can by an old receipt that nobody waits for any more.
func (b *Book) dropOne(now time.Time) {
	at := max(0, slices.IndexFunc(b.order[:kept/2], func(id string) bool {
		return b.entries[id].unconfirmed == 0 || now.After(b.entries[id].deadline)
	}))
	dropped := b.entries[b.order[at]]
	delete(b.entries, b.order[at])
	b.order = slices.Delete(b.order, at, at+1)
	for _, party := range dropped.receipt.GetParties() {
		delete(b.owed[party.GetName()], dropped)
	}
}

// Advance records how far a node has carried out its stops. A report that comes late, or says less
// than an earlier one, takes nothing back.
func (b *Book) Advance(node string, progress *wire.Progress) {
	b.mu.Lock()
	defer b.mu.Unlock()
	known := b.progress[node]
	b.progress[node] = &wire.Progress{
		Frozen:    later(known.GetFrozen(), progress.GetFrozen()),
		Destroyed: later(known.GetDestroyed(), progress.GetDestroyed()),
		Thawed:    later(known.GetThawed(), progress.GetThawed()),
	}
	b.settle(node)
}

func later(a, b *wire.Position) *wire.Position {
	if a.Compare(b) >= 0 {
		return a
	}
	return b
}

// Forget drops a removed node, so that another of its name confirms nothing in its place.
func (b *Book) Forget(node string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.progress, node)
	delete(b.owed, node)
}

func (b *Book) settle(node string) {
	for e, party := range b.owed[node] {
		if reached(b.progress[node], e.receipt.GetAction()).Compare(e.position) >= 0 {
			party.Confirmed, party.ConfirmedAfter = true, durationpb.New(time.Since(e.acknowledged))
			delete(b.owed[node], e)
			e.unconfirmed--
			e.closeIfConfirmed()
		}
	}
}

func reached(progress *wire.Progress, action string) *wire.Position {
	switch action {
	case api.ActionPause:
		return progress.GetFrozen()
	case api.ActionRevoke:
		return progress.GetDestroyed()
	}
	return progress.GetThawed()
}

func (e *entry) closeIfConfirmed() {
	if e.unconfirmed == 0 {
		e.receipt.Confirmed = true
		close(e.confirmed)
	}
}

// Await returns a receipt as it stands once it is confirmed, its deadline has passed or ctx has
// ended. It returns nil for one that the book does not hold.
func (b *Book) Await(ctx context.Context, id string) *pb.Receipt {
	b.mu.Lock()
	e := b.entries[id]
	b.mu.Unlock()
	if e == nil {
		return nil
	}
	select {
	case <-e.confirmed:
	case <-time.After(time.Until(e.deadline)):
	case <-ctx.Done():
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	return proto.CloneOf(e.receipt)
}
