package placement

import "slices"

// Trial makes changes that do not last.
type Trial struct {
	cluster *Cluster
	undo    []func()
}

// Trial calls fn, during which the cluster's answers take the trial's changes into account, and then
// undoes them and their claims. Fn must not change the cluster by any other means.
func (c *Cluster) Trial(fn func(*Trial)) {
	t := &Trial{cluster: c}
	defer func() {
		for _, undo := range slices.Backward(t.undo) {
			undo()
		}
	}()
	fn(t)
}

// Assign is [Cluster.Assign] until the trial ends.
func (t *Trial) Assign(r Request, p Placement) error {
	c := t.cluster
	n, claimed := c.nodes[p.Node], c.sessions[p.WarmVM]
	claims := n != nil && n.unclaimed()
	if err := c.Assign(r, p); err != nil {
		return err
	}
	id := r.Session
	t.undo = append(t.undo, func() {
		c.Release(id)
		if claims {
			c.setClaim(n, "")
		}
		c.putBack(claimed)
	})
	return nil
}

// Wake is [Cluster.Wake] until the trial ends.
func (t *Trial) Wake(session string, cpus []int) error {
	err := t.cluster.Wake(session, cpus)
	if err == nil {
		t.undo = append(t.undo, func() { t.cluster.Park(session) })
	}
	return err
}

// Keep counts memory against a tenant's quota until the trial ends.
func (t *Trial) Keep(tenant string, mib int) {
	t.cluster.charge(tenant, Usage{MemoryMiB: mib})
	t.undo = append(t.undo, func() { t.cluster.charge(tenant, Usage{MemoryMiB: -mib}) })
}

// putBack undoes the release of s, which may be nil.
func (c *Cluster) putBack(s *session) {
	if s == nil {
		return
	}
	_ = c.Restore(s.request(), s.placement()) // The cluster is as it was when it held s.
	if s.retired {
		c.Retire(s.id)
	}
}
