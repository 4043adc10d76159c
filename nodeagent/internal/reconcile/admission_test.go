package reconcile

import (
	"slices"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/placement"
)

// testNode has three cores of two threads: 0 and 3, which are reserved; 1 and 4; 2 and 5.
func testNode(tenancy string) placement.Node {
	node := placement.Node{
		Name: "n", Partition: placement.Partition{Sensitivity: placement.Internal, Tenancy: tenancy},
		Reserved: []int{0}, Memory: []placement.Memory{{MiB: 1024}},
	}
	for id := range 6 {
		node.CPUs = append(node.CPUs, placement.CPU{ID: id, Core: id % 3})
	}
	return node
}

func onCPUs(session, tenant string, cpus ...int) admitted {
	return admitted{
		placement.Request{Session: session, Tenant: tenant, Pool: tenant + "/p", Sensitivity: placement.Internal, VCPUs: 1, MemoryMiB: 128},
		placement.Placement{Node: "n", CPUs: cpus, Memory: []placement.Memory{{MiB: 128}}},
	}
}

func admitting(t *testing.T, node placement.Node, dir string, sessions ...admitted) *admission {
	t.Helper()
	a, err := newAdmission(node, records{dir})
	if err != nil {
		t.Fatal(err)
	}
	for _, s := range sessions {
		if err := a.admit(s.request, s.place); err != nil {
			t.Fatal(err)
		}
	}
	return a
}

func TestTheNodeRefusesAFalsePlacement(t *testing.T) {
	restricted, elsewhere := onCPUs("b", "acme", 2, 5), onCPUs("b", "acme", 2, 5)
	restricted.request.Sensitivity, elsewhere.place.Node = placement.Restricted, "other"
	a := admitting(t, testNode("acme"), t.TempDir(), onCPUs("a", "acme", 1, 4))
	for name, s := range map[string]admitted{
		"a stranger's core":   onCPUs("b", "acme", 1, 4),
		"half a core":         onCPUs("b", "acme", 2),
		"the reserved core":   onCPUs("b", "acme", 0, 3),
		"a CPU that is not":   onCPUs("b", "acme", 9),
		"another tenant":      onCPUs("b", "globex", 2, 5),
		"another sensitivity": restricted,
		"another node":        elsewhere,
	} {
		if a.admit(s.request, s.place) == nil {
			t.Fatalf("the node accepted %s", name)
		}
	}
	a.release("a")
	if s := onCPUs("b", "acme", 1, 4); a.admit(s.request, s.place) != nil {
		t.Error("the node refused a core that was released")
	}
}

func TestAClaimOutlastsTheAgent(t *testing.T) {
	dir := t.TempDir()
	admitting(t, testNode(placement.Claimable), dir, onCPUs("a", "acme", 1, 4))
	a := admitting(t, testNode(placement.Claimable), dir)
	if s := onCPUs("b", "globex", 2, 5); a.admit(s.request, s.place) == nil {
		t.Error("the restarted node accepted a second tenant")
	}
}

func TestLosingAThreadUnseatsOnlyItsOwnSession(t *testing.T) {
	node := testNode(placement.Shared)
	a := admitting(t, node, t.TempDir(), onCPUs("a", "acme", 1, 4), onCPUs("b", "globex", 2, 5))
	node.CPUs = slices.DeleteFunc(slices.Clone(node.CPUs), func(cpu placement.CPU) bool { return cpu.ID == 1 })
	if misfits := a.reshape(node); !slices.Equal(misfits, []string{"a"}) {
		t.Errorf("got the misfits %v, want a", misfits)
	}
}
