package host

import (
	"errors"
	"fmt"
	"slices"
)

// minSpareMiB is the least memory that is left to the host by default.
const minSpareMiB = 512

// Share returns the CPUs with these ids, which must be online and make up whole cores: half a core
// would run a session beside whatever has the other half. With nil it returns every whole core that
// this process may use.
func (t Topology) Share(ids []int) ([]CPU, error) {
	explicit := ids != nil
	if !explicit {
		var err error
		if ids, err = AllowedCPUs(); err != nil {
			return nil, err
		}
	}
	split := map[int]int{}
	for _, cpu := range t.CPUs {
		if !slices.Contains(ids, cpu.ID) {
			split[cpu.Core] = cpu.ID
		}
	}
	var share []CPU
	for _, cpu := range t.CPUs {
		sibling, isSplit := split[cpu.Core]
		if !isSplit {
			share = append(share, cpu)
		} else if explicit && slices.Contains(ids, cpu.ID) {
			return nil, fmt.Errorf("cannot use CPU %d without CPU %d, which is the same core; give both or neither", cpu.ID, sibling)
		}
	}
	for _, id := range ids {
		if explicit && !slices.ContainsFunc(share, func(cpu CPU) bool { return cpu.ID == id }) {
			return nil, fmt.Errorf("cannot use CPU %d: it is not online; `bulkhead node topology` lists those that are", id)
		}
	}
	if len(share) == 0 {
		return nil, errors.New("there is no whole core to use; widen this process's CPU affinity, or pass --cpus")
	}
	return share, nil
}

// ShareMemory spreads totalMiB over the NUMA nodes in proportion to their size. Zero stands for all
// the memory but a tenth, or but minSpareMiB if that is more.
func ShareMemory(memory []Memory, totalMiB int) ([]Memory, error) {
	present := TotalMiB(memory)
	if totalMiB == 0 {
		totalMiB = present - max(present/10, minSpareMiB)
	}
	if totalMiB <= 0 || totalMiB > present {
		return nil, fmt.Errorf("cannot offer %d MiB of this host's %d MiB; choose another amount with --memory", totalMiB, present)
	}
	var share []Memory
	for _, m := range memory {
		if m.MiB > 0 {
			part := totalMiB * m.MiB / present
			share, totalMiB, present = append(share, Memory{m.NUMA, part}), totalMiB-part, present-m.MiB
		}
	}
	return share, nil
}

// TotalMiB adds up the memory of all NUMA nodes.
func TotalMiB(memory []Memory) (total int) {
	for _, m := range memory {
		total += m.MiB
	}
	return total
}
