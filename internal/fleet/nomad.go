package fleet

import (
	"regexp"
	"slices"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet/spell"
)

const maxNomadNamespaces = 256

// nomadNamespacePattern is what Nomad itself accepts.
var nomadNamespacePattern = regexp.MustCompile(`^[A-Za-z0-9-]{1,128}$`)

func checkNomadNamespaces(at site, namespaces []string) {
	if !at.atMost(len(namespaces), maxNomadNamespaces) {
		return
	}
	seen := declared{}
	for i, namespace := range namespaces {
		if !nomadNamespacePattern.MatchString(namespace) {
			at.index(i).failf("%s is no Nomad namespace; write each name in full, in letters, digits and dashes", spell.Quote(namespace))
			continue
		}
		seen.once(at.index(i), namespace, spell.Quote(namespace)+" is listed twice; remove one")
	}
}

// checkNomadOwners gives each namespace one tenant. It blames the earlier of two, which in a merge
// is the one that was applied.
func checkNomadOwners(at site, tenants []*pb.Tenant) {
	owners := map[string]string{}
	for i, t := range slices.Backward(tenants) {
		for j, namespace := range t.NomadNamespaces {
			if owner, taken := owners[namespace]; taken && owner != t.Name {
				at.object("tenant", i, "", t.Name).field("nomad_namespaces").index(j).failf(
					"tenant %s has namespace %s too; remove it from one of them", spell.Quote(owner), spell.Quote(namespace))
			}
			owners[namespace] = t.Name
		}
	}
}

// NomadTenant returns the tenant that a Nomad namespace's jobs run as, or "" if it has none.
func (c *Compiled) NomadTenant(namespace string) string {
	for _, t := range c.Spec.GetTenants() {
		if slices.Contains(t.GetNomadNamespaces(), namespace) {
			return t.GetName()
		}
	}
	return ""
}
