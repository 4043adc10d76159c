package placement

import "math"

// Prospect is a node on which a session will fit once enough others have ended.
type Prospect struct {
	Node string
	// Cost is the quota that the session needs to run there.
	Cost Usage
}

// Closest returns the node that is nearest to fitting r, among those where r would fit if every
// session ended. If there is none, waiting cannot help r: its nodes or its quota have to change.
func (c *Cluster) Closest(r Request, exclude Exclude) (Prospect, bool) {
	quota := c.quota(r.Tenant)
	s := closestSearch{search: c.newSearch(r, exclude), shortfall: math.MaxInt}
	s.coreBudget = remaining(quota.Cores, 0)
	if _, ok := quota.Admits(r); !ok || s.validate() != nil {
		return Prospect{}, false
	}
	if r.Node == "" {
		for _, p := range s.partitions() {
			if p.Tenancy != Claimable || s.mayClaim {
				s.walk(c.partitions[p])
			}
		}
	} else if n := c.nodes[r.Node]; n != nil {
		s.consider(n)
	}
	return s.best, s.best.Node != ""
}

type closestSearch struct {
	search
	best      Prospect
	shortfall int // of best
}

// walk visits the emptiest nodes first, so they win ties.
func (s *closestSearch) walk(tree *node) {
	for ; tree != nil && s.mayImprove(&tree.subtree); tree = tree.left {
		s.walk(tree.right)
		s.consider(tree)
	}
}

func (s *closestSearch) mayImprove(o *offer) bool {
	return !o.tooSmall(&s.Request) && o.mayAfford(&s.Request, s.coreBudget) && o.shortfall(&s.Request) < s.shortfall
}

func (s *closestSearch) consider(n *node) {
	if !s.mayImprove(&n.own) || n.bars(&s.Request) != "" || (n.unclaimed() && !s.mayClaim) || s.excludes(n) != "" {
		return
	}
	if cores := n.coreCostWhenEmpty(&s.Request); cores <= s.coreBudget {
		s.best, s.shortfall = Prospect{n.name, s.cost(cores, n.unclaimed())}, n.own.shortfall(&s.Request)
	}
}

// shortfall is the larger of the shares of r's threads and memory that are not free yet, multiplied
// by both sizes to keep it whole.
func (o *offer) shortfall(r *Request) int {
	threads := r.VCPUs - o.freeThreads.at(r.Isolation)
	if r.Isolation == IsolateNode {
		threads = o.busyThreads
	}
	return max(threads*r.MemoryMiB, (r.MemoryMiB-o.freeMiB)*r.VCPUs, 0)
}

// coreCostWhenEmpty is the least that r, which is not too large, can cost here.
func (n *node) coreCostWhenEmpty(r *Request) int {
	switch r.Isolation {
	case IsolateCore:
		all := make([]int, len(n.cores))
		for i := range all {
			all[i] = i
		}
		return len(n.widestFirst(all, r.VCPUs))
	case IsolateCache:
		domains := make([]supply, len(n.caches))
		for i, domain := range n.caches {
			domains[i] = supply{domain.threads, domain.cores}
		}
		_, cost := cheapest(domains, r.VCPUs)
		return cost
	default:
		return len(n.cores)
	}
}
