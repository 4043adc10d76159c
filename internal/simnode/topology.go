package simnode

import (
	"cmp"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// Topology is a simulated host with one socket. The zero value has four cores, no SMT and 4 GiB.
type Topology struct {
	Cores          int
	ThreadsPerCore int
	MemoryMiB      int
}

func (t Topology) cores() int { return cmp.Or(t.Cores, 4) }

// CoreOf names a CPU's physical core. As on x86 Linux, the first threads of all cores come first,
// so that siblings are not neighbours.
func (t Topology) CoreOf(cpu int) int { return cpu % t.cores() }

func (t Topology) capacity() *wire.Capacity {
	capacity := &wire.Capacity{Memory: []*wire.Memory{{Mib: uint32(cmp.Or(t.MemoryMiB, 4096))}}}
	for cpu := range t.cores() * cmp.Or(t.ThreadsPerCore, 1) {
		capacity.Cpus = append(capacity.Cpus, &wire.CPU{Id: uint32(cpu), Core: uint32(t.CoreOf(cpu))})
	}
	return capacity
}
