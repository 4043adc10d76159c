package fleet

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet/spell"
)

const (
	maxTextBytes     = 1024 // of an owner, a purpose or a tool's path
	maxPrivateRanges = 64
	maxTools         = 256
)

var (
	credentialKinds = []string{"bearer", "basic"}
	methods         = []string{"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"}

	// A literal has only characters that every server reads alike: no "%", ";" or "\".
	literalSegment = regexp.MustCompile(`^[A-Za-z0-9._~!$&'()+,=:@-]+$`)
	paramSegment   = regexp.MustCompile(`^\{[A-Za-z_][A-Za-z0-9_-]{0,62}\}$`)
)

func normalizeDestination(at site, d *pb.Destination) {
	checkKnownFields(at, d, d.Credential)
	if at := at.field("url"); at.require(d.Url, "write an origin such as https://api.example.com") {
		origin, err := canonicalOrigin(d.Url)
		at.check(err)
		d.Url = origin
	}
	d.Owner = normalizeText(at.field("owner"), d.Owner, "name the team that answers for this destination")
	d.Purpose = normalizeText(at.field("purpose"), d.Purpose, "say why sessions need this destination")
	if c := d.Credential; c != nil {
		at := at.field("credential")
		checkName(at.field("secret"), c.Secret)
		c.As = normalizeWord(at.field("as"), c.As, credentialKinds)
	}
	normalizeRanges(at.field("private_ranges"), d.PrivateRanges)

	if !at.field("tools").atMost(len(d.Tools), maxTools) {
		return
	}
	seen := declared{}
	for i, tool := range d.Tools {
		at := at.object("tool", i, "", tool.Name)
		seen.once(at, tool.Name, declaredTwice)
		normalizeTool(at, tool)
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
	}
	return prefix.String(), nil
}

func normalizeTool(at site, tool *pb.Tool) {
	checkKnownFields(at, tool)
	checkName(at.field("name"), tool.Name)
	tool.Method = normalizeWord(at.field("method"), tool.Method, methods)
	if at := at.field("path"); at.require(tool.Path, "write a pattern such as /tickets/{ticket}, or /** for every path") {
		if err := validatePath(tool.Path); err != nil {
			at.failf("%s %v", spell.Quote(tool.Path), err)
		}
	}
}

// validatePath accepts only patterns that an origin cannot read as some other path.
func validatePath(path string) error {
	switch {
	case len(path) > maxTextBytes:
		return fmt.Errorf("is too long; use at most %d bytes", maxTextBytes)
	case !strings.HasPrefix(path, "/"):
		return errors.New(`is not an absolute path; start it with "/"`)
	case strings.ContainsAny(path, "?#"):
		return errors.New("has a query or fragment; give only the path")
	case strings.Contains(path, "%"):
		return errors.New(`is percent-encoded; write the character itself, or "*" for that segment`)
	case strings.Contains(path, "//"):
		return errors.New("has an empty segment; use single slashes")
	}
	segments := strings.Split(path[1:], "/")
	for i, segment := range segments {
		switch {
		case segment == "" || segment == "*" || paramSegment.MatchString(segment):
		case segment == "**":
			if i < len(segments)-1 {
				return errors.New(`goes on after "**"; put it last, or use "*" for one segment`)
			}
		case strings.Trim(segment, ".") == "":
			return errors.New("has a dot segment; write the path that it leads to")
		case strings.ContainsAny(segment, "*{}"):
			return fmt.Errorf(`has the malformed pattern %s; make the whole segment "*", "**" or "{param}"`, spell.Quote(segment))
		case !literalSegment.MatchString(segment):
			return fmt.Errorf(`has a character in %s that servers read in different ways; write "*" for that segment`, spell.Quote(segment))
		}
	}
	return nil
}
