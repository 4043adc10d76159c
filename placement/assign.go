package placement

import (
	"errors"
	"fmt"
	"slices"
)

// Assign records a placement, and claims its node if that is claimable. The placement is untrusted:
// unless it keeps to the partition, the isolation of every session involved, the size of r, the
// node's free memory and the tenant's quota, Assign changes nothing and says why.
func (c *Cluster) Assign(r Request, p Placement) error {
	return c.record(r, p, true)
}

// Restore is Assign for a session that already runs, as in a snapshot. It ignores the quota and the
// node's memory and overhead, which may all have changed since, and the warm VM that the session once
// claimed. Without CPUs the session is parked. The order of calls does not matter.
func (c *Cluster) Restore(r Request, p Placement) error {
	return c.record(r, p, false)
}

func (c *Cluster) record(r Request, p Placement, isNew bool) error {
	r = r.withDefaults()
	cores, err := c.check(&r, p)
	if err == nil && isNew {
		err = c.checkBudget(&r, p, cores)
	}
	if err != nil {
		return fmt.Errorf("cannot place session %q on node %q: %w", r.Session, p.Node, err)
	}
	if isNew && p.WarmVM != "" {
		c.Release(p.WarmVM)
	}
	n := c.nodes[p.Node]
	if n.unclaimed() {
		c.setClaim(n, r.Tenant)
	}
	s, cost := n.add(&r, cores, p.Memory)
	c.reindex(n)
	c.indexGroup(s.group)
	c.enter(s)
	c.charge(r.Tenant, cost)
	return nil
}

// check enforces what holds for as long as a session runs, and returns the placement's cores.
func (c *Cluster) check(r *Request, p Placement) ([]int, error) {
	if err := r.validate(); err != nil {
		return nil, err
	}
	if r.Session == "" {
		return nil, errors.New("the session has no id")
	}
	if s := c.sessions[r.Session]; s != nil {
		return nil, fmt.Errorf("it is already placed on node %s", s.group.node.name)
	}
	n := c.nodes[p.Node]
	if n == nil {
		return nil, errors.New("there is no such node")
	}
	mib, err := sumMemory(p.Memory)
	if err != nil {
		return nil, err
	}
	if mib < r.MemoryMiB {
		return nil, fmt.Errorf("%d MiB cannot hold a guest of %d MiB", mib, r.MemoryMiB)
	}
	return n.checkCPUs(r, p.CPUs)
}

// checkCPUs enforces the package's two promises, and returns the cores of the cpuset.
func (n *node) checkCPUs(r *Request, cpus []int) ([]int, error) {
	if rule := n.bars(r); rule != "" {
		return nil, errors.New(rule.Describe())
	}
	if len(cpus) == 0 && (r.Parks || r.Warm) {
		return nil, nil
	}
	cores, err := n.coresOf(cpus)
	if err != nil {
		return nil, err
	}
	if len(cpus) < r.VCPUs {
		return nil, fmt.Errorf("%d threads cannot run %d vCPUs", len(cpus), r.VCPUs)
	}
	own := n.groupOf(r)
	for i := range n.cores {
		theirs := &n.cores[i]
		if theirs.owner == nil || theirs.owner == own {
			continue
		}
		either := func(level Isolation) bool { return r.Isolation == level || theirs.owner.isolation == level }
		sameCache := func(ours int) bool { return n.cores[ours].cache == theirs.cache }
		switch {
		case slices.Contains(cores, i):
			return nil, fmt.Errorf("core %d belongs to an unrelated session", theirs.cpus[0])
		case either(IsolateNode):
			return nil, errors.New("node isolation forbids sharing the node with an unrelated session")
		case either(IsolateCache) && slices.ContainsFunc(cores, sameCache):
			return nil, fmt.Errorf("cache isolation forbids sharing a cache with the unrelated session on core %d", theirs.cpus[0])
		}
	}
	if own != nil && newSeating(own).seat(r.VCPUs, cores) < r.VCPUs {
		return nil, fmt.Errorf("the group's cores would exceed an overcommit of %d", r.Overcommit)
	}
	return cores, nil
}

// checkBudget enforces what holds only at the moment of placing, for a placement that passed check.
func (c *Cluster) checkBudget(r *Request, p Placement, cores []int) (err error) {
	n := c.nodes[p.Node]
	if len(cores) == 0 {
		return errors.New("it is given no cores")
	}
	if p.WarmVM != "" {
		err = n.checkClaim(r, p)
	} else {
		err = n.checkMemory(r, p.Memory)
	}
	if err != nil {
		return err
	}
	cost := c.Cost(*r, p)
	if !n.own.leavesTurns(r, cost.Cores) {
		return errors.New(RuleParked.Describe())
	}
	if broken := c.quota(r.Tenant).exceeded(c.usage[r.Tenant], cost); len(broken) > 0 {
		return errors.New(broken[0].Describe())
	}
	return nil
}

func (n *node) checkMemory(r *Request, memory []Memory) error {
	mib := 0
	for _, m := range memory {
		if n.bank(m.NUMA) == nil || m.MiB > n.freeMiBOn(m.NUMA) {
			return fmt.Errorf("NUMA node %d does not have %d MiB free", m.NUMA, m.MiB)
		}
		mib += m.MiB
	}
	if need := r.MemoryMiB + n.overheadMiB; mib != need {
		return fmt.Errorf("it is given %d MiB, but its guest and the node's overhead make %d MiB", mib, need)
	}
	if mib > n.freeMiB() {
		return fmt.Errorf("the node does not have %d MiB free", mib)
	}
	return nil
}
