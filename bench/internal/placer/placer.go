// Package placer measures the placement package alone, in this process, on described nodes: no server, log or network.
//
// A node has two sockets and two threads to a core. As on a real one, the first core is reserved for the host, and
// each session costs some memory beyond its guest's.
//
// # decision_growth
//
// Shared nodes of 32, 48 and 64 cores, with 8 GiB to a core, serve 20 tenants that have quotas. A session has 1 to 16
// vCPUs, and 1 to 4 GiB for each. One in eight is in a group, one in sixteen can park, and one in 64 wants a cache
// domain to itself. The fleet is filled until 90% of the cores that sessions can have are taken, and aged there
// until as many sessions have ended, at random, as it holds. Then 50,000 more come, as others end. The figure is
// the mean time of Place, refusals included. The fleet changes between any two, so they cannot share warm caches.
//
// # packing
//
// The pods of a production trace come and go at their own times, on nodes of 64 cores and 1 TiB, which its largest
// needs. A pod's CPUs are rounded up to whole vCPUs, and no two are related, so each takes whole cores. Sessions
// "start to wait" at the first request that Place refuses, whatever its size, even if smaller ones would fit. The
// ratio is the vCPUs of those that run at that moment, without the refused one, over all the fleet's hardware threads,
// the reserved ones too.
//
// No fleet is chosen: every one that the trace fills is tried, from one node up, and the ratio is that of the lower
// median. The worst is reported too. These fleets are tiny, so larger ones are also filled, by speeding up the
// arrivals just enough while each pod keeps its lifetime. Nothing is random or timed, so one run is enough.
package placer

import (
	"context"
	"fmt"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

// These have decision_growth and packing.
var (
	Decisions = measure.Suite{Name: "decisions", Run: measureDecisions}
	Packing   = measure.Suite{Name: "packing", Run: func(_ context.Context, b *measure.Bench) error { return measurePacking(b) }}
)

const (
	described = "described nodes, no server"

	threadsPerCore = 2
	coresPerCache  = 8
	sockets        = 2
	overheadMiB    = 256
)

func describeNode(serial, cores, memoryMiB int) placement.Node {
	n := placement.Node{
		Name: fmt.Sprint("node-", serial), Partition: placement.Partition{Sensitivity: placement.Internal, Tenancy: placement.Shared},
		Reserved: []int{0}, OverheadMiB: overheadMiB,
	}
	for cpu := range cores * threadsPerCore {
		core := cpu % cores
		n.CPUs = append(n.CPUs, placement.CPU{ID: cpu, Core: core, Cache: core - core%coresPerCache, NUMA: core * sockets / cores})
	}
	for socket := range sockets {
		n.Memory = append(n.Memory, placement.Memory{NUMA: socket, MiB: memoryMiB / sockets})
	}
	return n
}
