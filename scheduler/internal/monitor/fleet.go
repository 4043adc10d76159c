package monitor

import (
	"slices"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/metrics"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/nodesync"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// lastingToken is the shortest life of a token whose expiry is news. Shorter ones are always about to expire.
const lastingToken = 7 * 24 * time.Hour

var (
	gatewayStates = []string{api.NodeReady, api.NodeUnfit, api.NodeUnreachable, api.NodeDraining, api.NodeDrained, api.NodeSuspended, api.NodeRevoked}
	holdKinds     = []string{api.HoldOperator, api.HoldTenant, api.HoldHarness, api.HoldTripwire, api.HoldLocal, api.HoldRestore, api.HoldRamp}
)

// Term is what a leader knows beside the state.
type Term struct {
	Presence *nodesync.Presence
	CAExpiry time.Time
}

// Lead has the monitor speak for the whole fleet until end is called. Only a leader does, so that
// nothing is counted twice or from a state that lags.
func (m *Monitor) Lead(term Term) (end func()) {
	m.term.Store(&term)
	return func() { m.term.Store(nil) }
}

func (m *Monitor) collectFleet(s metrics.Scrape) {
	term := m.term.Load()
	if term == nil {
		return
	}
	census, nodes, gateways := m.state.Census(), map[string]int{}, map[string]int{}
	m.state.Read(func(st *state.State) {
		for _, node := range st.Nodes() {
			word, _ := term.Presence.StateOf(st, node)
			nodes[word]++
		}
		for _, gateway := range st.Gateways() {
			gateways[term.Presence.DescribeGateway(gateway).GetState()]++
		}
	})
	census.Holds[api.HoldLocal] += len(term.Presence.LocalHolds())
	now := time.Now()
	var age time.Duration
	if census.Waiting > 0 {
		age = max(0, now.Sub(census.WaitingSince))
	}

	s.Counts("fleet_sessions", "Sessions that are live, or have ended and are not yet pruned.", "state", fleet.SessionStates, census.Sessions)
	s.Counts("fleet_nodes", "The nodes of the fleet.", "state", fleet.NodeStates, nodes)
	s.Counts("fleet_gateways", "The gateways of the fleet.", "state", gatewayStates, gateways)
	s.Counts("fleet_holds", "Holds in force.", "kind", holdKinds, census.Holds)
	s.Gauge("fleet_supervised_pools", "Pools whose execs and writes wait for approval.", float64(census.Supervised))
	s.Gauge("fleet_queue_depth", "Sessions that wait for a node, and not for a hold.", float64(census.Waiting))
	s.Gauge("fleet_queue_age_seconds", "The age of the oldest of them.", age.Seconds())
	s.Gauge("fleet_overdue_receipts", "Pauses and revocations past their deadline that a node or gateway has yet to confirm.", float64(overdue(census.Receipts, now)))
	s.Times("fleet_token_expiry_timestamp_seconds", "When the next token expires, of those made to last a week or more.", "role", nextExpiries(census.Tokens, now))
	s.Time("fleet_ca_expiry_timestamp_seconds", "When the fleet's CA certificate expires.", term.CAExpiry)
	m.collectUsage(s)
}

// overdue leaves out resumes, which promise nothing, and nodes that were removed and so never will confirm.
func overdue(receipts []*wire.ReceiptRecord, now time.Time) (count int) {
	owes := func(party *pb.Party) bool { return !party.GetConfirmed() && !party.GetRemoved() }
	for _, record := range receipts {
		head := record.GetHead()
		if head.GetAction() != api.ActionResume && head.GetAction() != api.ActionUnsupervise && now.After(head.GetDeadline().AsTime()) && slices.ContainsFunc(record.GetParties(), owes) {
			count++
		}
	}
	return count
}

func nextExpiries(tokens []*wire.Token, now time.Time) map[string]time.Time {
	byRole := map[string]time.Time{}
	for _, token := range tokens {
		expires := time.Unix(0, token.GetExpiresUnixNano())
		lasting := expires.Sub(time.Unix(0, token.GetCreatedUnixNano())).Round(time.Hour) >= lastingToken
		if next, seen := byRole[token.GetRole()]; lasting && expires.After(now) && (!seen || expires.Before(next)) {
			byRole[token.GetRole()] = expires
		}
	}
	return byRole
}
