package state

import (
	"bytes"
	"cmp"
	"iter"
	"maps"
	"slices"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// Receipt returns the receipt with this id, or nil.
func (s *State) Receipt(id string) *wire.ReceiptRecord { return s.receipts.byID[id] }

// Receipts yields every receipt that is kept, in no order.
func (s *State) Receipts() iter.Seq[*wire.ReceiptRecord] { return maps.Values(s.receipts.byID) }

// Owes reports whether any receipt waits for the party with this key.
func (s *State) Owes(party string) bool { return len(s.receipts.owed[party]) > 0 }

// Owed yields, in no order, the receipts that a node or gateway has yet to confirm.
func (s *State) Owed(node string) iter.Seq[*wire.ReceiptRecord] {
	return func(yield func(*wire.ReceiptRecord) bool) {
		for id := range s.receipts.owed[node] {
			if !yield(s.receipts.byID[id]) {
				return
			}
		}
	}
}

// OwedByAny returns, oldest first, the receipts that some node or gateway has yet to confirm, and still can.
func (s *State) OwedByAny() []*wire.ReceiptRecord {
	records := map[string]*wire.ReceiptRecord{}
	for _, ids := range s.receipts.owed {
		for id := range ids {
			records[id] = s.receipts.byID[id]
		}
	}
	return slices.SortedFunc(maps.Values(records), byReceiptAge)
}

func (s *State) applyAddHold(command *wire.AddHold) Result {
	hold := command.GetHold()
	return s.once(command.GetTicket(), hold.GetAction(), hold.GetScope(), func() (*Stop, error) {
		if command.GetKeepEvidence() && hold.GetAction() == api.ActionRevoke {
			return s.revokeKeepingEvidence(hold)
		}
		return s.addHold(hold)
	})
}

func (s *State) applyLiftHolds(command *wire.LiftHolds) Result {
	return s.once(command.GetTicket(), api.ActionResume, command.GetScope(), func() (*Stop, error) { return s.liftHolds(command) })
}

// once carries out a stop and keeps its receipt, unless that exists. Above all, a resume that is
// sent again must not lift a pause that came in between.
func (s *State) once(ticket *wire.Ticket, action string, scope *pb.Scope, carryOut func() (*Stop, error)) Result {
	if first := s.Receipt(ticket.GetReceipt()); first != nil {
		if !bytes.Equal(first.GetDigest(), ticket.GetDigest()) {
			return Result{Err: transport.Refuse(connect.CodeAlreadyExists, &pb.Refusal{Reason: api.RefusalKeyReused},
				"the idempotency key was already used for a different request, so this %s was not carried out; use a new key", action)}
		}
		return Result{Receipt: first}
	}
	stop, err := carryOut()
	if err != nil || ticket.GetReceipt() == "" {
		return Result{Stop: stop, Err: err}
	}
	record := s.newReceipt(ticket, action, fleet.ScopeOf(scope), stop)
	s.witnessStop(record.GetHead(), ticket.GetKind())
	s.receipts.trim(s.receipts.add(record), ticket.GetReceipt(), s.cluster.GetLimits())
	return Result{Stop: stop, Receipt: record}
}

// Head returns what a stop did, as its receipt says it.
func (stop *Stop) Head(ticket *wire.Ticket, action string, scope fleet.Scope) *pb.Receipt {
	return &pb.Receipt{
		Action: action, Scope: scope.Proto(), Who: ticket.GetWho(), Reason: ticket.GetReason(), Sessions: uint32(stop.Sessions),
		Hold: stop.Hold, Lifted: stop.Lifted, Remaining: stop.Remaining, Freed: uint32(stop.Freed), Rate: stop.Rate, KeepEvidence: stop.KeepEvidence,
		NomadJobs: stop.NomadJobs, NomadJobCount: uint32(stop.NomadJobCount),
		Supervisions: stop.Supervisions,
	}
}

// newReceipt counts from the batch's time. The leader grants no lease from then until the batch is
// applied, so every lease that does not cover the stop was asked for earlier, and ends within one lease.
func (s *State) newReceipt(ticket *wire.Ticket, action string, scope fleet.Scope, stop *Stop) *wire.ReceiptRecord {
	allowance := s.cluster.GetLease().AsDuration() + ticket.GetMargin().AsDuration()
	head := stop.Head(ticket, action, scope)
	head.Id, head.AcknowledgedAt, head.Deadline = ticket.GetReceipt(), timestamp(s.now), timestamp(s.now+allowance.Nanoseconds())
	record := &wire.ReceiptRecord{
		Sequence: s.nextSequence(), Digest: ticket.GetDigest(), Kind: ticket.GetKind(), Home: head.GetScope(), Position: stop.Position, Head: head,
	}
	if scope.Kind == api.ScopeSession {
		record.Home = &pb.Scope{Kind: api.ScopePool, Name: s.sessions[scope.Name].Spec.GetPool()}
	}
	for _, name := range slices.Sorted(maps.Keys(stop.Nodes)) {
		party := &pb.Party{Kind: api.PartyNode, Name: name, Sessions: uint32(stop.Nodes[name])}
		if action == api.ActionPause || action == api.ActionRevoke {
			party.KeepRunning = s.nodes[name].keptRunning(scope)
		}
		record.Parties = append(record.Parties, party)
	}
	for _, gateway := range s.Gateways() {
		record.Parties = append(record.Parties, &pb.Party{Kind: api.PartyGateway, Name: gateway.GetName()})
	}
	return record
}

// keptRunning counts the node's sessions in a scope that the end of its lease may not freeze.
func (n *Node) keptRunning(scope fleet.Scope) uint32 {
	if scope.Kind != api.ScopeSession {
		return uint32(n.sumIn(scope, n.keepRunning))
	}
	if session := n.sessions[scope.Name]; session != nil && session.Pool.KeepRunning {
		return 1
	}
	return 0
}

// confirmReceipts takes the leader's word even for a node that is removed: it confirmed before that.
func (s *State) confirmReceipts(command *wire.ConfirmReceipts) {
	for _, news := range command.GetReceipts() {
		record := s.Receipt(news.GetReceipt())
		if record == nil || record.GetSequence() != news.GetSequence() {
			continue
		}
		record = s.receipts.revise(record)
		for _, confirmation := range news.GetNodes() {
			if party := s.receipts.settle(record, confirmation.GetNode()); party != nil {
				party.Confirmed, party.ConfirmedAfter, party.Removed = true, confirmation.GetAfter(), false
			}
		}
	}
}

// writeOff keeps the next node of this name from confirming anything in its place.
func (s *State) writeOff(node string) {
	for _, record := range slices.Collect(s.Owed(node)) {
		s.receipts.settle(s.receipts.revise(record), node).Removed = true
	}
}

func byReceiptAge(a, b *wire.ReceiptRecord) int { return cmp.Compare(a.GetSequence(), b.GetSequence()) }
