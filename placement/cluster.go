package placement

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
)

// Cluster is the nodes, quotas and placed sessions of a fleet.
//
// It does no locking. SetNode, RemoveNode, SetQuota, DeleteQuota, Assign, Restore, Park, Wake,
// Retire, Release, Trial and Displace need it to themselves; the other methods change nothing and may run side by side.
type Cluster struct {
	nodes    map[string]*node
	sessions map[string]*session
	quotas   map[string]Quota
	usage    map[string]Usage

	// partitions indexes every node under what it serves, so a claimed node is with its tenant's own.
	partitions map[Partition]*node
	// joinable lists, by node name, the parts of each named group that have room.
	joinable map[groupKey][]*group
	// ready lists, by id, each pool's warm VMs that can be claimed.
	ready map[string][]*session
	warm  map[string]*session // every warm VM
}

// NewCluster returns a cluster without nodes.
func NewCluster() *Cluster {
	return &Cluster{
		nodes:      map[string]*node{},
		sessions:   map[string]*session{},
		quotas:     map[string]Quota{},
		usage:      map[string]Usage{},
		partitions: map[Partition]*node{},
		joinable:   map[groupKey][]*group{},
		ready:      map[string][]*session{},
		warm:       map[string]*session{},
	}
}

// SetNode adds a node, or updates one and keeps its sessions and its claim. It changes nothing if
// the new description would break either. Memory may shrink below what is in use.
func (c *Cluster) SetNode(spec Node) error {
	if err := c.setNode(spec); err != nil {
		return fmt.Errorf("cannot accept node %q: %w", spec.Name, err)
	}
	return nil
}

func (c *Cluster) setNode(spec Node) error {
	if err := spec.Validate(); err != nil {
		return err
	}
	n := newNode(spec)
	var costs []Usage
	var moved []*session
	if old := c.nodes[spec.Name]; old != nil {
		if old.partition != n.partition && (old.sessions > 0 || old.claimedBy != "") {
			return fmt.Errorf("it is in use in partition %s: remove it before it joins another", old.partition)
		}
		if old.claimedBy != "" && n.claimedBy != "" && n.claimedBy != old.claimedBy {
			return fmt.Errorf("it is claimed by tenant %s: remove it before it joins again", old.claimedBy)
		}
		n.claimedBy, n.runtime = cmp.Or(old.claimedBy, n.claimedBy), old.runtime
		for _, s := range old.members() {
			r := s.request()
			cores, err := n.checkCarriedOver(&r, s)
			if err != nil {
				return fmt.Errorf("session %s runs on it, and %w: stop the session first", s.id, err)
			}
			again, cost := n.add(&r, cores, s.memory)
			again.retired = s.retired
			moved, costs = append(moved, again), append(costs, cost)
		}
		c.RemoveNode(old.name)
	}
	c.nodes[n.name] = n
	c.index(n)
	if n.claimedBy != "" {
		c.charge(n.claimedBy, Usage{ClaimedNodes: 1})
	}
	for i, s := range moved {
		c.enter(s)
		c.charge(s.group.tenant, costs[i])
		c.indexGroup(s.group)
	}
	return nil
}

// SetRuntime names what a node runs its sessions with, for a Request's Runtimes. It ignores an unknown node.
func (c *Cluster) SetRuntime(name, runtime string) {
	if n := c.nodes[name]; n != nil {
		n.runtime = runtime
	}
}

// checkCarriedOver returns the cores of n that a session from the node's former shape runs on.
func (n *node) checkCarriedOver(r *Request, s *session) ([]int, error) {
	if s.parked() {
		return nil, nil
	}
	old := s.group.node
	cores, err := n.checkCPUs(r, old.cpusOf(s.cores))
	if err != nil {
		return nil, err
	}
	if !slices.EqualFunc(cores, s.cores, func(a, b int) bool { return slices.Equal(n.cores[a].cpus, old.cores[b].cpus) }) {
		return nil, errors.New("its CPUs now form different cores")
	}
	return cores, nil
}

// RemoveNode forgets a node, its claim and its sessions.
func (c *Cluster) RemoveNode(name string) {
	n := c.nodes[name]
	if n == nil {
		return
	}
	for _, s := range n.members() {
		c.Release(s.id)
	}
	c.setClaim(n, "")
	c.unindex(n)
	delete(c.nodes, name)
}

// Release frees what a session holds, except its tenant's claim on the node. It ignores a session
// that holds nothing.
func (c *Cluster) Release(session string) {
	s := c.sessions[session]
	if s == nil {
		return
	}
	n := s.group.node
	c.unlistWarm(s)
	c.charge(s.group.tenant, n.remove(s).negated())
	c.reindex(n)
	c.indexGroup(s.group)
	delete(c.sessions, session)
	delete(c.warm, session)
}

func (c *Cluster) enter(s *session) {
	if c.sessions[s.id] = s; s.group.warm {
		c.warm[s.id] = s
		c.listWarm(s)
	}
}

func (c *Cluster) setClaim(n *node, tenant string) {
	c.unindex(n)
	if n.claimedBy != "" {
		c.charge(n.claimedBy, Usage{ClaimedNodes: -1})
	}
	if n.claimedBy = tenant; tenant != "" {
		c.charge(tenant, Usage{ClaimedNodes: 1})
	}
	c.index(n)
}

// Capacity is what a node offers and has left.
type Capacity struct {
	// Cores leaves out the reserved cores. FreeCores also leaves out those that a session runs on or
	// that its isolation keeps idle.
	Cores, FreeCores         int
	MemoryMiB, FreeMemoryMiB int
	// Sessions counts warm VMs too.
	Sessions  int
	ClaimedBy string
}

// Capacity describes a node, if the cluster has it.
func (c *Cluster) Capacity(node string) (Capacity, bool) {
	n := c.nodes[node]
	if n == nil {
		return Capacity{}, false
	}
	free := len(n.cores)
	for _, g := range n.groups {
		free -= g.heldCores
	}
	return Capacity{
		Cores: len(n.cores), FreeCores: free,
		MemoryMiB: n.memoryMiB, FreeMemoryMiB: n.freeMiB(),
		Sessions: n.sessions, ClaimedBy: n.claimedBy,
	}, true
}

// CoresByPool divides the cores of a node that are not free among the pools that hold them.
func (c *Cluster) CoresByPool(node string) map[string]uint32 {
	held := map[string]uint32{}
	if n := c.nodes[node]; n != nil {
		for _, g := range n.groups {
			held[g.pool] += uint32(g.heldCores)
		}
	}
	return held
}

// IsShared reports whether tenants compete for a node.
func (c *Cluster) IsShared(node string) bool {
	n := c.nodes[node]
	return n != nil && n.partition.Tenancy == Shared
}
