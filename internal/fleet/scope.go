package fleet

import (
	"strings"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

// Scope is what a hold covers, in a form that can key a map.
type Scope struct{ Kind, Name string }

// ScopeOf is the inverse of Scope.Proto.
func ScopeOf(scope *pb.Scope) Scope { return Scope{scope.GetKind(), scope.GetName()} }

// Proto returns the scope as the API has it.
func (s Scope) Proto() *pb.Scope { return &pb.Scope{Kind: s.Kind, Name: s.Name} }

func (s Scope) String() string {
	if s.Kind == api.ScopeFleet {
		return "the fleet"
	}
	return s.Kind + " " + s.Name
}

// ScopesOver lists every scope that covers a session, widest first. Servers and nodes both decide
// what is held by it. A name that is empty, such as the node of a pending session, matches no hold.
func ScopesOver(session, pool, node string) [5]Scope {
	return [...]Scope{
		{api.ScopeFleet, ""},
		{api.ScopeTenant, TenantOf(pool)},
		{api.ScopePool, pool},
		{api.ScopeNode, node},
		{api.ScopeSession, session},
	}
}

// TenantOf returns the first half of a pool's full name.
func TenantOf(pool string) string {
	tenant, _, _ := strings.Cut(pool, "/")
	return tenant
}

// Request says what a session of this pool needs. Servers and nodes both check placements against it.
func (p *Pool) Request(session string, spec *pb.SessionSpec) placement.Request {
	return placement.Request{
		Session: session, Tenant: p.Tenant, Pool: p.Name, Group: spec.GetGroup(), Node: spec.GetNode(),
		Sensitivity: p.Sensitivity, Isolation: p.Isolation,
		VCPUs: p.VCPUs, MemoryMiB: p.MemoryMiB, Overcommit: p.Overcommit, Parks: p.Parks(spec),
	}
}

// Parks reports whether a session of this pool is parked when it is idle. A drill's never is: its
// probes wait on purpose.
func (p *Pool) Parks(spec *pb.SessionSpec) bool { return p.ParkAfter > 0 && !spec.GetDrill() }

// WarmRequest says what one of the pool's warm VMs needs of a node.
func (p *Pool) WarmRequest(id string) placement.Request {
	request := p.Request(id, nil)
	request.Warm = true
	return request
}
