package cli

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// maxPartitionRows keeps a fleet with a partition for each tenant on one screen.
const maxPartitionRows = 6

func (s status) render(p *page) {
	s.renderVerdict(p)
	switch {
	case s.fleet != nil:
		p.gap()
		s.renderFigures(p)
		renderPartitions(p, s.fleet.Partitions)
		renderWaitingPools(p, s.fleet)
		if len(s.fleet.Holds) > 0 {
			p.gap()
			renderHolds(p, s.fleet.Holds)
			renderRest(p, int(s.fleet.HoldCount)-len(s.fleet.Holds), "hold list")
		}
		if len(s.fleet.UnconfirmedReceipts) > 0 {
			p.gap()
			renderReceipts(p, s.fleet.UnconfirmedReceipts)
			renderRest(p, int(s.fleet.UnconfirmedReceiptCount)-len(s.fleet.UnconfirmedReceipts), "receipt list")
		}
	case s.servers != nil:
		p.gap()
		renderServers(p, s.servers.Servers)
	}
}

func (s status) renderVerdict(p *page) {
	problems := s.problems()
	switch {
	case len(problems) > 0:
		p.tintedf(bad, "The fleet needs attention:")
	case s.fleet == nil:
		p.tintedf(good, "The fleet has a leader. Token %s is a %s, and may read no more than that.", s.token.Name, s.token.Role)
	case !s.seesHosts():
		p.tintedf(good, "The fleet has a leader. Token %s sees only %s.", s.token.Name, cmp.Or(strings.Join(s.token.Pools, ", "), "tenant "+s.token.Tenant))
	case s.fleet.HoldCount > 0:
		p.tintedf(notable, "The fleet is well, with %s in force.", plural(s.fleet.HoldCount, "hold"))
	default:
		p.tintedf(good, "The fleet is well, and nothing is stopped.")
	}
	for _, problem := range problems {
		p.linef("  %s", problem)
	}
	// The widest hold comes first.
	if holds := s.fleet.GetHolds(); len(holds) > 0 && holds[0].Scope.GetKind() == api.ScopeFleet && holds[0].Kind != api.HoldLocal && holds[0].Kind != api.HoldRamp {
		p.tintedf(notable, "The WHOLE FLEET is stopped by a %s.", holds[0].Action)
	}
}

func (s status) renderFigures(p *page) {
	if s.servers != nil {
		p.field("Servers", summarizeServers(s.servers))
	}
	if s.seesHosts() {
		all := s.allPartitions()
		p.field("Nodes", formatCounts(all.Nodes, fleet.NodeStates))
		p.field("Cores", fmt.Sprintf("%d of %d in use", all.Cores-all.FreeCores, all.Cores))
		p.field("Gateways", formatCounts(s.fleet.Gateways, fleet.NodeStates))
	}
	live, ended := map[string]uint32{}, map[string]uint32{}
	for state, count := range s.fleet.Sessions {
		if api.Ended(state) {
			ended[state] = count
		} else {
			live[state] = count
		}
	}
	p.field("Sessions", formatCounts(live, fleet.LiveStates))
	p.field("Ended lately", formatCounts(ended, fleet.EndStates))
	p.field("Holds", outstanding(s.fleet.HoldCount, "in force", "none"))
	p.field("Receipts", outstanding(s.fleet.UnconfirmedReceiptCount, "unconfirmed", "none unconfirmed"))
	p.field("Approvals", outstanding(s.fleet.PendingApprovals, "waiting; see `bulkhead approval list`", "none waiting"))
}

func summarizeServers(list *pb.ListServersResponse) string {
	i := slices.IndexFunc(list.Servers, func(server *pb.Server) bool { return server.State == api.ServerLeader })
	if i < 0 || !list.Quorum {
		return fmt.Sprintf("%d, with no leader", len(list.Servers))
	}
	return fmt.Sprintf("%d, led by %s; %d more can be lost", len(list.Servers), list.Servers[i].Name, list.Tolerates)
}

func outstanding(count uint32, what, none string) tinted {
	if count == 0 {
		return tinted{plain, none}
	}
	return tinted{notable, fmt.Sprint(count, " ", what)}
}

// formatCounts writes "3 ready, 1 draining". A state that this release does not know comes last.
func formatCounts(counts map[string]uint32, order []string) string {
	var parts []string
	unknown := slices.DeleteFunc(slices.Sorted(maps.Keys(counts)), func(state string) bool { return slices.Contains(order, state) })
	for _, state := range slices.Concat(order, unknown) {
		if counts[state] > 0 {
			parts = append(parts, fmt.Sprint(counts[state], " ", state))
		}
	}
	return cmp.Or(strings.Join(parts, ", "), "none")
}

// renderPartitions puts first those that have most nodes which take no sessions.
func renderPartitions(p *page, partitions []*pb.PartitionStatus) {
	if len(partitions) == 0 {
		return
	}
	notReady := func(partition *pb.PartitionStatus) (nodes uint32) {
		for _, count := range partition.Nodes {
			nodes += count
		}
		return nodes - partition.Nodes[api.NodeReady]
	}
	partitions = slices.SortedStableFunc(slices.Values(partitions), func(a, b *pb.PartitionStatus) int { return cmp.Compare(notReady(b), notReady(a)) })
	p.gap()
	p.row("PARTITION", "CORES IN USE", "NODES")
	for _, partition := range partitions[:min(len(partitions), maxPartitionRows)] {
		p.row(wire.DecodePartition(partition.Partition), fmt.Sprintf("%d of %d", partition.Cores-partition.FreeCores, partition.Cores),
			formatCounts(partition.Nodes, fleet.NodeStates))
	}
	renderRest(p, len(partitions)-maxPartitionRows, "node list")
}

func renderWaitingPools(p *page, status *pb.FleetStatus) {
	if len(status.WaitingPools) == 0 {
		return
	}
	p.gap()
	p.row("POOL", "PENDING", "FOR", "WHY THE OLDEST WAITS")
	for _, pool := range status.WaitingPools {
		p.row(pool.Pool, pool.Sessions, formatAge(pool.Since), pool.Explanation.GetSummary())
	}
	renderRest(p, int(status.WaitingPoolCount)-len(status.WaitingPools), "session list --state pending")
}

func renderRest(p *page, more int, command string) {
	if more > 0 {
		p.linef("and %d more; see `bulkhead %s`", more, command)
	}
}
