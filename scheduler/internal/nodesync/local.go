package nodesync

import (
	"maps"
	"slices"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

// What one node can have the leader keep of its local holds.
const (
	maxLocalHolds  = 64
	maxNameBytes   = 64
	maxReasonBytes = 512
)

// LocalHolds returns, by node, the holds that each said it had placed itself when it last renewed its lease.
func (p *Presence) LocalHolds() (holds []*pb.Hold) {
	p.mu.RLock()
	defer p.mu.RUnlock()
	for _, node := range slices.Sorted(maps.Keys(p.local)) {
		holds = append(holds, p.local[node]...)
	}
	return holds
}

// keepLocalHolds is called with the lock held.
func (p *Presence) keepLocalHolds(node string, reported []*pb.Hold) {
	delete(p.local, node)
	for _, hold := range reported[:min(len(reported), maxLocalHolds)] {
		p.local[node] = append(p.local[node], localHold(node, hold))
	}
}

// localHold copies what a node may say, so that it cannot pass off a hold as an operator's or another node's.
func localHold(node string, reported *pb.Hold) *pb.Hold {
	hold := &pb.Hold{
		Id: transport.Clip(reported.GetId(), maxNameBytes), Scope: &pb.Scope{Kind: api.ScopeNode, Name: node}, Node: node,
		Action: api.ActionPause, Kind: api.HoldLocal,
		Who: transport.Clip(reported.GetWho(), maxNameBytes), Reason: transport.Clip(reported.GetReason(), maxReasonBytes),
	}
	switch scope := reported.GetScope(); scope.GetKind() {
	case api.ScopeSession, api.ScopePool, api.ScopeTenant:
		hold.Scope = &pb.Scope{Kind: scope.GetKind(), Name: transport.Clip(scope.GetName(), maxWordBytes)}
	}
	if at := reported.GetCreatedAt(); at.IsValid() { // An invalid one has no JSON, and would fail the whole list.
		hold.CreatedAt = timestamppb.New(at.AsTime())
	}
	return hold
}
