package state

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// receiptShelves keeps the latest receipts. Each kind of caller has one shelf for stops of single
// sessions and one for wider stops, and a receipt can push out only another of its own shelf.
type receiptShelves struct {
	byID    map[string]*wire.ReceiptRecord
	shelves map[shelfLabel]*shelf
	// owed holds, for each party's key, the ids of the receipts that it can still confirm.
	owed map[string]map[string]bool
}

type shelfLabel struct {
	kind    string
	session bool
}

// shelf is shared by owners, which are tenants or, on the operators' shelves, tokens.
type shelf struct {
	total  load
	owners map[string]*pile
}

// pile is one owner's receipts, oldest first.
type pile struct {
	load
	ids []string
}

type load struct{ receipts, lines int }

func (l *load) add(record *wire.ReceiptRecord, sign int) {
	l.receipts += sign
	l.lines += sign * (len(record.GetParties()) + len(record.GetHead().GetLifted()) + len(record.GetHead().GetRemaining()) + len(record.GetHead().GetNomadJobs()))
}

func newReceiptShelves() receiptShelves {
	return receiptShelves{byID: map[string]*wire.ReceiptRecord{}, shelves: map[shelfLabel]*shelf{}, owed: map[string]map[string]bool{}}
}

// records returns every receipt, oldest first.
func (r *receiptShelves) records() []*wire.ReceiptRecord {
	return slices.SortedFunc(maps.Values(r.byID), byReceiptAge)
}

// add must be given receipts oldest first. It returns the shelf that has taken this one.
func (r *receiptShelves) add(record *wire.ReceiptRecord) *shelf {
	head := record.GetHead()
	label, owner := shelfLabel{record.GetKind(), head.GetScope().GetKind() == api.ScopeSession}, head.GetWho()
	if label.kind != api.HoldOperator { // A tenant can make itself more tokens.
		owner = fleet.TenantOf(record.GetHome().GetName())
	}
	if r.shelves[label] == nil {
		r.shelves[label] = &shelf{owners: map[string]*pile{}}
	}
	on := r.shelves[label]
	if on.owners[owner] == nil {
		on.owners[owner] = &pile{}
	}
	r.byID[head.GetId()], on.owners[owner].ids = record, append(on.owners[owner].ids, head.GetId())
	on.total.add(record, +1)
	on.owners[owner].add(record, +1)

	for _, party := range record.GetParties() {
		if party.GetConfirmed() || party.GetRemoved() {
			continue
		}
		if r.owed[PartyKey(party)] == nil {
			r.owed[PartyKey(party)] = map[string]bool{}
		}
		r.owed[PartyKey(party)][head.GetId()] = true
	}
	return on
}

// trim drops the oldest receipts of whoever has the most, until the shelf is within its limits.
// It spares the newest, however large.
func (r *receiptShelves) trim(on *shelf, newest string, limits *wire.Limits) {
	for on.total.receipts > 1 {
		var measure func(load) int
		switch {
		case on.total.receipts > int(limits.GetReceipts()):
			measure = func(l load) int { return l.receipts }
		case on.total.lines > int(limits.GetReceiptLines()):
			measure = func(l load) int { return l.lines }
		default:
			return
		}
		var greediest string
		var most *pile
		for owner, p := range on.owners {
			if p.ids[0] != newest && (most == nil || measure(p.load) > measure(most.load) ||
				measure(p.load) == measure(most.load) && byReceiptAge(r.byID[p.ids[0]], r.byID[most.ids[0]]) < 0) {
				greediest, most = owner, p
			}
		}
		r.dropOldest(on, greediest)
	}
}

func (r *receiptShelves) dropOldest(on *shelf, owner string) {
	p := on.owners[owner]
	id := p.ids[0]
	record := r.byID[id]
	on.total.add(record, -1)
	p.add(record, -1)
	if p.ids = p.ids[1:]; len(p.ids) == 0 {
		delete(on.owners, owner)
	}
	delete(r.byID, id)
	for _, party := range record.GetParties() {
		r.forgive(PartyKey(party), id)
	}
}

func (r *receiptShelves) forgive(node, id string) {
	if delete(r.owed[node], id); len(r.owed[node]) == 0 {
		delete(r.owed, node)
	}
}

// revise replaces a record with a copy that may be passed to settle. Readers may have kept the original.
func (r *receiptShelves) revise(record *wire.ReceiptRecord) *wire.ReceiptRecord {
	revised := &wire.ReceiptRecord{
		Sequence: record.GetSequence(), Digest: record.GetDigest(), Kind: record.GetKind(), Home: record.GetHome(),
		Position: record.GetPosition(), Head: record.GetHead(), Parties: slices.Clone(record.GetParties()),
	}
	r.byID[record.GetHead().GetId()] = revised
	return revised
}

// settle ends a node's debt and returns its line to be filled in, or nil if it has no unconfirmed one.
func (r *receiptShelves) settle(revised *wire.ReceiptRecord, node string) *pb.Party {
	at, found := slices.BinarySearchFunc(revised.GetParties(), node, func(party *pb.Party, name string) int { return compareParties(PartyKey(party), name) })
	if !found || revised.Parties[at].GetConfirmed() {
		return nil
	}
	r.forgive(node, revised.GetHead().GetId())
	revised.Parties[at] = proto.CloneOf(revised.Parties[at])
	return revised.Parties[at]
}

// compareParties orders keys as a receipt lists them: nodes, then gateways.
func compareParties(a, b string) int {
	return cmp.Or(cmp.Compare(strings.Count(a, "/"), strings.Count(b, "/")), strings.Compare(a, b))
}
