package placement

import (
	"math"
	"slices"
)

// Exclude returns the rule by which a caller keeps sessions off a node, or "" to admit it. A nil
// Exclude admits every node.
type Exclude func(node string) Rule

// search is one request on its way through the nodes.
type search struct {
	Request
	exclude    Exclude
	coreBudget int  // how many more cores the tenant may hold
	mayClaim   bool // whether it may claim another node
	// warm is the warm VMs that the session could claim, and warmOnly that its tenant has no memory for another.
	warm     []*session
	warmOnly bool
}

func (c *Cluster) newSearch(r Request, exclude Exclude) search {
	quota, used := c.quota(r.Tenant), c.usage[r.Tenant]
	s := search{
		Request:    r.withDefaults(),
		exclude:    exclude,
		coreBudget: remaining(quota.Cores, used.Cores),
		mayClaim:   remaining(quota.ClaimedNodes, used.ClaimedNodes) > 0,
	}
	if c.WarmFor(r) != "" {
		s.warm, s.warmOnly = c.ready[r.Pool], r.MemoryMiB > remaining(quota.MemoryMiB, used.MemoryMiB)
	}
	return s
}

// leastCost is what the session costs its tenant wherever it runs.
func (s *search) leastCost() Usage {
	cost := s.cost(0, false)
	if len(s.warm) > 0 {
		cost.MemoryMiB = 0
	}
	return cost
}

func (s *search) excludes(n *node) Rule {
	if s.exclude == nil {
		return ""
	}
	return s.exclude(n.name)
}

// Place decides where r should run, and changes nothing. It prefers the room that related sessions
// have, then a warm VM, then the tenant's own and claimed nodes, then shared ones, and claims a node
// last. Among equals it takes the fullest node that fits, so that large sessions keep finding room.
func (c *Cluster) Place(r Request, exclude Exclude) (Placement, bool) {
	s := c.newSearch(r, exclude)
	if s.validate() != nil || !c.Affords(r.Tenant, s.leastCost()) {
		return Placement{}, false
	}
	n, cores := c.find(&s)
	if n == nil {
		return Placement{}, false
	}
	if vm := n.warmFor(&s.Request); vm != nil {
		return Placement{Node: n.name, CPUs: n.cpusOf(cores), Memory: slices.Clone(vm.memory), WarmVM: vm.id}, true
	}
	return Placement{Node: n.name, CPUs: n.cpusOf(cores), Memory: n.pickMemory(cores, r.MemoryMiB+n.overheadMiB)}, true
}

// CanJoin reports whether sessions related to r have room on some node. If not, and if it can
// claim no warm VM, r is placed like any other session of its tenant and size, whatever its pool and group.
func (c *Cluster) CanJoin(r Request) bool {
	r = r.withDefaults()
	return r.Group != "" && len(c.joinable[r.groupKey()]) > 0
}

func (c *Cluster) find(s *search) (*node, []int) {
	if s.Node != "" {
		return s.try(c.nodes[s.Node])
	}
	if s.Group != "" {
		if n, cores := s.bestGroup(c.joinable[s.groupKey()]); n != nil {
			return n, cores
		}
	}
	for _, vm := range s.warm {
		if n := vm.group.node; s.VCPUs <= n.own.freeThreads.at(s.Isolation) && n.warmFor(&s.Request) == vm {
			if n, cores := s.try(n); n != nil {
				return n, cores
			}
		}
	}
	for _, p := range s.partitions() {
		if p.Tenancy == Claimable && !s.mayClaim {
			continue
		}
		if n, cores := s.firstFit(c.partitions[p]); n != nil {
			return n, cores
		}
	}
	return nil, nil
}

// bestGroup returns the node on which joining a group takes the fewest fresh threads.
func (s *search) bestGroup(groups []*group) (best *node, cores []int) {
	fewest := math.MaxInt
	for _, g := range groups {
		fresh := g.freshThreads(s.VCPUs)
		if fresh >= fewest || len(s.warm) == 0 && s.MemoryMiB > g.node.own.freeMiB {
			continue
		}
		if n, picked := s.try(g.node); n != nil {
			best, cores, fewest = n, picked, fresh
		}
		if fewest == 0 {
			break
		}
	}
	return best, cores
}

func (s *search) firstFit(tree *node) (*node, []int) {
	for ; tree != nil && tree.subtree.mayFit(&s.Request, s.coreBudget); tree = tree.right {
		if n, cores := s.firstFit(tree.left); n != nil {
			return n, cores
		}
		if !tree.own.mayFit(&s.Request, s.coreBudget) {
			continue
		}
		if n, cores := s.try(tree); n != nil {
			return n, cores
		}
	}
	return nil, nil
}

// try returns n and the cores to use there, or nil if n is nil or refuses.
func (s *search) try(n *node) (*node, []int) {
	if n != nil {
		if cores, rule := s.fit(n); rule == "" {
			return n, cores
		}
	}
	return nil, nil
}

// fit returns the cores that the session would get on n, or the first rule that refuses it.
func (s *search) fit(n *node) ([]int, Rule) {
	if rule := n.bars(&s.Request); rule != "" {
		return nil, rule
	}
	if n.own.tooSmall(&s.Request) {
		return nil, RuleTooLarge
	}
	// A reservation is only worth naming if nothing else is in the way.
	excluded := s.excludes(n)
	if excluded != "" && excluded != RuleNodeReserved {
		return nil, excluded
	}
	p := newPicker(n, &s.Request)
	if vm := n.warmFor(&s.Request); vm != nil {
		p.home = vm.memory
	}
	idle, open := p.countThreads()
	switch {
	case idle < p.fresh:
		return nil, RuleCores
	case p.home == nil && s.MemoryMiB > n.own.freeMiB:
		return nil, RuleMemory
	case open < p.fresh:
		return nil, RuleCPUIsolation
	case n.unclaimed() && !s.mayClaim:
		return nil, RuleQuotaClaimedNodes
	case p.home == nil && s.warmOnly:
		return nil, RuleQuotaMemory
	}
	cores := p.pick(s.coreBudget)
	if cores == nil {
		return nil, RuleQuotaCores
	}
	if !n.own.leavesTurns(&s.Request, n.coreCost(p.group, s.Isolation, cores)) {
		// Fewer, wider cores may still keep to the bound.
		if cores = p.pick(min(s.coreBudget, n.own.coresToKeep)); s.Parks || cores == nil {
			return nil, RuleParked
		}
	}
	return cores, excluded
}
