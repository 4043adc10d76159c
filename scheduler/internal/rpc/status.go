package rpc

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/placement"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// A status lists this many of each, and counts the rest.
const (
	statusPools    = 5
	statusHolds    = 10
	statusReceipts = 5
)

// GetFleetStatus takes the state's lock in short turns, so that no stop waits behind it.
func (f fleetService) GetFleetStatus(ctx context.Context, _ *pb.GetFleetStatusRequest) (*pb.FleetStatus, error) {
	caller, status := authz.CallerOf(ctx), &pb.FleetStatus{}
	if !caller.Confined() {
		f.countHosts(status)
	}
	pausedOn := f.countSessions(caller, status)

	holds := f.holdsSeenBy(caller, func(scope fleet.Scope) bool {
		return scope.Kind == api.ScopeFleet || scope == fleet.Scope{Kind: api.ScopeTenant, Name: caller.Tenant} ||
			scope.Kind == api.ScopeNode && pausedOn[scope.Name]
	})
	status.HoldCount = uint32(len(holds))
	for _, kind := range slices.Backward(fleet.ScopeKinds) {
		for _, record := range holds {
			if record.GetHold().GetScope().GetKind() == kind && len(status.Holds) < statusHolds {
				status.Holds = append(status.Holds, record.GetHold())
			}
		}
	}

	f.countUnconfirmed(caller, status)
	approvals, _ := f.Approvals.Pending(visibleTo(caller, nil))
	status.PendingApprovals = uint32(len(approvals))
	return status, nil
}

func (f fleetService) countHosts(status *pb.FleetStatus) {
	status.Gateways = map[string]uint32{}
	partitions := map[placement.Partition]*pb.PartitionStatus{}
	f.State.Read(func(s *state.State) {
		for _, gateway := range s.Gateways() {
			status.Gateways[f.Presence.DescribeGateway(gateway).GetState()]++
		}
		for _, node := range s.Nodes() {
			key := wire.DecodePartition(node.Grant.GetPartition())
			if partitions[key] == nil {
				partitions[key] = &pb.PartitionStatus{Partition: node.Grant.GetPartition(), Nodes: map[string]uint32{}}
			}
			word, _ := f.Presence.StateOf(s, node)
			capacity, _ := s.Placer().Capacity(node.Name)
			sum := partitions[key]
			sum.Nodes[word]++
			sum.Cores += uint32(capacity.Cores)
			sum.FreeCores += uint32(capacity.FreeCores)
		}
	})
	status.Partitions = slices.SortedFunc(maps.Values(partitions), func(a, b *pb.PartitionStatus) int {
		return cmp.Or(cmp.Compare(a.GetPartition().GetSensitivity(), b.GetPartition().GetSensitivity()),
			cmp.Compare(a.GetPartition().GetTenancy(), b.GetPartition().GetTenancy()))
	})
}

// countSessions also returns the nodes on which the caller has paused sessions.
func (f fleetService) countSessions(caller authz.Caller, status *pb.FleetStatus) (pausedOn map[string]bool) {
	status.Sessions, pausedOn = map[string]uint32{}, map[string]bool{}
	waiting := map[string]*pb.WaitingPool{}
	for s, session := range f.State.WalkSessions() {
		pool := session.Spec.GetPool()
		if !caller.OwnsPool(pool) {
			continue
		}
		word := s.StateOf(session)
		status.Sessions[word]++
		switch {
		case word == api.SessionPaused:
			pausedOn[session.Placement.Node] = true
		case word != api.SessionPending:
		case waiting[pool] != nil:
			waiting[pool].Sessions++
		case len(status.WaitingPools) < statusPools:
			waiting[pool] = &pb.WaitingPool{Pool: pool, Sessions: 1, Since: s.Describe(session).GetCreatedAt(), Explanation: &pb.Explanation{Id: session.ID}}
			status.WaitingPools = append(status.WaitingPools, waiting[pool])
		default:
			waiting[pool] = &pb.WaitingPool{}
		}
	}
	status.WaitingPoolCount = uint32(len(waiting))
	for _, pool := range status.WaitingPools {
		// There is none for a session that has been pruned since, or is a drill's and closed to the caller.
		pool.Explanation, _ = f.Dispatcher.Explain(caller, pool.Explanation.GetId())
	}
	return pausedOn
}

func (f fleetService) countUnconfirmed(caller authz.Caller, status *pb.FleetStatus) {
	var owed []*wire.ReceiptRecord
	f.State.Read(func(s *state.State) {
		owed = slices.DeleteFunc(s.OwedByAny(), func(record *wire.ReceiptRecord) bool { return !caller.Owns(s, fleet.ScopeOf(record.GetHome())) })
	})
	for _, record := range owed {
		// The leader hears of a confirmation before the log does.
		receipt := f.Receipts.Summary(record)
		if receipt.GetConfirmed() {
			continue
		}
		if status.UnconfirmedReceiptCount++; len(status.UnconfirmedReceipts) < statusReceipts {
			status.UnconfirmedReceipts = append(status.UnconfirmedReceipts, veilAsker(caller, record, receipt))
		}
	}
}
