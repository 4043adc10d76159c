package fleet

import (
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"regexp"
	"strconv"
	"strings"

	"golang.org/x/net/idna"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet/spell"
)

const httpsPort = 443

var (
	hostProfile = idna.New(idna.MapForLookup(), idna.BidiRule(), idna.VerifyDNSLength(true))
	// Resolvers read a host that ends in a number, such as 127.1 or 0x7f000001, as an IPv4 address.
	endsInNumber = regexp.MustCompile(`(^|\.)(\d+|0x[0-9a-f]*)$`)
)

// canonicalOrigin returns the one spelling of an https origin, which is also its JWT audience.
// Its errors repeat at most the host, as the rest of a URL may hold a secret.
func canonicalOrigin(s string) (string, error) {
	if len(s) > maxTextBytes {
		return "", fmt.Errorf("is %d bytes long; use at most %d", len(s), maxTextBytes)
	}
	u, err := url.Parse(strings.TrimSpace(s))
	switch {
	case strings.Contains(s, "@"):
		return "", errors.New("has a user or password; remove it, and name a secret under credential")
	case err != nil || u.Hostname() == "":
		return "", errors.New("is not an origin; write https://HOST or https://HOST:PORT")
	case u.Scheme != "https":
		return "", fmt.Errorf("has the scheme %s; only https is supported", spell.Quote(u.Scheme))
	}
	host, err := canonicalHost(u.Hostname())
	if err != nil {
		return "", err
	}
	origin := "https://" + host
	if u.Port() != "" {
		port, err := strconv.ParseUint(u.Port(), 10, 16)
		if err != nil || port == 0 {
			return "", fmt.Errorf("has the port %s; write one from 1 to 65535", spell.Quote(u.Port()))
		}
		if port != httpsPort {
			origin += ":" + strconv.FormatUint(port, 10)
		}
	}
	if (u.Path != "" && u.Path != "/") || strings.ContainsAny(s, "?#") {
		return "", fmt.Errorf("has a path, query or fragment; write %s, and put paths under tools", origin)
	}
	return origin, nil
}

func canonicalHost(host string) (string, error) {
	if addr, err := netip.ParseAddr(host); err == nil && addr.Zone() == "" {
		if addr = addr.Unmap(); addr.Is6() {
			return "[" + addr.String() + "]", nil
		}
		return addr.String(), nil
	}
	if strings.Contains(host, "*") {
		return "", fmt.Errorf("has the wildcard host %s; declare one destination for each host", spell.Quote(host))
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
