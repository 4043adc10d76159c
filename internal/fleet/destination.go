package fleet

import (
	"fmt"
	"net/netip"
	"strings"
	"unicode"
	"unicode/utf8"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet/spell"
	"github.com/bulkhead-fleet/bulkhead/internal/policy"
)

const (
	maxTextBytes     = 1024 // of a URL, an owner, a purpose, a user or a pattern
	maxPrivateRanges = 64
	maxTools         = 256
)

func normalizeDestination(at site, d *pb.Destination) {
	before := len(*at.problems)
	checkKnownFields(at, d, d.Credential, d.Expires)
	if !expandPreset(at, d) {
		return
	}
	origin := normalizeOrigin(at, d)
	d.Owner = normalizeText(at.field("owner"), d.Owner, "name the team that answers for this destination")
	d.Purpose = normalizeText(at.field("purpose"), d.Purpose, "say why sessions need this destination")
	if d.Expires != nil && d.Expires.CheckValid() != nil {
		at.field("expires").failf("is not a time; write it like 2030-01-31 or 2030-01-31T18:00:00Z")
	}
	d.Ca = normalizeCA(at.field("ca"), d.Ca, origin)
	normalizeCredential(at.field("credential"), d.Credential, origin)
	normalizeRanges(at.field("private_ranges"), d.PrivateRanges)
	normalizeTools(at, d, origin.Scheme == policy.SchemeTCP || (origin.Scheme == "" && d.Uninspected))
	if len(*at.problems) == before && !at.full() {
		checkExamples(at.field("expect"), d, origin)
	}
}

// normalizeText puts prose on one line, safe to print in a terminal.
func normalizeText(at site, text, fix string) string {
	text = strings.Join(strings.Fields(text), " ")
	switch {
	case !at.require(text, fix):
	case len(text) > maxTextBytes:
		at.failf("is %d bytes long; use at most %d", len(text), maxTextBytes)
	case !utf8.ValidString(text) || strings.ContainsFunc(text, unicode.IsControl):
		at.failf("%s has a control character or is not UTF-8; use plain text", spell.Quote(text))
	}
	return text
}

func normalizeRanges(at site, ranges []string) {
	if !at.atMost(len(ranges), maxPrivateRanges) {
		return
	}
	seen := declared{}
	for i, written := range ranges {
		if cidr, err := canonicalRange(written); at.index(i).check(err) {
			ranges[i] = cidr
			seen.once(at.index(i), cidr, cidr+" is listed twice; remove one")
		}
	}
}

func canonicalRange(s string) (string, error) {
	s = strings.TrimSpace(s)
	prefix, err := netip.ParsePrefix(s)
	if addr, addrErr := netip.ParseAddr(s); addrErr == nil && addr.Zone() == "" {
		prefix, err = addr.Prefix(addr.BitLen())
	}
	switch addr := prefix.Addr(); {
	case err != nil:
		return "", fmt.Errorf("%s is not a CIDR range; write it like 10.0.0.0/8", spell.Quote(s))
	case addr.Is4In6():
		return "", fmt.Errorf("%s is an IPv4 range in IPv6 form; write it like 10.0.0.0/8", prefix)
	case prefix.Bits() == 0:
		return "", fmt.Errorf("%s covers every address; list only the ranges that this host resolves to", prefix)
	case prefix != prefix.Masked():
		return "", fmt.Errorf("%s is ambiguous; write %s for the network or %s/%d for the one address", prefix, prefix.Masked(), addr, addr.BitLen())
	case policy.IsMetadata(prefix):
		return "", fmt.Errorf("%s is a cloud's metadata service, which no session may reach; remove it", prefix)
	}
	return prefix.String(), nil
}
