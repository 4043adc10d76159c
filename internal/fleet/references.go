package fleet

import (
	"fmt"
	"slices"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet/spell"
)

// A scope holds what the pools of one tenant can refer to.
type scope struct {
	names        []string
	destinations map[string]*pb.Destination
}

// checkReferences reports names that lead nowhere. Missing and malformed ones are reported elsewhere.
func checkReferences(at site, f *pb.Fleet) {
	var tenants []string
	scopes := map[string]*scope{}
	for _, t := range f.Tenants {
		tenants = append(tenants, t.Name)
		scopes[t.Name] = &scope{destinations: map[string]*pb.Destination{}}
	}
	// If a tenant's name was refused, the references that miss probably mean that tenant.
	misnamed := at.err() != nil && slices.ContainsFunc(tenants, func(name string) bool { return ValidateName(name) != nil })
	scopeOf := func(at site, tenant string) *scope {
		if scopes[tenant] == nil && tenant != "" && !misnamed {
			at.field("tenant").unknown("there is no tenant "+spell.Quote(tenant), tenant, tenants, "declare it under tenants")
		}
		return scopes[tenant]
	}

	// A destination with a mistyped tenant is one fault, however many pools use it.
	strays := map[string]bool{}
	for i, d := range f.Destinations {
		if s := scopeOf(at.object("destination", i, d.Tenant, d.Name), d.Tenant); s == nil {
			strays[d.Name] = true
		} else if s.destinations[d.Name] == nil {
			s.names = append(s.names, d.Name)
			s.destinations[d.Name] = d
		}
	}
	for i, p := range f.Pools {
		at := at.object("pool", i, p.Tenant, p.Name)
		if s := scopeOf(at, p.Tenant); s != nil && len(p.Tools) <= maxGrants {
			s.checkGrants(at.field("tools"), p, strays)
		}
	}
}

func (s *scope) checkGrants(at site, p *pb.Pool, strays map[string]bool) {
	byOrigin := map[string]string{}
	for i, grant := range p.Tools {
		name, tool, ok := splitGrant(grant)
		d := s.destinations[name]
		switch {
		case !ok || at.full() || (d == nil && strays[name]):
		case d == nil:
			cause := fmt.Sprintf("tenant %s has no destination %s", spell.Quote(p.Tenant), spell.Quote(name))
			at.index(i).unknown(cause, name, s.names, "declare it for this tenant, or remove the grant")
		case len(d.Tools) > maxTools:
		case !slices.ContainsFunc(d.Tools, func(t *pb.Tool) bool { return t.Name == tool }):
			cause := fmt.Sprintf("destination %s has no tool %s", spell.Quote(name), spell.Quote(tool))
			at.index(i).unknown(cause, tool, toolNames(d), "add it to the destination, or remove the grant")
		case byOrigin[d.Url] != "" && byOrigin[d.Url] != name:
			// A JWT's audience is the origin, so one for either destination would pass at both.
			at.index(i).failf("destinations %s and %s are both %s, so their identities cannot be told apart; grant only one, or merge them",
				spell.Quote(byOrigin[d.Url]), spell.Quote(name), d.Url)
		case d.Url != "":
			byOrigin[d.Url] = name
		}
	}
}

func toolNames(d *pb.Destination) []string {
	names := make([]string, len(d.Tools))
	for i, tool := range d.Tools {
		names[i] = tool.Name
	}
	return names
}
