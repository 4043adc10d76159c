package fleet

import (
	"fmt"
	"slices"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet/spell"
	"github.com/bulkhead-fleet/bulkhead/internal/policy"
)

// everyTool is the tool of a grant such as "packages/*".
const everyTool = "*"

// A scope holds what the pools of one tenant can refer to.
type scope struct {
	names        []string
	destinations map[string]*pb.Destination
	origins      map[string]policy.Origin // of the destinations whose URL is sound
}

// checkReferences reports names that lead nowhere. Missing and malformed ones are reported elsewhere.
func checkReferences(at site, f *pb.Fleet) {
	var tenants []string
	scopes := map[string]*scope{}
	for _, t := range f.Tenants {
		tenants = append(tenants, t.Name)
		scopes[t.Name] = &scope{destinations: map[string]*pb.Destination{}, origins: map[string]policy.Origin{}}
	}
	// If a tenant's name was refused, the references that miss probably mean that tenant.
	misnamed := at.err() != nil && slices.ContainsFunc(tenants, func(name string) bool { return ValidateName(name) != nil })
	scopeOf := func(at site, tenant string) *scope {
		if scopes[tenant] == nil && tenant != "" && !misnamed {
			at.field("tenant").unknown("there is no tenant "+spell.Quote(tenant), tenant, tenants, "declare it under tenants")
		}
		return scopes[tenant]
	}

	checkNomadOwners(at, f.Tenants)

	// A destination with a mistyped tenant is one fault, however many pools use it.
	strays := map[string]bool{}
	for i, d := range f.Destinations {
		if s := scopeOf(at.object("destination", i, d.Tenant, d.Name), d.Tenant); s == nil {
			strays[d.Name] = true
		} else if s.destinations[d.Name] == nil {
			s.names = append(s.names, d.Name)
			s.destinations[d.Name] = d
			if origin, err := policy.ParseOrigin(d.Url); err == nil {
				s.origins[d.Name] = origin
			}
		}
	}
	for i, p := range f.Pools {
		at := at.object("pool", i, p.Tenant, p.Name)
		if s := scopeOf(at, p.Tenant); s != nil && len(p.Tools) <= maxGrants {
			s.checkGrants(at.field("tools"), p, strays)
			s.expandGrants(at.field("tools"), p)
		}
	}
}

func (s *scope) checkGrants(at site, p *pb.Pool, strays map[string]bool) {
	var granted []string
	for i, grant := range p.Tools {
		name, tool, ok := splitGrant(grant)
		d := s.destinations[name]
		switch {
		case !ok || at.full() || (d == nil && strays[name]):
		case d == nil:
			cause := fmt.Sprintf("tenant %s has no destination %s", spell.Quote(p.Tenant), spell.Quote(name))
			at.index(i).unknown(cause, name, s.names, "declare it for this tenant, or remove the grant")
		case len(d.Tools) > maxTools || d.Preset != "": // Its tools were not read.
		case tool == everyTool && len(d.Tools) == 0:
			at.index(i).failf("destination %s has no tools; add one, or remove the grant", spell.Quote(name))
		case tool != everyTool && !slices.ContainsFunc(d.Tools, func(t *pb.Tool) bool { return t.Name == tool }):
			cause := fmt.Sprintf("destination %s has no tool %s", spell.Quote(name), spell.Quote(tool))
			at.index(i).unknown(cause, tool, toolNames(d), "add it to the destination, or remove the grant")
		case !slices.Contains(granted, name):
			s.checkDistinct(at.index(i), name, granted)
			granted = append(granted, name)
		}
	}
}

// checkDistinct keeps a pool's destinations apart by host and port, which is all that the gate sees
// of a connection. Also, a JWT's audience is the origin, so one for either would pass at both.
func (s *scope) checkDistinct(at site, name string, others []string) {
	origin, sound := s.origins[name]
	if i := slices.IndexFunc(others, func(other string) bool { return origin.Overlaps(s.origins[other]) }); sound && i >= 0 {
		at.failf("destinations %s (%s) and %s (%s) share a host and port, so they cannot be told apart; grant only one, or merge them",
			spell.Quote(others[i]), s.origins[others[i]], spell.Quote(name), origin)
	}
}

// expandGrants spells out each grant of every tool, so that what is stored shows all that it allows.
func (s *scope) expandGrants(at site, p *pb.Pool) {
	if at.err() != nil {
		return
	}
	var grants []string
	for _, grant := range p.Tools {
		name, tool, _ := splitGrant(grant)
		if tool != everyTool {
			grants = append(grants, grant)
			continue
		}
		for _, tool := range s.destinations[name].GetTools() {
			grants = append(grants, name+"/"+tool.Name)
		}
	}
	slices.Sort(grants)
	if grants = slices.Compact(grants); at.atMost(len(grants), maxGrants) {
		p.Tools = grants
	}
}

func toolNames(d *pb.Destination) []string {
	names := make([]string, len(d.Tools))
	for i, tool := range d.Tools {
		names[i] = tool.Name
	}
	return names
}
