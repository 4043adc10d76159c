package state

import (
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

// ForTenants returns a hold as tenants may see it, which is the hold itself if it has nothing to hide.
// They learn the names of no tokens but their own. A hold on a node or the fleet covers several of
// them, and its reason may speak of any.
func ForTenants(hold *pb.Hold) *pb.Hold {
	who, reason := "an operator", hold.GetReason()
	switch hold.GetKind() {
	case api.HoldTenant, api.HoldHarness, api.HoldTripwire:
		who = hold.GetWho()
	case api.HoldRamp:
		who = "a tenant or an operator"
	}
	if kind := hold.GetScope().GetKind(); kind == api.ScopeNode || kind == api.ScopeFleet || hold.GetKind() == api.HoldLocal {
		reason = ""
	}
	if who != hold.GetWho() || reason != hold.GetReason() {
		hold = proto.CloneOf(hold)
		hold.Who, hold.Reason = who, reason
	}
	return hold
}

// Serves reports whether there is a node of this name that is shared, or is the tenant's own.
func (s *State) Serves(name, tenant string) bool {
	node := s.nodes[name]
	return node != nil && (s.ownerOf(node) == tenant || s.ownerOf(node) == placement.Shared)
}
