package placement_test

import (
	"cmp"

	"pgregory.net/rapid"

	"github.com/bulkhead-fleet/bulkhead/placement"
)

var tenants = []string{"acme", "bolt"}

func oneOf[T any](t *rapid.T, label string, values ...T) T {
	return rapid.SampledFrom(values).Draw(t, label)
}

func between(t *rapid.T, label string, lo, hi int) int { return rapid.IntRange(lo, hi).Draw(t, label) }

// drawSensitivity favours one value, or few sessions would meet on a node.
func drawSensitivity(t *rapid.T) placement.Sensitivity {
	if between(t, "unusual", 0, 7) < 7 {
		return placement.Internal
	}
	return oneOf(t, "sensitivity", placement.Restricted, placement.Public, placement.Confidential)
}

func drawPartition(t *rapid.T) placement.Partition {
	p := placement.Partition{Sensitivity: drawSensitivity(t), Tenancy: oneOf(t, "tenancy", "shared", "claimable", "shared", "acme", "bolt")}
	if p.Tenancy == "shared" && (p.Sensitivity == placement.Restricted || p.Sensitivity == placement.Confidential) {
		p.Tenancy = "claimable"
	}
	return p
}

// drawNode numbers siblings far apart, as x86 does. Cache domains and NUMA nodes need not nest, and a
// NUMA node may lack cores or memory.
func drawNode(t *rapid.T, name string, partition placement.Partition) placement.Node {
	n := placement.Node{Name: name, Partition: partition, OverheadMiB: oneOf(t, "overhead", 0, 1)}
	cores, smt := oneOf(t, "cores", 6, 4, 7, 2, 1), oneOf(t, "smt", 2, 0, 1, 4)
	cache, numa := 0, 0
	for core := range cores {
		if core > 0 && between(t, "new cache", 0, 2) == 2 {
			cache = core
		}
		if core > 0 && between(t, "new numa", 0, 3) == 3 {
			numa++
		}
		for thread := range cmp.Or(smt, oneOf(t, "hybrid", 1, 2, 4)) {
			n.CPUs = append(n.CPUs, placement.CPU{ID: thread*8 + core, Core: core, Cache: cache, NUMA: numa})
		}
	}
	for range oneOf(t, "reserved", 0, 0, 1, 2) {
		n.Reserved = append(n.Reserved, oneOf(t, "thread", n.CPUs...).ID)
	}
	n.Memory, n.ParkedPerCore = drawMemory(t), oneOf(t, "parked per core", 1, 0, 2)
	return n
}

func drawMemory(t *rapid.T) (memory []placement.Memory) {
	for numa := range between(t, "banks", 1, 3) {
		memory = append(memory, placement.Memory{NUMA: numa, MiB: oneOf(t, "mib", 32, 12, 6, 0)})
	}
	return memory
}

func drawQuota(t *rapid.T) placement.Quota {
	limit := func(label string, most int) int {
		if between(t, "limited", 0, 2) == 2 {
			return most - between(t, label, 0, most)
		}
		return placement.Unlimited
	}
	return placement.Quota{
		Sessions: limit("sessions", 12), VCPUs: limit("vcpus", 24), Cores: oneOf(t, "cores", 5, -1, 3, 8, 2, 1, 0),
		MemoryMiB: limit("memory", 48), ClaimedNodes: limit("claims", 1),
	}
}

func drawRequest(t *rapid.T, session string) placement.Request {
	tenant := oneOf(t, "tenant", tenants...)
	r := placement.Request{
		Session: session, Tenant: tenant, Pool: tenant + oneOf(t, "pool", "/a", "/b"),
		Group:       oneOf(t, "group", "g", "", "h"),
		Sensitivity: drawSensitivity(t),
		Isolation:   oneOf(t, "isolation", placement.IsolateCore, placement.IsolateCache, placement.IsolateCore, placement.IsolateCore, placement.IsolateNode),
		VCPUs:       oneOf(t, "vcpus", 1, 3, 2, 1, 4, 5, 9),
		MemoryMiB:   oneOf(t, "mib", 1, 2, 1, 5, 14),
		Overcommit:  between(t, "overcommit", 1, 3),
	}
	r.Parks = r.Isolation == placement.IsolateCore && rapid.Bool().Draw(t, "parks")
	return r
}
