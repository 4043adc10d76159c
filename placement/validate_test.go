package placement_test

import (
	"math"
	"strings"
	"sync"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/placement"
)

func TestAbsurdNodesAreRefused(t *testing.T) {
	for want, spoil := range map[string]func(*placement.Node){
		"no name":                          func(n *placement.Node) { n.Name = "" },
		"use public, internal":             func(n *placement.Node) { n.Partition.Sensitivity = "Internal" },
		"missing tenancy":                  func(n *placement.Node) { n.Partition.Tenancy = "" },
		"use claimable or a tenant's":      func(n *placement.Node) { n.Partition.Sensitivity = placement.Confidential },
		"cannot be claimed":                func(n *placement.Node) { n.ClaimedBy = "acme" },
		"no CPUs":                          func(n *placement.Node) { n.CPUs = nil },
		"more than 8192 CPUs":              func(n *placement.Node) { n.CPUs = make([]placement.CPU, 8193) },
		"CPU 0 is listed twice":            func(n *placement.Node) { n.CPUs = append(n.CPUs, n.CPUs[0]) },
		"in two cache domains":             func(n *placement.Node) { n.CPUs[1].Cache = 1 },
		"CPU -1 ":                          func(n *placement.Node) { n.CPUs[0].ID = -1 },
		"NUMA node 5000) is out of range":  func(n *placement.Node) { n.CPUs[0].NUMA = 5000 },
		"reserved CPU -2":                  func(n *placement.Node) { n.Reserved = []int{-2} },
		"no memory":                        func(n *placement.Node) { n.Memory = nil },
		"NUMA node 0 is listed twice":      func(n *placement.Node) { n.Memory[1].NUMA = 0 },
		"-1 MiB on NUMA node 0":            func(n *placement.Node) { n.Memory[0].MiB = -1 },
		"on NUMA node 1 is out of range":   func(n *placement.Node) { n.Memory[1].MiB = math.MaxInt },
		"overhead of -64 MiB is out of ra": func(n *placement.Node) { n.OverheadMiB = -64 },
	} {
		n, c := machine{cores: 2, smt: 2, caches: 1, numa: 2, mib: 1000}.node("n"), placement.NewCluster()
		spoil(&n)
		if err := c.SetNode(n); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		if _, ok := c.Capacity(n.Name); ok {
			t.Errorf("%s: the node was added", want)
		}
	}
}

func TestInvalidRequestsAreNeverPlaced(t *testing.T) {
	c := placement.NewCluster()
	must(t, c.SetNode(machine{cores: 2, smt: 2, caches: 1, numa: 1, mib: 1000}.node("n")))
	valid := placement.Request{Session: "s", Tenant: "acme", Sensitivity: placement.Internal, VCPUs: 1, MemoryMiB: 1}
	p, _ := c.Place(valid, nil)
	for name, spoil := range map[string]func(*placement.Request){
		"no tenant":              func(r *placement.Request) { r.Tenant = "" },
		"tenant named a tenancy": func(r *placement.Request) { r.Tenant = placement.Shared },
		"no vCPUs":               func(r *placement.Request) { r.VCPUs = 0 },
		"negative memory":        func(r *placement.Request) { r.MemoryMiB = -1 },
		"negative overcommit":    func(r *placement.Request) { r.Overcommit = -1 },
		"unknown isolation":      func(r *placement.Request) { r.Isolation = "socket" },
		"no sensitivity":         func(r *placement.Request) { r.Sensitivity = "" },
	} {
		r := valid
		spoil(&r)
		_, placed := c.Place(r, nil)
		_, hopeful := c.Closest(r, nil)
		if placed || hopeful || c.Assign(r, p) == nil || c.Restore(r, p) == nil {
			t.Errorf("%s: accepted", name)
		}
		same(t, name, c.Explain(r, nil).Obstacles, []placement.Obstacle{{Rule: placement.RuleInvalidRequest}})
	}
	must(t, c.Assign(valid, p))
}

func TestAdmits(t *testing.T) {
	r := placement.Request{VCPUs: 2, MemoryMiB: 128}
	for quota, want := range map[placement.Quota]placement.Rule{
		placement.NoQuota: "",
		{Sessions: 1, VCPUs: 2, Cores: 1, MemoryMiB: 128}:  "",
		{Sessions: 0, VCPUs: 2, Cores: 1, MemoryMiB: 128}:  placement.RuleQuotaSessions,
		{Sessions: -2, VCPUs: 2, Cores: 1, MemoryMiB: 128}: placement.RuleQuotaSessions,
		{Sessions: 1, VCPUs: 1, Cores: 1, MemoryMiB: 128}:  placement.RuleQuotaVCPUs,
		{Sessions: 1, VCPUs: 2, Cores: 0, MemoryMiB: 128}:  placement.RuleQuotaCores,
		{Sessions: 1, VCPUs: 2, Cores: 1, MemoryMiB: 127}:  placement.RuleQuotaMemory,
	} {
		if rule, ok := quota.Admits(r); rule != want || ok != (want == "") {
			t.Errorf("%+v: got %q and %v, want %q", quota, rule, ok, want)
		}
	}
}

// The race detector fails this test if a reader writes.
func TestReadersMayRunSideBySide(t *testing.T) {
	f := newFleet(t, 10)
	f.fill(t, 60)
	var readers sync.WaitGroup
	for range 200 {
		r := f.request()
		r.Group = "g1"
		readers.Go(func() {
			p, ok := f.Place(r, nil)
			_, hopeful := f.Closest(r, nil)
			_, known := f.Capacity(p.Node)
			if !ok || !hopeful || !known || !f.Explain(r, nil).Fits || !f.Affords(r.Tenant, f.Cost(r, p)) {
				t.Errorf("%+v does not fit", r)
			}
		})
	}
	readers.Wait()
}
