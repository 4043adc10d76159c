package placement_test

import (
	"slices"

	"github.com/bulkhead-fleet/bulkhead/placement"
)

// choose is the naive twin of Place: it ranks every node that fits, and returns the first.
func (m *model) choose(r placement.Request, fits func(placement.Node) bool) (best string) {
	var bestRank []int
	for _, n := range m.nodes {
		if !fits(n) {
			continue
		}
		rank := m.rank(r, n)
		if order := slices.Compare(rank, bestRank); best == "" || order < 0 || (order == 0 && n.Name < best) {
			best, bestRank = n.Name, rank
		}
	}
	return best
}

func (m *model) rank(r placement.Request, n placement.Node) []int {
	family, spare := m.family(r, n)
	fenced := threadsIn(n, m.held(n, func(s placed) bool { return related(r, s.Request) })&^family)
	if spare > 0 || fenced > 0 {
		fresh := 0
		for spare+fresh*r.Overcommit < r.VCPUs || family.size()+fresh < r.VCPUs || (spare == 0 && fresh < r.VCPUs) {
			fresh++
		}
		return []int{0, fresh}
	}
	if vm, ok := m.warmFor(r, n.Name); ok {
		rank := []int{1}
		for _, letter := range vm.Session {
			rank = append(rank, int(letter))
		}
		return rank
	}
	tier := 2
	if n.Partition.Tenancy == "shared" {
		tier = 3
	} else if n.Partition.Tenancy == "claimable" && n.ClaimedBy == "" {
		tier = 4
	}
	_, mib := m.freeMiB(n)
	return []int{tier, threadsIn(n, ^m.held(n, anyone)), mib - n.OverheadMiB}
}

// family returns the CPUs of r's relatives on n, and how many more vCPUs those can carry.
func (m *model) family(r placement.Request, n placement.Node) (cpus cpuMask, spare int) {
	for _, s := range m.on(n.Name) {
		if related(r, s.Request) && !s.parked() {
			cpus, spare = cpus|maskOf(s.at.CPUs), spare-s.VCPUs
		}
	}
	return cpus, spare + cpus.size()*r.Overcommit
}

// fitsWithin tries every set of n's cores among allowed.
func (m *model) fitsWithin(r placement.Request, n placement.Node, allowed cpuMask) bool {
	s := placed{r, placement.Placement{Node: n.Name}}
	// A node that has shrunk below a warm VM's size gets no session for it.
	_, size := (&model{}).freeMiB(n)
	if vm, ok := m.warmFor(r, n.Name); ok && size >= r.MemoryMiB+n.OverheadMiB {
		s.at.WarmVM = vm.Session
	} else if _, mib := m.freeMiB(n); mib < r.MemoryMiB+n.OverheadMiB {
		return false
	}
	return m.checkPartition(s) == nil && m.seats(s, allowed, func(s placed) bool { return m.checkTurns(s) == nil && m.checkQuota(s) == nil })
}

// seats reports whether some set of cores among allowed keeps to P2, and passes.
func (m *model) seats(s placed, allowed cpuMask, passes func(placed) bool) bool {
	r, n := s.Request, m.nodes[s.at.Node]
	if family, spare := m.family(r, n); spare == 0 {
		allowed &^= family // nobody joins a group that is full
	}
	allowed &^= m.held(n, func(s placed) bool { return !related(r, s.Request) })
	return slices.ContainsFunc(unions(coresIn(n, allowed)), func(cpus cpuMask) bool {
		s.at.CPUs = cpus.list()
		return cpus.size() >= r.VCPUs && m.checkCores(s) == nil && passes(s)
	})
}

func (m *model) fits(r placement.Request, n placement.Node) bool {
	return m.fitsWithin(r, n, ^cpuMask(0))
}

// fitsOneNUMANode reports whether some NUMA node of n has both the cores and the memory.
func (m *model) fitsOneNUMANode(r placement.Request, n placement.Node) bool {
	free, _ := m.freeMiB(n)
	for numa, mib := range free {
		if mib >= r.MemoryMiB+n.OverheadMiB && m.fitsWithin(r, n, cpusOn(n, numa)) {
			return true
		}
	}
	return false
}

func cpusOn(n placement.Node, numa int) (cpus cpuMask) {
	for _, cpu := range n.CPUs {
		if cpu.NUMA == numa {
			cpus |= 1 << cpu.ID
		}
	}
	return cpus
}
