package state

import (
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

// ForTenants returns a hold as tenants may see it. One on a node or the fleet covers several, and
// its reason may speak of any of them.
func ForTenants(hold *pb.Hold) *pb.Hold {
	if kind := hold.GetScope().GetKind(); hold.GetReason() != "" && (kind == api.ScopeNode || kind == api.ScopeFleet) {
		hold = proto.CloneOf(hold)
		hold.Reason = ""
	}
	return hold
}

// Serves reports whether there is a node of this name that is shared, or is the tenant's own.
func (s *State) Serves(name, tenant string) bool {
	node := s.nodes[name]
	return node != nil && (s.ownerOf(node) == tenant || s.ownerOf(node) == placement.Shared)
}
