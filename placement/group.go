package placement

import (
	"cmp"
	"slices"
)

// group is the related sessions on one node, and the owner of their cores. A session that is
// related to none is a group of its own.
type group struct {
	groupKey
	node    *node
	members []*session

	vcpus     int
	cores     int // the union of the members' cpusets
	threads   int // of those cores
	heldCores int // those cores, and the idle ones that the group's isolation keeps from others
}

type session struct {
	id string
	// group is, for a parked session, one that has no members and that the node does not list.
	group   *group
	vcpus   int
	mib     int // the guest's alone
	cores   []int
	memory  []Memory
	retired bool
}

func (s *session) parked() bool { return len(s.cores) == 0 }

func (s *session) placement() Placement {
	n := s.group.node
	return Placement{Node: n.name, CPUs: n.cpusOf(s.cores), Memory: slices.Clone(s.memory)}
}

// request returns as much of the session's Request as still matters once it is placed.
func (s *session) request() Request {
	g := s.group
	return Request{
		Session: s.id, Tenant: g.tenant, Pool: g.pool, Group: g.name, Sensitivity: g.node.partition.Sensitivity,
		Isolation: g.isolation, VCPUs: s.vcpus, MemoryMiB: s.mib, Overcommit: g.overcommit, Parks: g.parks, Warm: g.warm,
	}
}

// spareVCPUs is how many more vCPUs the group's cores can carry.
func (g *group) spareVCPUs() int { return g.threads*g.overcommit - g.vcpus }

// hasRoom reports whether a related session is any better off here than a stranger.
func (g *group) hasRoom() bool { return g.spareVCPUs() > 0 || g.heldCores > g.cores }

// freshThreads is how many threads a session needs beyond those of g, which may be nil: enough to
// carry its vCPUs, and enough that its cpuset has a thread for each.
func (g *group) freshThreads(vcpus int) int {
	if g == nil || g.spareVCPUs() == 0 {
		return vcpus
	}
	return max(divideUp(vcpus-g.spareVCPUs(), g.overcommit), vcpus-g.threads, 0)
}

func divideUp(a, b int) int { return (a + b - 1) / b }

// groupOf returns the sessions here that r is related to, or nil.
func (n *node) groupOf(r *Request) *group {
	if r.Group == "" {
		return nil
	}
	key := r.groupKey()
	for _, g := range n.groups {
		if g.groupKey == key {
			return g
		}
	}
	return nil
}

// members returns the node's sessions by id.
func (n *node) members() []*session {
	all := slices.Clone(n.parked)
	for _, g := range n.groups {
		all = append(all, g.members...)
	}
	slices.SortFunc(all, func(a, b *session) int { return cmp.Compare(a.id, b.id) })
	return all
}

// add records a session that has been checked, and returns it with what it costs its tenant. Without
// cores it is parked.
func (n *node) add(r *Request, cores []int, memory []Memory) (*session, Usage) {
	s := &session{id: r.Session, vcpus: r.VCPUs, mib: r.MemoryMiB, memory: slices.Clone(memory)}
	n.sessions++
	n.useMemory(memory, +1)
	held := n.seat(s, r, cores)
	if s.group.takesTurns() {
		n.takingTurns++
	}
	return s, r.cost(held, false)
}

// remove undoes add, and returns what the tenant gets back.
func (n *node) remove(s *session) Usage {
	if s.group.takesTurns() {
		n.takingTurns--
	}
	n.useMemory(s.memory, -1)
	n.sessions--
	r := s.request()
	return r.cost(n.unseat(s), false)
}

// seat gives a session its cores, or parks it if there are none. It returns how many more cores that
// keeps from others.
func (n *node) seat(s *session, r *Request, cores []int) (held int) {
	if s.cores = cores; s.parked() {
		s.group = &group{groupKey: r.groupKey(), node: n}
		n.parked = append(n.parked, s)
		return 0
	}
	g := n.groupOf(r)
	held = n.coreCost(g, r.Isolation, cores)
	if g == nil {
		g = &group{groupKey: r.groupKey(), node: n}
		n.groups = append(n.groups, g)
	}
	s.group = g
	g.members = append(g.members, s)
	g.vcpus += s.vcpus
	g.hold(held)
	for _, i := range cores {
		c := &n.cores[i]
		if c.users++; c.users > 1 {
			continue
		}
		c.owner = g
		g.cores++
		g.threads += len(c.cpus)
		n.caches[c.cache].busy++
		if g.isolation == IsolateCache {
			n.caches[c.cache].fence = g
		}
	}
	return held
}

// unseat undoes seat.
func (n *node) unseat(s *session) (freed int) {
	if s.parked() {
		n.parked = without(n.parked, s)
		return 0
	}
	g := s.group
	for _, i := range s.cores {
		c := &n.cores[i]
		if c.users--; c.users > 0 {
			continue
		}
		c.owner = nil
		g.cores--
		g.threads -= len(c.cpus)
		domain := &n.caches[c.cache]
		if domain.busy--; domain.busy == 0 {
			domain.fence = nil
		}
	}
	g.vcpus -= s.vcpus
	g.members = without(g.members, s)
	freed = g.heldCores
	if len(g.members) == 0 {
		n.groups = without(n.groups, g)
	} else {
		freed = n.coreCost(g, g.isolation, s.cores)
	}
	g.hold(-freed)
	return freed
}

func (g *group) hold(cores int) {
	if g.heldCores += cores; !g.parks && !g.warm {
		g.node.keptCores += cores
	}
}

func (n *node) useMemory(memory []Memory, sign int) {
	for _, m := range memory {
		n.usedMiB += sign * m.MiB
		if b := n.bank(m.NUMA); b != nil {
			b.usedMiB += sign * m.MiB
		}
	}
}

func without[T comparable](list []T, item T) []T {
	return slices.DeleteFunc(list, func(other T) bool { return other == item })
}
