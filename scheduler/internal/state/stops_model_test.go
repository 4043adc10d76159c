package state_test

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

type modelHold struct {
	id, kind string
	born     int
	// A ramp covers the sessions that were born after from, and by to.
	ramp     bool
	from, to int
	// timed is learnt at the end of a batch. No step that was drawn before then can name it.
	timed *wire.HoldRecord
}

type modelReceipt struct {
	digest, shelf string
	first         *wire.ReceiptRecord
	parties       map[string]string
	// crowded is set once a later receipt is on the same shelf.
	crowded bool
}

func (m *model) tick() int {
	m.clock++
	return m.clock
}

func (m *model) covering(s *modelSession) (holds []*modelHold) {
	for _, scope := range s.scopes() {
		for _, hold := range m.holds[scope] {
			if !s.lost && (!hold.ramp || hold.from < s.born && s.born <= hold.to) {
				holds = append(holds, hold)
			}
		}
	}
	return holds
}

// holdsOver returns the scopes that a session's node must be told are held.
func (m *model) holdsOver(s *modelSession) (scopes []string) {
	for _, scope := range s.scopes() {
		for _, hold := range m.holds[scope] {
			switch {
			case !slices.Contains(m.covering(s), hold):
			case hold.ramp:
				scopes = append(scopes, "session "+s.id)
			default:
				scopes = append(scopes, scope)
			}
		}
	}
	return scopes
}

// in returns the sessions of a scope that have not given up their cores, oldest first.
func (m *model) in(over *pb.Scope) []*modelSession {
	sessions := slices.SortedFunc(maps.Values(m.live), func(a, b *modelSession) int { return cmp.Compare(a.born, b.born) })
	return slices.DeleteFunc(sessions, func(s *modelSession) bool { return !slices.Contains(s.scopes(), scopeText(over)) })
}

// cover is in, and checks that the receipt will wait for all their nodes.
func (m *model) cover(over *pb.Scope, stop *state.Stop) []*modelSession {
	covered, nodes := m.in(over), map[string]int{}
	for _, s := range covered {
		if s.place != nil {
			nodes[s.place.Node]++
		}
	}
	for _, vm := range m.warmIn(scopeText(over)) {
		if nodes[vm.place.Node] == 0 {
			nodes[vm.place.Node] = 0
			m.seen["node confirms for warm VMs alone"]++
		}
	}
	m.require(maps.Equal(nodes, stop.Nodes) && stop.Sessions == len(covered), "the stop of %v is %+v, want %d sessions and nodes %v", over, stop, len(covered), nodes)
	return covered
}

func (m *model) addHold(hold *pb.Hold, stop *state.Stop) {
	covered, scope := m.cover(hold.Scope, stop), scopeText(hold.Scope)
	if hold.Scope.Kind == api.ScopeSession && (len(covered) == 0 || covered[0].lost) {
		return
	}
	m.require(stop.Hold.Kind == hold.Kind && stop.Hold.Action == hold.Action && (hold.Kind != api.HoldOperator || stop.Hold.Who == hold.Who), "%v was recorded as %v", hold, stop.Hold)
	if !slices.ContainsFunc(m.holds[scope], func(h *modelHold) bool { return h.id == stop.Hold.Id }) {
		m.holds[scope] = append(m.holds[scope], &modelHold{id: hold.Id, kind: hold.Kind, born: m.tick()})
	}
	if hold.Action != api.ActionRevoke {
		return
	}
	for _, s := range covered {
		if s.revoked = true; s.place == nil {
			m.end(s, api.SessionRevoked)
		}
	}
	m.retire("revoke", m.warmIn(scope)...)
	if hold.Scope.Kind == api.ScopeNode {
		m.nodes[hold.Scope.Name].revoked = true
	}
}

func (m *model) dropHolds(scope string, drop func(*modelHold) bool) (dropped []*modelHold) {
	for _, hold := range m.holds[scope] {
		if drop(hold) {
			dropped = append(dropped, hold)
		}
	}
	if m.holds[scope] = slices.DeleteFunc(m.holds[scope], drop); len(m.holds[scope]) == 0 {
		delete(m.holds, scope)
	}
	return dropped
}

func (m *model) liftHolds(command *wire.LiftHolds, stop *state.Stop) {
	over, scope := command.Scope, scopeText(command.Scope)
	m.require(over.Kind != api.ScopeNode || !m.nodes[over.Name].revoked, "revoked node %s was resumed", over.Name)
	covered, before := m.cover(over, stop), map[*modelSession][]*modelHold{}
	for _, s := range covered {
		before[s] = m.covering(s)
	}
	lifted := m.dropHolds(scope, func(hold *modelHold) bool { return slices.Contains(command.Kinds, hold.kind) })
	m.require(len(lifted) == len(stop.Lifted), "%v were lifted, want %d", stop.Lifted, len(lifted))
	if len(m.holds[scope]) > 0 {
		m.seen["hold not lifted"]++
	}

	freed := 0
	for _, s := range covered {
		after := m.covering(s)
		for _, hold := range after {
			m.require(slices.Contains(holdIDs(stop.Remaining), hold.id), "hold %s still covers %s, and is not among %v", hold.id, s.id, stop.Remaining)
		}
		if len(after) < len(before[s]) && !s.stopped && !s.revoked && !slices.ContainsFunc(after, func(hold *modelHold) bool { return !hold.ramp }) {
			freed++
		}
	}
	m.require(stop.Freed == freed, "the resume of %s frees %d sessions, want %d", scope, stop.Freed, freed)

	if command.Rate > 0 && len(lifted) > 0 && len(covered) > 0 && over.Kind != api.ScopeSession {
		ramp := &modelHold{id: command.Ramp, kind: command.Ticket.GetKind(), born: m.tick(), ramp: true, from: m.clock}
		for _, hold := range lifted {
			if ramp.from, ramp.to = min(ramp.from, hold.from), max(ramp.to, hold.to); !hold.ramp {
				ramp.to = m.clock
			}
		}
		m.holds[scope] = append(m.holds[scope], ramp)
	}
	m.stopOverdue(true)
}

func (m *model) advanceRamp(step *wire.AdvanceRamp) {
	scope := scopeText(step.Scope)
	at := slices.IndexFunc(m.holds[scope], func(hold *modelHold) bool {
		return hold.timed != nil && hold.timed.Sequence == step.Sequence && hold.timed.Ramp.Watermark == step.Watermark
	})
	if at < 0 {
		m.seen["stale step"]++
		return
	}
	defer m.stopOverdue(true)
	ramp, turns := m.holds[scope][at], 0
	ramp.timed = nil
	for _, s := range m.in(step.Scope) {
		if s.born <= ramp.from || s.born > ramp.to {
			continue
		}
		if !s.lost && !s.stopped && !s.revoked && !slices.ContainsFunc(m.covering(s), func(hold *modelHold) bool { return !hold.ramp && hold.born < ramp.born }) {
			if turns++; turns > int(step.Sessions) {
				m.seen["ramp advanced"]++
				return
			}
		}
		ramp.from = s.born
	}
	m.dropHolds(scope, func(hold *modelHold) bool { return hold == ramp })
	m.seen["ramp done"]++
}

func (m *model) loseNode(command *wire.LoseNode) {
	if string(command.KeyHash) == command.Name {
		m.retire("loss", m.warmIn("node "+command.Name)...)
	}
	for _, s := range m.on(command.Name) {
		if string(command.KeyHash) == command.Name {
			s.lost = true
			delete(m.holds, "session "+s.id)
		}
	}
}

// repeats follows the receipt of a stop, and reports whether the stop had been made before.
func (m *model) repeats(ticket *wire.Ticket, over *pb.Scope, result state.Result) bool {
	known := m.receipts[ticket.GetReceipt()]
	if result.Stop == nil {
		m.require(known != nil && known.digest == string(ticket.Digest) && known.first.Sequence == result.Receipt.Sequence, "%v was taken for a repeat of %v", ticket, result.Receipt)
		m.seen["stop repeated"]++
		return true
	}
	if ticket.GetReceipt() == "" {
		return false
	}
	m.require(known == nil || known.crowded, "the stop of receipt %s was carried out twice", ticket.Receipt)
	head, shelf := result.Receipt.Head, fmt.Sprint(ticket.Kind, over.Kind == api.ScopeSession)
	m.require(head.Deadline.AsTime().Sub(head.AcknowledgedAt.AsTime()) == m.lease+margin, "the deadline of %v is not a lease of %s and the margin away", head, m.lease)
	for _, other := range m.receipts {
		other.crowded = other.crowded || other.shelf == shelf
	}
	receipt := &modelReceipt{digest: string(ticket.Digest), shelf: shelf, first: result.Receipt, parties: map[string]string{}}
	for node := range result.Stop.Nodes {
		receipt.parties[node] = "open"
	}
	m.receipts[ticket.Receipt] = receipt
	return false
}

func (m *model) confirmReceipts(command *wire.ConfirmReceipts) {
	for _, news := range command.Receipts {
		for _, confirmation := range news.Nodes {
			if r := m.receipts[news.Receipt]; r != nil && r.first.Sequence == news.Sequence && r.parties[confirmation.Node] != "" {
				r.parties[confirmation.Node] = "confirmed"
				m.seen["party confirmed"]++
			}
		}
	}
}

func (m *model) compareHolds(s *state.State) {
	got, want := map[string][]string{}, map[string][]string{}
	for _, record := range s.Holds() {
		scope := scopeText(record.Hold.Scope)
		got[scope] = append(got[scope], record.Hold.Id)
	}
	for scope, holds := range m.holds {
		for _, hold := range holds {
			want[scope] = append(want[scope], hold.id)
			for record := range s.Ramps() {
				if record.Hold.Id == hold.id {
					hold.timed = record
				}
			}
			m.require(hold.ramp == (hold.timed != nil), "that %s is listed as a ramp is %t", hold.id, !hold.ramp)
		}
	}
	m.require(maps.EqualFunc(got, want, slices.Equal), "%v are held, want %v", got, want)
}

func (m *model) compareReceipts(s *state.State) {
	receipts, lines := map[string]int{}, map[string]int{}
	for id, want := range m.receipts {
		got := s.Receipt(id)
		if got == nil {
			m.require(want.crowded, "receipt %s was pushed out by those of another shelf", id)
			m.seen["receipt dropped"]++
			delete(m.receipts, id)
			continue
		}
		parties := map[string]string{}
		for _, party := range got.Parties {
			parties[party.Name] = map[[2]bool]string{{false, false}: "open", {true, false}: "confirmed", {false, true}: "removed"}[[2]bool{party.Confirmed, party.Removed}]
			m.require(slices.Contains(slices.Collect(s.Owed(party.Name)), got) == (parties[party.Name] == "open"), "%v is owed, or not, wrongly", party)
		}
		m.require(maps.Equal(parties, want.parties) && got.Head.Deadline.AsTime().Equal(want.first.Head.Deadline.AsTime()), "receipt %s is %v, want %+v", id, got, want)
		receipts[want.shelf]++
		lines[want.shelf] += len(got.Parties) + len(got.Head.Lifted) + len(got.Head.Remaining)
	}
	m.require(len(slices.Collect(s.Receipts())) == len(m.receipts), "the state has receipts that nobody asked for")
	for shelf, count := range receipts {
		m.require(count == 1 || count <= int(m.limits.Receipts) && lines[shelf] <= int(m.limits.ReceiptLines), "shelf %s has %d receipts and %d lines", shelf, count, lines[shelf])
	}
}

// asked gives a stop a caller, a unique hold and, mostly, a receipt. Some repeat an earlier one.
func (g *generator) asked(command *wire.Command) *wire.Command {
	if len(g.stops) > 0 && g.oneIn(8) {
		return pick(g, g.stops[max(0, len(g.stops)-4):]...)
	}
	number := len(g.stops)
	id, kind := fmt.Sprint("h", number), pick(g, api.HoldOperator, api.HoldOperator, api.HoldOperator, api.HoldTenant)
	if g.stops = append(g.stops, command); g.oneIn(15) {
		number = max(0, number-1)
	}
	ticketed(command, pick(g, fmt.Sprint("r", number), fmt.Sprint("r", number), ""), kind, pick(g, "ana", "bo"))
	if add := command.GetAddHold(); add != nil {
		add.Hold.Id, add.Hold.Reason = id, pick(g, "", "leak", "audit")
		add.KeepEvidence = g.oneIn(3)
		return command
	}
	lift := command.GetLiftHolds()
	if lift.Ramp, lift.Rate = id, pick[uint32](g, 0, 0, 1); kind == api.HoldTenant {
		lift.Kinds = []string{kind}
	}
	return command
}

// aftermath draws what a leader proposes after stops, and when a node stays away.
func (g *generator) aftermath() []*wire.Command {
	steps, confirmations := g.steps(g.between(1, 2)), &wire.ConfirmReceipts{}
	g.store.Read(func(s *state.State) {
		for _, record := range slices.SortedFunc(s.Receipts(), func(a, b *wire.ReceiptRecord) int { return cmp.Compare(a.Sequence, b.Sequence) }) {
			confirmations.Receipts = append(confirmations.Receipts, &wire.ReceiptConfirmations{
				Receipt: record.Head.Id, Sequence: record.Sequence - pick[uint64](g, 0, 0, 0, 1),
				Nodes: []*wire.Confirmation{{Node: pick(g, nodeNames...), After: durationpb.New(time.Duration(g.below(100)))}},
			})
		}
	})
	if len(steps) > 0 && !g.oneIn(4) {
		step := pick(g, steps...)
		return pick(g, []*wire.Command{step}, []*wire.Command{step, step})
	}
	name, over := cmp.Or(g.session().GetNode(), "n1"), pick(g, "fleet", "tenant a", "node n1")
	return pick(g,
		[]*wire.Command{{Kind: &wire.Command_ConfirmReceipts{ConfirmReceipts: confirmations}}},
		[]*wire.Command{g.asked(pause(over)), g.asked(resume(over))},
		[]*wire.Command{g.asked(pause(over)), g.asked(resume(over))},
		[]*wire.Command{pick(g, lose(name, name), lose(name, name), lose(name, "another key"), removeUnreachable(name))},
	)
}
