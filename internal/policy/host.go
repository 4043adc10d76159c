package policy

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"regexp"
	"strconv"
	"strings"

	"golang.org/x/net/idna"
	"golang.org/x/net/publicsuffix"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet/spell"
)

// The schemes of a destination's URL.
const (
	SchemeHTTPS = "https"
	SchemeHTTP  = "http"
	SchemeTCP   = "tcp"
)

const (
	wildcardPrefix = "*."
	maxHostBytes   = 1024 // before it is normalised
)

var (
	defaultPorts = map[string]uint16{SchemeHTTPS: 443, SchemeHTTP: 80, SchemeTCP: 0}

	hostProfile = idna.New(idna.MapForLookup(), idna.BidiRule(), idna.VerifyDNSLength(true))
	// Resolvers read a host that ends in a number, such as 127.1 or 0x7f000001, as an IPv4 address.
	endsInNumber = regexp.MustCompile(`(^|\.)(\d+|0x[0-9a-f]*)$`)
)

// NormalizeHost returns the one spelling of a host that has no port: a name in lower case and
// punycode without a trailing dot, or an address without brackets. It refuses a wildcard.
func NormalizeHost(host string) (string, error) {
	if isPlainName(host) {
		return host, nil
	}
	return respell(host)
}

// isPlainName spares most hosts the cost of respell, which would return them as they are.
func isPlainName(host string) bool {
	const maxNameBytes, maxLabelBytes = 253, 63
	var label string
	for label = range strings.SplitSeq(host, ".") {
		if label == "" || len(label) > maxLabelBytes || label[0] == '-' || label[len(label)-1] == '-' {
			return false
		}
	}
	unusual := func(r rune) bool { return (r < 'a' || r > 'z') && (r < '0' || r > '9') && r != '-' && r != '.' }
	// Two hyphens may mark punycode, and a last label that begins with a digit may be a number.
	return len(host) <= maxNameBytes && !strings.ContainsFunc(host, unusual) && !strings.Contains(host, "--") && label[0] >= 'a'
}

func respell(host string) (string, error) {
	if addr, err := netip.ParseAddr(host); err == nil && addr.Zone() == "" {
		return addr.Unmap().String(), nil
	}
	if len(host) > maxHostBytes {
		return "", fmt.Errorf("has a host of %d bytes; write a DNS name such as api.example.com", len(host))
	}
	ascii, err := hostProfile.ToASCII(strings.TrimSuffix(host, "."))
	switch {
	case err != nil || strings.HasSuffix(ascii, ".") || strings.ContainsRune(host, '\uFFFD'):
		return "", fmt.Errorf("has the invalid host %s; write a DNS name such as api.example.com", spell.Quote(host))
	case endsInNumber.MatchString(ascii):
		return "", fmt.Errorf("has the ambiguous host %s; write a DNS name, or an address as four plain numbers", spell.Quote(host))
	}
	return ascii, nil
}

// HostMatches reports whether host, in any spelling, is one that a destination's Host stands for.
// As in a certificate, "*" is exactly one label.
func HostMatches(pattern, host string) bool {
	host, err := NormalizeHost(host)
	return err == nil && covers(pattern, host)
}

func covers(pattern, host string) bool {
	if parent, wild := strings.CutPrefix(pattern, wildcardPrefix); wild {
		_, rest, found := strings.Cut(host, ".")
		return found && rest == parent
	}
	return host == pattern
}

func normalizeHostPattern(pattern string) (string, error) {
	if !strings.Contains(pattern, "*") {
		return NormalizeHost(pattern)
	}
	parent, wild := strings.CutPrefix(pattern, wildcardPrefix)
	if !wild || strings.Trim(parent, ".") == "" || strings.Contains(parent, "*") {
		return "", fmt.Errorf(`has the malformed wildcard %s; make "*" the whole first label of a domain, as in *.example.com`, spell.Quote(pattern))
	}
	sample, err := NormalizeHost("x." + parent)
	if err != nil {
		return "", fmt.Errorf("has the invalid wildcard %s; write one such as *.example.com", spell.Quote(pattern))
	}
	parent = strings.TrimPrefix(sample, "x.")
	if suffix, _ := publicsuffix.PublicSuffix(sample); len(suffix) >= len(parent) {
		return "", fmt.Errorf("has a wildcard over %s, under which anyone can get a name; name the hosts, or a domain that has one owner", parent)
	}
	return wildcardPrefix + parent, nil
}

// SplitAuthority returns the normalised host and the port of a Host header, given its request's scheme.
func SplitAuthority(authority, scheme string) (host string, port uint16, err error) {
	return splitAuthority(authority, scheme, NormalizeHost)
}

func splitAuthority(authority, scheme string, normalize func(string) (string, error)) (string, uint16, error) {
	host, port := authority, uint64(defaultPorts[scheme])
	if i := strings.LastIndexAny(authority, ":]"); i >= 0 && authority[i] == ':' {
		host = authority[:i]
		written := cmp.Or(authority[i+1:], strconv.FormatUint(port, 10))
		var err error
		if port, err = strconv.ParseUint(written, 10, 16); err != nil || port == 0 {
			return "", 0, fmt.Errorf("has the port %s; write one from 1 to 65535", spell.Quote(written))
		}
	}
	if port == 0 {
		return "", 0, errors.New("has no port; write tcp://HOST:PORT")
	}
	if strings.Contains(host, ":") {
		if !strings.HasPrefix(host, "[") || !strings.HasSuffix(host, "]") {
			return "", 0, fmt.Errorf("has the invalid host %s; put an IPv6 address in brackets", spell.Quote(host))
		}
		host = host[1 : len(host)-1]
	}
	host, err := normalize(host)
	return host, uint16(port), err
}

// Origin is where a destination is.
type Origin struct {
	Scheme string
	Host   string // normalised, or a pattern such as "*.a.test"
	Port   uint16
}

// ParseOrigin reads a destination's URL. Its errors are predicates ("has no port; ..."), and repeat
// at most the host, as the rest of a URL may hold a secret.
func ParseOrigin(s string) (Origin, error) {
	u, err := url.Parse(strings.TrimSpace(s))
	switch {
	case strings.Contains(s, "@"):
		return Origin{}, errors.New("has a user or password; remove it, and name a secret under credential")
	case err != nil || u.Hostname() == "":
		return Origin{}, errors.New("is not an origin; write https://HOST or https://HOST:PORT")
	}
	if _, known := defaultPorts[u.Scheme]; !known {
		return Origin{}, fmt.Errorf("has the scheme %s; write https, or tcp://HOST:PORT for a protocol other than HTTP", spell.Quote(u.Scheme))
	}
	o := Origin{Scheme: u.Scheme}
	if o.Host, o.Port, err = splitAuthority(u.Host, u.Scheme, normalizeHostPattern); err != nil {
		return Origin{}, err
	}
	if (u.Path != "" && u.Path != "/") || strings.ContainsAny(s, "?#") {
		return Origin{}, fmt.Errorf("has a path, query or fragment; write %s, and put paths under tools", o)
	}
	return o, nil
}

// String is the origin's one spelling, which is also the audience of its JWT-SVIDs.
func (o Origin) String() string { return o.Scheme + "://" + o.Authority() }

// Authority is the host, with the port unless that is the scheme's own.
func (o Origin) Authority() string {
	host := o.Host
	if strings.Contains(host, ":") {
		host = "[" + host + "]"
	}
	if o.Port == defaultPorts[o.Scheme] {
		return host
	}
	return host + ":" + strconv.Itoa(int(o.Port))
}

// IsWildcard reports whether the origin stands for many hosts.
func (o Origin) IsWildcard() bool { return strings.HasPrefix(o.Host, wildcardPrefix) }

// Overlaps reports whether some host and port belongs to both origins.
func (o Origin) Overlaps(other Origin) bool {
	return o.Port == other.Port && (covers(o.Host, other.Host) || covers(other.Host, o.Host))
}
