package placement

import (
	"cmp"
	"math"
	"slices"
)

// Each partition's nodes form a treap in best-fit order: fewest free threads, then least free
// memory, then name. Every subtree knows the best that its nodes offer, so a search skips the
// subtrees that cannot help and takes logarithmic time. No answer depends on the shape of the tree.

// entry is a node's place in its partition's tree. It is stale from a change to the node until reindex.
type entry struct {
	left, right *node
	subtree     offer
	own         offer
	priority    uint64
}

// offer is what a node has for a session with no relatives on it. For a subtree, each figure is the
// most favourable of any of its nodes.
type offer struct {
	freeThreads byIsolation
	freeMiB     int // for a guest, after the overhead
	busyThreads int
	turns       int // how many more sessions that park it takes
	coresToKeep int // how many more cores may go to sessions that never park

	// The rest describe the node when it is empty.
	threads    int
	mib        int
	widestCore int
	leastCores byIsolation // that any session counts against its quota
}

type byIsolation struct{ core, cache, node int }

func (b *byIsolation) at(isolation Isolation) int {
	switch isolation {
	case IsolateCore:
		return b.core
	case IsolateCache:
		return b.cache
	default:
		return b.node
	}
}

func (n *node) offer() offer {
	o := offer{
		freeMiB:     n.freeMiB() - n.overheadMiB,
		turns:       n.turns(),
		coresToKeep: n.coresToKeep(),
		threads:     len(n.threads),
		mib:         n.memoryMiB - n.overheadMiB,
		widestCore:  1,
		leastCores:  byIsolation{core: 1, cache: math.MaxInt, node: len(n.cores)},
	}
	for i := range n.cores {
		c := &n.cores[i]
		o.widestCore = max(o.widestCore, len(c.cpus))
		o.leastCores.cache = min(o.leastCores.cache, n.caches[c.cache].cores)
		if !n.isOpen(c, nil, IsolateCore) {
			o.busyThreads += len(c.cpus)
		} else if n.caches[c.cache].busy == 0 {
			o.freeThreads.cache += len(c.cpus)
		}
	}
	o.freeThreads.core = o.threads - o.busyThreads
	if o.busyThreads == 0 {
		o.freeThreads.node = o.threads
	}
	return o
}

func (o *offer) include(p *offer) {
	o.freeThreads.core = max(o.freeThreads.core, p.freeThreads.core)
	o.freeThreads.cache = max(o.freeThreads.cache, p.freeThreads.cache)
	o.freeThreads.node = max(o.freeThreads.node, p.freeThreads.node)
	o.freeMiB = max(o.freeMiB, p.freeMiB)
	o.turns = max(o.turns, p.turns)
	o.coresToKeep = max(o.coresToKeep, p.coresToKeep)
	o.busyThreads = min(o.busyThreads, p.busyThreads)
	o.threads = max(o.threads, p.threads)
	o.mib = max(o.mib, p.mib)
	o.widestCore = max(o.widestCore, p.widestCore)
	o.leastCores.cache = min(o.leastCores.cache, p.leastCores.cache)
	o.leastCores.node = min(o.leastCores.node, p.leastCores.node)
}

// mayFit is false only if r does not fit now.
func (o *offer) mayFit(r *Request, coreBudget int) bool {
	return r.VCPUs <= o.freeThreads.at(r.Isolation) && r.MemoryMiB <= o.freeMiB && o.mayAfford(r, coreBudget) && o.leavesTurns(r, 1)
}

func (o *offer) mayAfford(r *Request, coreBudget int) bool {
	return max(o.leastCores.at(r.Isolation), divideUp(r.VCPUs, o.widestCore)) <= coreBudget
}

func (o *offer) tooSmall(r *Request) bool { return r.VCPUs > o.threads || r.MemoryMiB > o.mib }

// index files a node under what it now serves and offers.
func (c *Cluster) index(n *node) {
	n.entry = entry{own: n.offer(), priority: scramble(n.name)}
	before, after := split(c.partitions[n.serves()], n)
	c.partitions[n.serves()] = join(join(before, n.summarise()), after)
}

// reindex follows a change to what a node offers, but not to what it serves. As a node fills up it mostly
// keeps its place in the order, and then only the summaries above it change.
func (c *Cluster) reindex(n *node) {
	if !refresh(c.partitions[n.serves()], n, nil, nil) {
		c.unindex(n)
		c.index(n)
	}
}

// refresh updates n's entry where it is, in a tree that lies between two nodes, unless n has to move.
func refresh(tree, n, previous, next *node) (kept bool) {
	switch {
	case tree == n:
		for at := n.left; at != nil; at = at.right {
			previous = at
		}
		for at := n.right; at != nil; at = at.left {
			next = at
		}
		was := n.own
		n.own = n.offer()
		if kept = (previous == nil || previous.before(n)) && (next == nil || n.before(next)); !kept {
			n.own = was
		}
	case n.before(tree):
		kept = refresh(tree.left, n, previous, tree)
	default:
		kept = refresh(tree.right, n, tree, next)
	}
	if kept {
		tree.summarise()
	}
	return kept
}

func (c *Cluster) unindex(n *node) {
	if root := cut(c.partitions[n.serves()], n); root != nil {
		c.partitions[n.serves()] = root
	} else {
		delete(c.partitions, n.serves())
	}
}

// indexGroup lists a group as joinable exactly if it has room.
func (c *Cluster) indexGroup(g *group) {
	if g.name == "" {
		return
	}
	list := c.joinable[g.groupKey]
	at, listed := slices.BinarySearchFunc(list, g, func(a, b *group) int { return cmp.Compare(a.node.name, b.node.name) })
	listed = listed && list[at] == g // A parked session's group has the same key.
	switch {
	case listed == g.hasRoom():
	case !listed:
		c.joinable[g.groupKey] = slices.Insert(list, at, g)
	case len(list) > 1:
		c.joinable[g.groupKey] = slices.Delete(list, at, at+1)
	default:
		delete(c.joinable, g.groupKey)
	}
}

func (n *node) before(m *node) bool {
	if a, b := n.own.freeThreads.core, m.own.freeThreads.core; a != b {
		return a < b
	}
	if a, b := n.own.freeMiB, m.own.freeMiB; a != b {
		return a < b
	}
	return n.name < m.name
}

func (n *node) summarise() *node {
	n.subtree = n.own
	if n.left != nil {
		n.subtree.include(&n.left.subtree)
	}
	if n.right != nil {
		n.subtree.include(&n.right.subtree)
	}
	return n
}

func split(tree, at *node) (before, after *node) {
	switch {
	case tree == nil:
		return nil, nil
	case tree.before(at):
		tree.right, after = split(tree.right, at)
		return tree.summarise(), after
	default:
		before, tree.left = split(tree.left, at)
		return before, tree.summarise()
	}
}

func join(before, after *node) *node {
	switch {
	case before == nil || after == nil:
		return cmp.Or(before, after)
	case before.priority > after.priority:
		before.right = join(before.right, after)
		return before.summarise()
	default:
		after.left = join(before, after.left)
		return after.summarise()
	}
}

func cut(tree, n *node) *node {
	switch {
	case tree == n:
		return join(n.left, n.right)
	case n.before(tree):
		tree.left = cut(tree.left, n)
	default:
		tree.right = cut(tree.right, n)
	}
	return tree.summarise()
}

// scramble stands in for a treap's random priority: names in sequence must not give numbers in sequence.
func scramble(name string) uint64 {
	const odd = 0x9e3779b97f4a7c15 // 2^64 divided by the golden ratio
	var h uint64
	for i := range len(name) {
		h = (h ^ uint64(name[i])) * odd
		h ^= h >> 32
	}
	return h * odd
}
