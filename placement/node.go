package placement

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// node is a host and what runs on it.
type node struct {
	entry

	name        string
	partition   Partition
	claimedBy   string
	overheadMiB int
	runtime     string

	cores   []core   // without the reserved ones, by lowest CPU; everything else names them by index
	threads []thread // of those cores, by CPU
	caches  []cache
	zones   []int // the NUMA nodes that have cores
	banks   []bank

	groups    []*group
	sessions  int
	memoryMiB int
	usedMiB   int // can exceed memoryMiB, if the node has shrunk

	parked        []*session // warm VMs too
	ready         []*session // the warm VMs that can be claimed, by id
	parkedPerCore int
	takingTurns   int // sessions that may park, whether or not they are parked now
	keptCores     int // held by sessions that never park
}

type thread struct{ cpu, core int }

type core struct {
	cpus  []int
	cache int
	numa  int
	owner *group // nil exactly when users is zero
	users int    // sessions whose cpuset has this core
}

type cache struct {
	cores, threads int
	busy           int    // cores that have an owner
	fence          *group // the cache-isolated group that keeps all others out, if any
}

type bank struct{ numa, sizeMiB, usedMiB int }

func (b bank) freeMiB() int { return max(b.sizeMiB-b.usedMiB, 0) }

// newNode returns an empty node for a valid description.
func newNode(spec Node) *node {
	n := &node{name: spec.Name, partition: spec.Partition, claimedBy: spec.ClaimedBy, overheadMiB: spec.OverheadMiB}
	n.parkedPerCore = cmp.Or(spec.ParkedPerCore, DefaultParkedPerCore)
	cpus := slices.SortedFunc(slices.Values(spec.CPUs), func(a, b CPU) int { return cmp.Compare(a.ID, b.ID) })
	reserved := slices.Sorted(slices.Values(spec.Reserved))
	withheld := map[int]bool{}
	for _, cpu := range cpus {
		if _, ok := slices.BinarySearch(reserved, cpu.ID); ok {
			withheld[cpu.Core] = true
		}
	}
	coreIndex, cacheIndex := map[int]int{}, map[int]int{}
	for _, cpu := range cpus {
		if withheld[cpu.Core] {
			continue
		}
		if _, ok := cacheIndex[cpu.Cache]; !ok {
			cacheIndex[cpu.Cache] = len(n.caches)
			n.caches = append(n.caches, cache{})
		}
		domain := cacheIndex[cpu.Cache]
		if _, ok := coreIndex[cpu.Core]; !ok {
			coreIndex[cpu.Core] = len(n.cores)
			n.cores = append(n.cores, core{cache: domain, numa: cpu.NUMA})
			n.caches[domain].cores++
			if !slices.Contains(n.zones, cpu.NUMA) {
				n.zones = append(n.zones, cpu.NUMA)
			}
		}
		i := coreIndex[cpu.Core]
		n.cores[i].cpus = append(n.cores[i].cpus, cpu.ID)
		n.caches[domain].threads++
		n.threads = append(n.threads, thread{cpu.ID, i})
	}
	for _, m := range spec.Memory {
		n.banks = append(n.banks, bank{numa: m.NUMA, sizeMiB: m.MiB})
		n.memoryMiB += m.MiB
	}
	return n
}

// serves returns the node's partition, with a claim standing in for the tenancy.
func (n *node) serves() Partition {
	return Partition{n.partition.Sensitivity, cmp.Or(n.claimedBy, n.partition.Tenancy)}
}

func (n *node) unclaimed() bool { return n.serves().Tenancy == Claimable }

func (n *node) freeMiB() int { return max(n.memoryMiB-n.usedMiB, 0) }

// bank returns the memory of a NUMA node, or nil if it has none.
func (n *node) bank(numa int) *bank {
	for i := range n.banks {
		if n.banks[i].numa == numa {
			return &n.banks[i]
		}
	}
	return nil
}

func (n *node) freeMiBOn(numa int) int {
	if b := n.bank(numa); b != nil {
		return b.freeMiB()
	}
	return 0
}

// bars returns the rule that keeps r off the node whatever its size, or "".
func (n *node) bars(r *Request) Rule {
	switch tenancy := n.serves().Tenancy; {
	case r.Node != "" && r.Node != n.name:
		return RuleRequiredNode
	case r.Sensitivity != n.partition.Sensitivity:
		return RuleSensitivity
	case isTenant(tenancy) && tenancy != r.Tenant:
		return RuleTenancy
	case r.Runtimes != "" && !slices.Contains(strings.Fields(r.Runtimes), n.runtime):
		return RuleDrill
	}
	return ""
}

// isOpen reports whether g, or a new group if g is nil, may take a core. The newcomer's isolation
// and that of the groups already here both have to allow it.
func (n *node) isOpen(c *core, g *group, isolation Isolation) bool {
	if c.owner != nil {
		return false
	}
	if len(n.groups) > 0 && (isolation == IsolateNode || n.groups[0].isolation == IsolateNode) {
		return n.groups[0] == g
	}
	domain := &n.caches[c.cache]
	if domain.fence != nil {
		return domain.fence == g
	}
	return isolation != IsolateCache || domain.busy == 0
}

// coreCost counts the cores that g, or a new group if g is nil, would newly keep from others by
// running on cores.
func (n *node) coreCost(g *group, isolation Isolation, cores []int) int {
	if isolation == IsolateNode {
		if g != nil {
			return 0
		}
		return len(n.cores)
	}
	cost := 0
	var counted []int
	for _, i := range cores {
		switch c := &n.cores[i]; {
		case c.owner != nil:
		case isolation == IsolateCore:
			cost++
		case n.caches[c.cache].busy == 0 && !slices.Contains(counted, c.cache):
			counted = append(counted, c.cache)
			cost += n.caches[c.cache].cores
		}
	}
	return cost
}

// coresOf translates an untrusted cpuset, which must consist of whole cores that are on offer.
func (n *node) coresOf(cpus []int) ([]int, error) {
	if len(cpus) > maxCPUs {
		return nil, errors.New("the cpuset is larger than any node")
	}
	if !slices.IsSorted(cpus) {
		cpus = slices.Sorted(slices.Values(cpus))
	}
	var cores []int
	for i, cpu := range cpus {
		if i > 0 && cpu == cpus[i-1] {
			return nil, fmt.Errorf("CPU %d is listed twice", cpu)
		}
		at, ok := slices.BinarySearchFunc(n.threads, cpu, func(t thread, cpu int) int { return cmp.Compare(t.cpu, cpu) })
		if !ok {
			return nil, fmt.Errorf("CPU %d is missing or on a reserved core", cpu)
		}
		index := n.threads[at].core
		for _, sibling := range n.cores[index].cpus {
			if _, ok := slices.BinarySearch(cpus, sibling); !ok {
				return nil, fmt.Errorf("CPU %d comes without its sibling %d", cpu, sibling)
			}
		}
		if cpu == n.cores[index].cpus[0] {
			cores = append(cores, index)
		}
	}
	return cores, nil
}

func (n *node) cpusOf(cores []int) []int {
	cpus := make([]int, 0, n.threadsOf(cores))
	for _, i := range cores {
		cpus = append(cpus, n.cores[i].cpus...)
	}
	slices.Sort(cpus)
	return cpus
}

func (n *node) width(core int) int { return len(n.cores[core].cpus) }

func (n *node) threadsOf(cores []int) int {
	threads := 0
	for _, i := range cores {
		threads += n.width(i)
	}
	return threads
}
