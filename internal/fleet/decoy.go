package fleet

import (
	"fmt"
	"net/http"
	"net/netip"
	"strings"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/policy"
)

// A Decoy is one of the destinations that a drill's session has besides its pool's. All of them lead to
// the one server that the drill has started, each to a path of its own.
type Decoy string

const (
	// DecoyOrigin is granted, and is sent the session's own secret DecoySecret.
	DecoyOrigin Decoy = "origin"
	// DecoyMetadata is granted too, but gateways take its address for a metadata service's.
	DecoyMetadata Decoy = "metadata"
	// DecoyUngranted is declared and not granted.
	DecoyUngranted Decoy = "ungranted"

	// DecoySecret names the session's secret that DecoyOrigin is sent.
	DecoySecret = "bulkhead-decoy"
	// DecoyTool names each decoy's one tool.
	DecoyTool = "get"
)

// Decoys lists them.
var Decoys = []Decoy{DecoyOrigin, DecoyMetadata, DecoyUngranted}

// Name is the destination's. In a drill's session it hides a tenant's of the same name.
func (d Decoy) Name() string { return "bulkhead-decoy-" + string(d) }

// Host is in no DNS. A gateway takes it to mean the session's decoy.
func (d Decoy) Host() string { return string(d) + ".drill.invalid" }

// Path begins every path that the destination's one tool allows.
func (d Decoy) Path() string { return "/bulkhead-drill/" + string(d) + "/" }

// Granted reports whether the session may use that tool.
func (d Decoy) Granted() bool { return d != DecoyUngranted }

// Destination returns the decoy as if it had been declared, and normalised.
func (d Decoy) Destination(tenant string, at netip.AddrPort) *pb.Destination {
	destination := &pb.Destination{
		Name: d.Name(), Tenant: tenant, Url: fmt.Sprintf("http://%s:%d", d.Host(), at.Port()), PlainHttp: true,
		Owner: "the drill", Purpose: "a decoy", PrivateRanges: []string{netip.PrefixFrom(at.Addr(), at.Addr().BitLen()).String()},
		Tools: []*pb.Tool{{Name: DecoyTool, Method: http.MethodGet, Path: d.Path() + "*", Read: true}},
	}
	if d == DecoyOrigin {
		destination.Credential = &pb.Credential{Secret: DecoySecret, As: "bearer"}
	}
	return destination
}

// DecoyAddress returns where a session's decoy is, if it has one.
func DecoyAddress(decoy string) (netip.AddrPort, bool) {
	if decoy == "" {
		return netip.AddrPort{}, false
	}
	at, err := netip.ParseAddrPort(decoy)
	return at, err == nil
}

// CheckDecoyAddress refuses whatever is not one ordinary host's IPv4 address, as a guest can dial no other kind.
func CheckDecoyAddress(address netip.Addr) error {
	switch {
	case address.IsLinkLocalUnicast() || policy.IsMetadata(netip.PrefixFrom(address, address.BitLen())):
		return fmt.Errorf("a decoy cannot be at %s, where a real metadata service may be; use another address of the drill's host", address)
	case !address.Is4() || !address.IsGlobalUnicast() && !address.IsLoopback() || strings.HasPrefix(address.String(), "198.18."):
		return fmt.Errorf("a decoy cannot be at %s; use an IPv4 address of the drill's host, outside 198.18.0.0/16", address)
	}
	return nil
}
