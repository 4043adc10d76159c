package placement

import (
	"cmp"
	"maps"
	"slices"
)

// Displace runs a trial as if there were no warm VMs, and returns those that have no room left after
// it. It keeps a ready one before one that boots, and leaves out those that are retired. A retired one
// on an excluded node may never go, so it stays in the way. If there are no warm VMs, fn is not called.
func (c *Cluster) Displace(exclude Exclude, fn func(*Trial)) (displaced []string) {
	vms := slices.DeleteFunc(slices.Collect(maps.Values(c.warm)), func(vm *session) bool {
		return vm.retired && exclude != nil && exclude(vm.group.node.name) != ""
	})
	if len(vms) == 0 {
		return nil
	}
	c.Trial(func(t *Trial) {
		t.setAside(vms)
		before := len(t.undo)
		if fn(t); len(t.undo) == before {
			return
		}
		slices.SortFunc(vms, func(a, b *session) int { return cmp.Or(len(a.cores)-len(b.cores), cmp.Compare(a.id, b.id)) })
		for _, vm := range vms {
			if !vm.retired && !t.readmit(vm) {
				displaced = append(displaced, vm.id)
			}
		}
	})
	return displaced
}

// setAside takes away warm VMs, which include all that are ready. There may be thousands, and a stop
// waits for this, so those without cores are not released: only their memory is, node by node.
func (t *Trial) setAside(vms []*session) {
	c := t.cluster
	ready, readyOn, parkedOn := c.ready, map[*node][]*session{}, map[*node][]*session{}
	for _, vm := range vms {
		if n := vm.group.node; vm.parked() {
			readyOn[n], parkedOn[n] = n.ready, append(parkedOn[n], vm)
		} else {
			c.Release(vm.id)
			t.undo = append(t.undo, func() { c.putBack(vm) })
		}
	}
	shift := func(sign int, ready map[string][]*session, readyOn map[*node][]*session) {
		c.ready = ready
		for n, vms := range parkedOn {
			c.unindex(n)
			for _, vm := range vms {
				c.countMemory(vm, sign)
			}
			n.ready = readyOn[n]
			c.index(n)
		}
	}
	shift(-1, map[string][]*session{}, nil)
	t.undo = append(t.undo, func() { shift(+1, ready, readyOn) })
}

// countMemory leaves the node's entry in the index out of date.
func (c *Cluster) countMemory(vm *session, sign int) {
	vm.group.node.useMemory(vm.memory, sign)
	c.charge(vm.group.tenant, Usage{MemoryMiB: sign * vm.mib})
}

// readmit gives a VM that was set aside its place again, if that is still free.
func (t *Trial) readmit(vm *session) bool {
	c, n, tenant := t.cluster, vm.group.node, vm.group.tenant
	mib := 0
	for _, m := range vm.memory {
		if mib += m.MiB; m.MiB > n.freeMiBOn(m.NUMA) {
			return false
		}
	}
	if mib > n.freeMiB() || vm.mib > remaining(c.quota(tenant).MemoryMiB, c.usage[tenant].MemoryMiB) {
		return false
	}
	if vm.parked() {
		c.countMemory(vm, +1)
		t.undo = append(t.undo, func() { c.countMemory(vm, -1) })
		return true
	}
	r := vm.request()
	if _, err := n.checkCPUs(&r, n.cpusOf(vm.cores)); err != nil || n.coreCost(nil, r.Isolation, vm.cores) > c.CoresLeft(tenant) {
		return false
	}
	c.putBack(vm)
	t.undo = append(t.undo, func() { c.Release(vm.id) })
	return true
}
