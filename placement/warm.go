package placement

import (
	"cmp"
	"fmt"
	"slices"
)

// WarmFor names a warm VM that r could claim if its node had cores for it, or returns "".
func (c *Cluster) WarmFor(r Request) string {
	for _, vm := range c.ready[r.Pool] {
		if vm.suits(&r) {
			return vm.id
		}
	}
	return ""
}

// Retire keeps a warm VM from being claimed. It holds what it did until it is released.
func (c *Cluster) Retire(vm string) {
	if s := c.sessions[vm]; s != nil && s.group.warm {
		c.unlistWarm(s)
		s.retired = true
	}
}

func (s *session) ready() bool { return s.group.warm && s.parked() && !s.retired }

func (s *session) suits(r *Request) bool {
	return !r.Warm && s.group.pool == r.Pool && s.group.tenant == r.Tenant && s.vcpus == r.VCPUs && s.mib == r.MemoryMiB
}

// warmFor returns the warm VM that r would claim here, or nil.
func (n *node) warmFor(r *Request) *session {
	for _, vm := range n.ready {
		if vm.suits(r) {
			return vm
		}
	}
	return nil
}

func (n *node) checkClaim(r *Request, p Placement) error {
	at, ok := slices.BinarySearchFunc(n.ready, p.WarmVM, byID)
	if !ok || !n.ready[at].suits(r) {
		return fmt.Errorf("it has no warm VM %q ready for this pool and size", p.WarmVM)
	}
	if !slices.Equal(n.ready[at].memory, p.Memory) {
		return fmt.Errorf("it is given other memory than warm VM %s has", p.WarmVM)
	}
	return nil
}

func byID(s *session, id string) int { return cmp.Compare(s.id, id) }

// listWarm and unlistWarm ignore anything but a warm VM that is ready.
func (c *Cluster) listWarm(s *session) {
	if !s.ready() {
		return
	}
	insert := func(list []*session) []*session {
		at, _ := slices.BinarySearchFunc(list, s.id, byID)
		return slices.Insert(list, at, s)
	}
	n, pool := s.group.node, s.group.pool
	n.ready, c.ready[pool] = insert(n.ready), insert(c.ready[pool])
}

func (c *Cluster) unlistWarm(s *session) {
	if !s.ready() {
		return
	}
	n, pool := s.group.node, s.group.pool
	n.ready, c.ready[pool] = without(n.ready, s), without(c.ready[pool], s)
	if len(c.ready[pool]) == 0 {
		delete(c.ready, pool)
	}
}
