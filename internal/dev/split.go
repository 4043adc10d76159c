package dev

import (
	"fmt"
	"slices"

	"k8s.io/utils/cpuset"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
)

// share is one node's part of the host.
type share struct {
	cpus      cpuset.CPUSet
	memoryMiB int
}

func splitHost(ids []int, nodes int) ([]share, error) {
	topology, err := host.ReadTopology("/")
	if err != nil {
		return nil, err
	}
	cpus, err := topology.Share(ids)
	if err != nil {
		return nil, err
	}
	memory, err := host.ReadMemory("/")
	if err != nil {
		return nil, err
	}
	if memory, err = host.ShareMemory(memory, 0); err != nil {
		return nil, err
	}
	return split(cpus, host.TotalMiB(memory), nodes)
}

// split deals out whole cores in runs, the earlier nodes getting any extra.
func split(cpus []host.CPU, memoryMiB, nodes int) ([]share, error) {
	var cores []int
	for _, cpu := range cpus {
		if !slices.Contains(cores, cpu.Core) {
			cores = append(cores, cpu.Core)
		}
	}
	if nodes > len(cores) {
		return nil, fmt.Errorf("cannot run %d nodes on %d physical cores, since each needs one of its own; pass fewer --partition flags", nodes, len(cores))
	}
	shares := make([]share, nodes)
	for i := range shares {
		shares[i].memoryMiB = memoryMiB / nodes
	}
	for _, cpu := range cpus {
		owner := &shares[slices.Index(cores, cpu.Core)*nodes/len(cores)]
		owner.cpus = owner.cpus.Union(cpuset.New(cpu.ID))
	}
	return shares, nil
}
