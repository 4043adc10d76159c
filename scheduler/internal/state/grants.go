package state

import (
	"cmp"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

var defaultPorts = map[string]string{"https": "443", "http": "80"}

// grantsOf returns, for each pool that has any, what its nodes are told of its destinations.
func grantsOf(f *fleet.Compiled) map[string][]*wire.Grant {
	byPool, shared := map[string][]*wire.Grant{}, map[*pb.Destination]*wire.Grant{}
	for name, pool := range f.Pools {
		for _, tool := range pool.Spec.GetTools() {
			destinationName, _, _ := strings.Cut(tool, "/")
			destination := f.Tenants[pool.Tenant].Destinations[destinationName]
			if _, known := shared[destination]; !known {
				shared[destination] = newGrant(destination)
			}
			if grant := shared[destination]; grant != nil && !slices.Contains(byPool[name], grant) {
				byPool[name] = append(byPool[name], grant)
			}
		}
	}
	return byPool
}

// newGrant returns nil unless the destination has an origin, as every one that was normalised does.
func newGrant(destination *pb.Destination) *wire.Grant {
	origin, err := url.Parse(destination.GetUrl())
	if err != nil {
		return nil
	}
	port, err := strconv.ParseUint(cmp.Or(origin.Port(), defaultPorts[origin.Scheme]), 10, 16)
	if err != nil {
		return nil
	}
	return &wire.Grant{Destination: destination.GetName(), Scheme: origin.Scheme, Host: origin.Hostname(), Port: uint32(port), Origin: destination.GetUrl()}
}

// announceGrants has each placed session whose pool's grants or tripwires have changed sent again, to its node and to gateways.
func (s *State) announceGrants(was *fleet.Compiled, granted map[string][]*wire.Grant) {
	changed := map[string]bool{}
	for name := range s.livePerPool {
		before, after := was.Pools[name], s.fleet.Pools[name]
		if before != nil && after != nil && (before.Spec.GetWorkloadApi() != after.Spec.GetWorkloadApi() ||
			!proto.Equal(before.Spec.GetTripwires(), after.Spec.GetTripwires()) ||
			!slices.EqualFunc(granted[name], s.grants[name], func(a, b *wire.Grant) bool { return proto.Equal(a, b) })) {
			changed[name] = true
		}
	}
	if len(changed) == 0 {
		return
	}
	for _, node := range s.Nodes() {
		for _, session := range node.sortedSessions() {
			if changed[session.Spec.GetPool()] {
				s.preserve(session)
				s.touchSession(session)
			}
		}
	}
}
