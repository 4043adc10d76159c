package nodeagent

import (
	"errors"
	"fmt"
	"slices"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

// readCapacity works out what the node offers, from the host's topology and the operator's limits.
func readCapacity(sysroot string, config Config) (*wire.Capacity, error) {
	if config.ParkedPerCore < 0 || config.ParkedPerCore > placement.MaxParkedPerCore {
		return nil, fmt.Errorf("cannot park %d sessions for each core; give --parked-per-core 1 to %d", config.ParkedPerCore, placement.MaxParkedPerCore)
	}
	topology, err := host.ReadTopology(sysroot)
	if err != nil {
		return nil, err
	}
	// A CPU that has failed must not keep the agent from restarting.
	cpus, err := topology.Share(host.WithoutOffline(sysroot, config.CPUs))
	if err != nil {
		return nil, err
	}
	reserved, err := reserve(cpus, host.WithoutOffline(sysroot, config.ReservedCPUs))
	if err != nil {
		return nil, err
	}
	memory, err := host.ReadMemory(sysroot)
	if err != nil {
		return nil, err
	}
	if memory, err = host.ShareMemory(memory, config.MemoryMiB); err != nil {
		return nil, err
	}

	capacity := &wire.Capacity{Reserved: wire.Convert[uint32](reserved), ParkedPerCore: uint32(config.ParkedPerCore)}
	for _, cpu := range cpus {
		// A kernel without NUMA names no node, and ReadMemory then counts all memory as node 0.
		numa := max(cpu.NUMA, 0)
		capacity.Cpus = append(capacity.Cpus, &wire.CPU{Id: uint32(cpu.ID), Core: uint32(cpu.Core), Cache: uint32(cpu.CacheDomain()), Numa: int32(numa)})
	}
	for _, m := range memory {
		capacity.Memory = append(capacity.Memory, &wire.Memory{Numa: int32(m.NUMA), Mib: uint32(m.MiB)})
	}
	return capacity, nil
}

// reserve returns every thread of the cores that are kept for the host.
func reserve(cpus []host.CPU, requested []int) ([]int, error) {
	if requested == nil {
		requested = []int{cpus[0].ID}
	}
	cores := map[int]bool{}
	for _, id := range requested {
		at := slices.IndexFunc(cpus, func(cpu host.CPU) bool { return cpu.ID == id })
		if at < 0 {
			return nil, fmt.Errorf("cannot reserve CPU %d: it is not one of the node's; change --reserved-cpus or --cpus", id)
		}
		cores[cpus[at].Core] = true
	}
	var reserved []int
	for _, cpu := range cpus {
		if cores[cpu.Core] {
			reserved = append(reserved, cpu.ID)
		}
	}
	if len(reserved) == len(cpus) {
		return nil, errors.New("every core is reserved for the host, which leaves none for sessions; reserve fewer, or pass --reserved-cpus none")
	}
	return reserved, nil
}
