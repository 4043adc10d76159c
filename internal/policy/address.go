package policy

import (
	"net/netip"
	"slices"

	"github.com/bulkhead-fleet/bulkhead/internal/crashpoint"
)

func prefixes(cidrs ...string) []netip.Prefix {
	list := make([]netip.Prefix, len(cidrs))
	for i, cidr := range cidrs {
		list[i] = netip.MustParsePrefix(cidr)
	}
	return list
}

// metadata is where clouds hand out the host's own credentials.
var metadata = prefixes(
	"169.254.169.0/24",       // most clouds
	"169.254.170.0/24",       // AWS: ECS tasks and EKS pod identity
	"169.254.0.23/32",        // Tencent
	"169.254.10.10/32",       // Tencent
	"169.254.42.42/32",       // Scaleway
	"100.100.100.200/32",     // Alibaba
	"100.96.0.96/32",         // Volcengine
	"168.63.129.16/32",       // Azure's WireServer
	"192.0.0.192/32",         // Oracle
	"fd00:ec2::/64",          // AWS
	"fd20:ce::254/128",       // Google
	"fd00:100::100:200/128",  // Alibaba
	"fd00:42::42/128",        // Scaleway
	"fd00:c1::a9fe:a9fe/128", // Oracle
	"fd00:a9fe:a9fe::1/128",  // Akamai
	"fe80::a9fe:a9fe/128",    // OpenStack
)

// special is what IANA's special-purpose registries set apart from the public Internet.
var special = []struct {
	kind   string
	ranges []netip.Prefix
}{
	{"an unspecified", prefixes("0.0.0.0/8", "::/128")},
	{"a loopback", prefixes("127.0.0.0/8", "::1/128")},
	{"a private", prefixes("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7", "fec0::/10")},
	{"a link-local", prefixes("169.254.0.0/16", "fe80::/10")},
	{"a carrier-grade NAT", prefixes("100.64.0.0/10")},
	{"a multicast", prefixes("224.0.0.0/4", "ff00::/8")},
	{"a documentation", prefixes("192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24", "2001:db8::/32", "3fff::/20")},
	{"a reserved", prefixes("192.0.0.0/24", "192.88.99.0/24", "198.18.0.0/15", "240.0.0.0/4", "2001::/23")},
}

var (
	globalUnicast = netip.MustParsePrefix("2000::/3")
	nat64         = netip.MustParsePrefix("64:ff9b::/96")
	localNAT64    = netip.MustParsePrefix("64:ff9b:1::/48")
	sixToFour     = netip.MustParsePrefix("2002::/16")
	teredo        = netip.MustParsePrefix("2001::/32")
	compatible    = prefixes("::/96", "::ffff:0:0:0/96")
)

// CheckAddress decides whether the destination may be dialled at a, which its host resolved to.
// The ranges in alsoMetadata are refused as the clouds' metadata addresses are: even if listed.
// A denial does not show the address, which would map a private network for the agent.
func (d *Destination) CheckAddress(a netip.Addr, alsoMetadata []netip.Prefix) *Denial {
	if !a.IsValid() {
		return deny(RuleAddress, "destination %s has no valid address", d.spec.GetName())
	}
	a = a.WithZone("").Unmap()
	forms := append(embeddedIPv4(a), a)
	for _, form := range forms {
		// Not even a test can open the way to a real one.
		if within(metadata, form) || within(alsoMetadata, form) && !crashpoint.Removed("metadata") {
			return deny(RuleMetadata, "destination %s resolves to a cloud's metadata address, which no session may reach", d.spec.GetName())
		}
	}
	if within(d.private, a) {
		return nil
	}
	for _, form := range forms {
		if kind := specialKind(form); kind != "" && !within(d.private, form) {
			return deny(RuleAddress, "destination %s resolves to %s address; if that is meant, an operator can list it in private_ranges", d.spec.GetName(), kind)
		}
	}
	return nil
}

// ReachesMetadata reports whether packets for a could arrive at a cloud's metadata service, or in one of the further ranges.
func ReachesMetadata(a netip.Addr, also []netip.Prefix) bool {
	a = a.WithZone("").Unmap()
	return a.IsValid() && slices.ContainsFunc(append(embeddedIPv4(a), a), func(form netip.Addr) bool { return within(metadata, form) || within(also, form) })
}

func within(ranges []netip.Prefix, a netip.Addr) bool {
	return slices.ContainsFunc(ranges, func(p netip.Prefix) bool { return p.Contains(a) })
}

// specialKind is empty for a public address.
func specialKind(a netip.Addr) string {
	for _, s := range special {
		if within(s.ranges, a) {
			return s.kind
		}
	}
	if a.Is6() && !globalUnicast.Contains(a) && !nat64.Contains(a) {
		return "a reserved"
	}
	return ""
}

// embeddedIPv4 returns the addresses to which a translator or a tunnel could carry packets for a.
func embeddedIPv4(a netip.Addr) []netip.Addr {
	if a.Is4() || a.IsLoopback() || a.IsUnspecified() {
		return nil
	}
	b := a.As16()
	at := func(i, j, k, l int) netip.Addr { return netip.AddrFrom4([4]byte{b[i], b[j], b[k], b[l]}) }
	last := at(12, 13, 14, 15)
	var found []netip.Addr
	switch {
	case nat64.Contains(a) || within(compatible, a):
		found = append(found, last)
	case localNAT64.Contains(a): // RFC 6052 has a layout for each length of prefix, and skips byte 8.
		found = append(found, at(6, 7, 9, 10), at(7, 9, 10, 11), at(9, 10, 11, 12), last)
	case sixToFour.Contains(a):
		found = append(found, at(2, 3, 4, 5))
	case teredo.Contains(a):
		found = append(found, at(4, 5, 6, 7), netip.AddrFrom4([4]byte{^b[12], ^b[13], ^b[14], ^b[15]}))
	}
	if isatap := b[8]&^3 == 0 && b[9] == 0 && b[10] == 0x5e && b[11] == 0xfe; isatap {
		found = append(found, last)
	}
	return found
}

// IsMetadata reports whether every address of p is a cloud's metadata address, so that listing it is of no use.
func IsMetadata(p netip.Prefix) bool {
	return slices.ContainsFunc(metadata, func(m netip.Prefix) bool { return m.Bits() <= p.Bits() && m.Contains(p.Addr()) })
}
