package placement_test

import (
	"testing"

	"github.com/bulkhead-fleet/bulkhead/placement"
)

func TestALoweredQuotaBarsTheNodeWithAWarmVMToo(t *testing.T) {
	c := placement.NewCluster()
	for _, name := range []string{"a", "b"} {
		must(t, c.SetNode(placement.Node{
			Name: name, Partition: placement.Partition{Sensitivity: "internal", Tenancy: "shared"},
			CPUs: []placement.CPU{{ID: 0}, {ID: 1, Core: 1}}, Memory: []placement.Memory{{MiB: 1024}},
		}))
	}
	add := func(r placement.Request) {
		where, _ := c.Place(r, nil)
		must(t, c.Assign(r, where))
	}
	running := placement.Request{Session: "running", Tenant: "acme", Pool: "acme/a", Sensitivity: "internal", Isolation: "core", VCPUs: 1, MemoryMiB: 64, Overcommit: 1}
	vm, waiting := running, running
	vm.Session, vm.Warm, waiting.Session = "vm", true, "waiting"
	add(running)
	add(vm)
	same(t, "parked", c.Park(vm.Session), true)
	quota := placement.NoQuota
	quota.MemoryMiB = 32
	c.SetQuota("acme", quota)

	same(t, "the explanation", c.Explain(waiting, nil), placement.Explanation{Nodes: 2, Obstacles: []placement.Obstacle{{Rule: placement.RuleQuotaMemory, Nodes: 2}}})
}
