package placement

import (
	"cmp"
	"math"
	"slices"
)

// picker chooses a session's cores on one node.
type picker struct {
	*node
	request Request
	group   *group // the session's relatives here, or nil
	fresh   int    // how many threads it needs beyond theirs
	// home is the memory that its VM already has, if any.
	home []Memory
}

func newPicker(n *node, r *Request) picker {
	g := n.groupOf(r)
	return picker{node: n, request: *r, group: g, fresh: g.freshThreads(r.VCPUs)}
}

// countThreads returns how many threads have no owner, and how many of those isolation allows.
func (p *picker) countThreads() (idle, open int) {
	for i := range p.cores {
		c := &p.cores[i]
		if c.owner == nil {
			idle += len(c.cpus)
		}
		if p.isOpen(c, p.group, p.request.Isolation) {
			open += len(c.cpus)
		}
	}
	return idle, open
}

// zone is the cores that a session could use on one NUMA node.
type zone struct {
	// from and to bound its part of the list of open cores.
	from, to    int
	related     []int
	openThreads int
	missingMiB  int
}

// usualCores is how long a list of open cores can be and still cost no allocation.
const usualCores = 128

// pick returns cores that cost the tenant at most budget, or nil if there are none. It stays on one
// NUMA node if it can, and otherwise on few.
func (p *picker) pick(budget int) []int {
	affordable := func(cores []int) bool {
		return cores != nil && p.coreCost(p.group, p.request.Isolation, cores) <= budget
	}
	zones, open := p.numaZones(make([]int, 0, usualCores))
	for _, z := range zones {
		if z.openThreads < p.fresh {
			continue
		}
		if cores := p.complete(p.takeFresh(open[z.from:z.to]), z.related); affordable(cores) {
			return cores
		}
	}
	slices.SortStableFunc(zones, func(a, b zone) int { return cmp.Compare(b.openThreads, a.openThreads) })
	var allOpen, related []int
	for _, z := range zones {
		allOpen, related = append(allOpen, open[z.from:z.to]...), append(related, z.related...)
	}
	if cores := p.complete(p.takeFresh(allOpen), related); affordable(cores) {
		return cores
	}
	if cores := p.complete(p.widestFirst(allOpen, p.fresh), related); affordable(cores) {
		return cores
	}
	return nil
}

// numaZones returns a zone per NUMA node: those with the memory first, and among them the fullest.
// It adds their cores to open. Within a zone the fullest cache domains come first, which keeps others
// whole for cache isolation.
func (p *picker) numaZones(open []int) ([]zone, []int) {
	zones := make([]zone, len(p.zones))
	idle := func(core int) int { return p.caches[p.cores[core].cache].cores - p.caches[p.cores[core].cache].busy }
	untouched := func(core int) int { return 1 - min(p.caches[p.cores[core].cache].busy, 1) }
	for at, numa := range p.zones {
		z := &zones[at]
		z.missingMiB, z.from = p.missingMiB(numa), len(open)
		for i := range p.cores {
			switch c := &p.cores[i]; {
			case c.numa != numa:
			case p.isOpen(c, p.group, p.request.Isolation):
				open = append(open, i)
				z.openThreads += len(c.cpus)
			case c.owner != nil && c.owner == p.group:
				z.related = append(z.related, i)
			}
		}
		z.to = len(open)
		slices.SortStableFunc(open[z.from:], func(a, b int) int {
			return cmp.Or(untouched(a)-untouched(b), idle(a)-idle(b), p.cores[a].cache-p.cores[b].cache)
		})
	}
	slices.SortStableFunc(zones, func(a, b zone) int {
		return cmp.Or(a.missingMiB-b.missingMiB, a.openThreads-b.openThreads)
	})
	return zones, open
}

// missingMiB is how much of the session's memory would be on other NUMA nodes than this one.
func (p *picker) missingMiB(numa int) (missing int) {
	if p.home == nil {
		return max(p.request.MemoryMiB+p.overheadMiB-p.freeMiBOn(numa), 0)
	}
	for _, m := range p.home {
		if m.NUMA != numa {
			missing += m.MiB
		}
	}
	return missing
}

// takeFresh returns cores with the fresh threads that the session needs, from open, which has
// enough. It follows the order of open, but wastes few threads where cores differ in width.
func (p *picker) takeFresh(open []int) []int {
	if p.request.Isolation == IsolateCache {
		open = p.inCheapestCaches(open)
	}
	var taken []int
	need, narrowest := p.fresh, -1
	for _, i := range open {
		switch width := p.width(i); {
		case need == 0:
			return taken
		case width <= need:
			taken = append(taken, i)
			need -= width
		case narrowest < 0 || width < p.width(narrowest):
			narrowest = i
		}
	}
	if need == 0 {
		return taken
	}
	// The last core overshoots, which may make earlier ones needless.
	surplus := p.width(narrowest) - need
	taken = slices.DeleteFunc(taken, func(i int) bool {
		if p.width(i) > surplus {
			return false
		}
		surplus -= p.width(i)
		return true
	})
	return append(taken, narrowest)
}

// inCheapestCaches narrows open to the cache domains that supply the fresh threads while keeping the
// fewest cores from others.
func (p *picker) inCheapestCaches(open []int) []int {
	domains := make([]supply, len(p.caches))
	for _, i := range open {
		at := p.cores[i].cache
		domains[at].threads += p.width(i)
		if p.caches[at].busy == 0 {
			domains[at].cost = p.caches[at].cores
		}
	}
	chosen, _ := cheapest(domains, p.fresh)
	return slices.DeleteFunc(slices.Clone(open), func(i int) bool { return !chosen[p.cores[i].cache] })
}

// complete adds to the fresh cores as many of the group's as the session needs to seat its vCPUs and
// to have a thread for each. It returns nil if related cannot supply them.
func (p *picker) complete(fresh, related []int) []int {
	cores, threads := fresh, p.threadsOf(fresh)
	if threads >= p.request.VCPUs {
		return cores
	}
	if threads+p.threadsOf(related) < p.request.VCPUs {
		return nil
	}
	var full []int
	seats, standing := newSeating(p.group), max(p.request.VCPUs-threads*p.request.Overcommit, 0)
	for at, i := range related {
		if seated := seats.seat(standing, related[at:at+1]); seated > 0 {
			standing -= seated
			cores, threads = append(cores, i), threads+p.width(i)
		} else {
			full = append(full, i)
		}
	}
	if standing > 0 {
		return nil
	}
	return append(cores, p.widestFirst(full, p.request.VCPUs-threads)...)
}

// widestFirst returns the fewest of cores that have need threads between them.
func (n *node) widestFirst(cores []int, need int) []int {
	cores = slices.Clone(cores)
	slices.SortStableFunc(cores, func(a, b int) int { return n.width(b) - n.width(a) })
	count := 0
	for ; need > 0; count++ {
		need -= n.width(cores[count])
	}
	return cores[:count]
}

// pickMemory takes mib, which the node has free, from as near to cores as it can.
func (n *node) pickMemory(cores []int, mib int) []Memory {
	nearby := func(b bank) (count int) {
		for _, i := range cores {
			if n.cores[i].numa == b.numa {
				count++
			}
		}
		return count
	}
	banks := slices.Clone(n.banks)
	slices.SortFunc(banks, func(a, b bank) int { return cmp.Or(nearby(b)-nearby(a), b.freeMiB()-a.freeMiB(), a.numa-b.numa) })
	var memory []Memory
	for _, b := range banks {
		if take := min(mib, b.freeMiB()); take > 0 {
			memory = append(memory, Memory{b.numa, take})
			mib -= take
		}
	}
	slices.SortFunc(memory, func(a, b Memory) int { return a.NUMA - b.NUMA })
	return memory
}

// supply is threads that come all together, at a cost in cores.
type supply struct{ threads, cost int }

// cheapest chooses supplies with need threads at the least cost. They must have that many in all.
// It is a knapsack, because cache domains differ in size and in threads per core.
func cheapest(supplies []supply, need int) (chosen []bool, cost int) {
	const unreachable = math.MaxInt / 2
	// least[t] is the cost of t threads from the supplies so far.
	least := slices.Repeat([]int{unreachable}, need+1)
	least[0] = 0
	helps := make([]bool, len(supplies)*len(least))
	for i, s := range supplies {
		for t := need; t > 0; t-- {
			if with := least[max(t-s.threads, 0)] + s.cost; with < least[t] {
				least[t], helps[i*len(least)+t] = with, true
			}
		}
	}
	chosen = make([]bool, len(supplies))
	for i, t := len(supplies)-1, need; t > 0; i-- {
		if chosen[i] = helps[i*len(least)+t]; chosen[i] {
			t -= supplies[i].threads
		}
	}
	return chosen, least[need]
}
