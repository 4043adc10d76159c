package egress

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"github.com/bulkhead-fleet/bulkhead/internal/policy"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

type grant struct {
	destination, host string
	port              uint16
	// inspected means that the gateway ends the guest's TLS, and needs a leaf for it.
	inspected bool
}

func (g grant) wildcard() bool { return strings.HasPrefix(g.host, "*.") }

// grants has exact hosts before wildcards.
type grants []grant

func grantsOf(assignment *wire.Assignment) (all grants) {
	for _, g := range assignment.GetGrants() {
		all = append(all, grant{destination: g.GetDestination(), host: g.GetHost(), port: uint16(g.GetPort()), inspected: g.GetScheme() == "https"})
	}
	slices.SortFunc(all, func(a, b grant) int {
		return cmp.Or(cmp.Compare(strings.Count(a.host, "*"), strings.Count(b.host, "*")), cmp.Compare(a.destination, b.destination))
	})
	return all
}

// covering returns the grants of a host, whatever their ports.
func (all grants) covering(host string) grants {
	return slices.DeleteFunc(slices.Clone(all), func(g grant) bool { return !policy.HostMatches(g.host, host) })
}

func (all grants) find(host string, port uint16) (grant, bool) {
	for _, g := range all {
		if g.port == port && policy.HostMatches(g.host, host) {
			return g, true
		}
	}
	return grant{}, false
}

// literals returns the granted hosts that are addresses, if the guest's link can carry them.
func (all grants) literals() map[netip.Addr]string {
	hosts := map[netip.Addr]string{}
	for _, g := range all {
		if address, err := netip.ParseAddr(g.host); err == nil && address.Is4() && !reserved.Contains(address) {
			hosts[address] = g.host
		}
	}
	return hosts
}
