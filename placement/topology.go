package placement

import (
	"errors"
	"fmt"
)

// Limits on what a node may report. The first two are the most that Linux can be built for.
const (
	maxCPUs      = 8192
	maxNUMANodes = 1024
	maxMemoryMiB = 1 << 30
)

// The default and the most for a Node's ParkedPerCore.
const (
	DefaultParkedPerCore = 16
	MaxParkedPerCore     = 256
)

// CPU is one hardware thread.
type CPU struct {
	ID int
	// Core and Cache name the thread's sibling set and cache domain, each by its lowest CPU.
	Core, Cache int
	// NUMA may name a NUMA node that has no memory.
	NUMA int
}

// Memory is an amount of memory on one NUMA node.
type Memory struct{ NUMA, MiB int }

// Node describes a host.
type Node struct {
	Name      string
	Partition Partition
	// ClaimedBy is the tenant that a claimable node already belongs to, if any.
	ClaimedBy string
	CPUs      []CPU
	// Reserved lists the CPUs kept for the host. Each withholds its whole core.
	Reserved []int
	Memory   []Memory
	// OverheadMiB is the host memory that a session costs beyond its guest's. It counts against
	// the node, not the quota.
	OverheadMiB int
	// ParkedPerCore bounds the sessions that may park, for each core that they can take turns on. It is
	// DefaultParkedPerCore if zero.
	ParkedPerCore int
}

// Validate refuses a description that no real host has. A node's own report is untrusted.
func (n Node) Validate() error {
	if n.Name == "" {
		return errors.New("the node has no name")
	}
	if err := n.Partition.Validate(); err != nil {
		return err
	}
	if n.ClaimedBy != "" && (n.Partition.Tenancy != Claimable || !isTenant(n.ClaimedBy)) {
		return fmt.Errorf("a node of partition %s cannot be claimed by %q", n.Partition, n.ClaimedBy)
	}
	if !within(n.ParkedPerCore, MaxParkedPerCore+1) {
		return fmt.Errorf("%d parked sessions per core is out of range; the most is %d", n.ParkedPerCore, MaxParkedPerCore)
	}
	if err := n.validateCPUs(); err != nil {
		return err
	}
	return n.validateMemory()
}

func (n Node) validateCPUs() error {
	if len(n.CPUs) == 0 {
		return errors.New("the node has no CPUs")
	}
	if len(n.CPUs) > maxCPUs || len(n.Reserved) > maxCPUs {
		return fmt.Errorf("the node lists more than %d CPUs", maxCPUs)
	}
	listed := make(map[int]bool, len(n.CPUs))
	cacheOf := make(map[int]int, len(n.CPUs))
	for _, cpu := range n.CPUs {
		if !within(cpu.ID, maxCPUs) || !within(cpu.Core, maxCPUs) || !within(cpu.Cache, maxCPUs) || !within(cpu.NUMA, maxNUMANodes) {
			return fmt.Errorf("CPU %d (core %d, cache %d, NUMA node %d) is out of range", cpu.ID, cpu.Core, cpu.Cache, cpu.NUMA)
		}
		if listed[cpu.ID] {
			return fmt.Errorf("CPU %d is listed twice", cpu.ID)
		}
		if cache, ok := cacheOf[cpu.Core]; ok && cache != cpu.Cache {
			return fmt.Errorf("core %d is in two cache domains, %d and %d", cpu.Core, cache, cpu.Cache)
		}
		listed[cpu.ID], cacheOf[cpu.Core] = true, cpu.Cache
	}
	for _, id := range n.Reserved {
		if !within(id, maxCPUs) {
			return fmt.Errorf("reserved CPU %d is out of range", id)
		}
	}
	return nil
}

func (n Node) validateMemory() error {
	if len(n.Memory) == 0 {
		return errors.New("the node has no memory")
	}
	if !within(n.OverheadMiB, maxMemoryMiB) {
		return fmt.Errorf("an overhead of %d MiB is out of range", n.OverheadMiB)
	}
	_, err := sumMemory(n.Memory)
	return err
}

// sumMemory adds up a list that is untrusted.
func sumMemory(memory []Memory) (mib int, err error) {
	var listed [maxNUMANodes]bool
	for _, m := range memory {
		if !within(m.NUMA, maxNUMANodes) || !within(m.MiB, maxMemoryMiB-mib) {
			return 0, fmt.Errorf("%d MiB on NUMA node %d is out of range", m.MiB, m.NUMA)
		}
		if listed[m.NUMA] {
			return 0, fmt.Errorf("the memory of NUMA node %d is listed twice", m.NUMA)
		}
		listed[m.NUMA] = true
		mib += m.MiB
	}
	return mib, nil
}

func within(n, limit int) bool { return n >= 0 && n < limit }
