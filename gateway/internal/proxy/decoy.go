package proxy

import (
	"net/netip"

	"github.com/bulkhead-fleet/bulkhead/internal/crashpoint"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// A decoy is a destination of one drill session's own. It is judged by the same code as any other.
type decoy struct {
	*destination
	tools []string
}

// decoysOf returns them by name. One that does not compile is left out, and so refused.
func decoysOf(spec *wire.EgressSession) map[string]decoy {
	at, ok := fleet.DecoyAddress(spec.GetDecoy())
	if !ok {
		return nil
	}
	decoys := map[string]decoy{}
	for _, kind := range fleet.Decoys {
		compiled, err := compile(kind.Destination(fleet.TenantOf(spec.GetPool()), at))
		if err != nil {
			continue
		}
		d := decoy{destination: compiled}
		d.address = at.Addr()
		if kind == fleet.DecoyMetadata {
			d.metadata = []netip.Prefix{netip.PrefixFrom(at.Addr(), at.Addr().BitLen())}
		}
		if kind.Granted() || crashpoint.Removed("grants") {
			d.tools = []string{fleet.DecoyTool}
		}
		decoys[kind.Name()] = d
	}
	return decoys
}
