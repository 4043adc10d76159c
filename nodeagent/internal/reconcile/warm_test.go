package reconcile

import (
	"slices"
	"testing"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// warm has the node boot and park a warm VM of poolA, and returns its name on the host.
func (n *node) warm(id string) (machine string) {
	n.t.Helper()
	assignment := n.place(id, poolA)
	assignment.Warm, assignment.Spec = true, &pb.SessionSpec{Pool: poolA}
	n.Apply(n.snapshot())
	n.lease()
	n.takeBack(id)
	n.mu.Lock()
	defer n.mu.Unlock()
	machine = n.sessions[id].vm.ID()
	n.groups[id] = n.tree.Group(machine)
	return machine
}

// placeClaim lists a session of poolA on the other CPU, in the place of a warm VM.
func (n *node) placeClaim(id, warm string) *wire.Assignment {
	delete(n.listed, warm)
	assignment := n.place(id, poolA)
	assignment.Placement.Cpus, assignment.Placement.WarmVm = []uint32{uint32(n.cpus[1])}, warm
	return assignment
}

func (n *node) sessionIn(machine string) string {
	return RunsByVM(n.Dir)[machine].GetAssignment().GetSession()
}

func TestAWarmVMIsClaimedOnce(t *testing.T) {
	n := newNode(t)
	d := &diary{n: n}
	n.listeners = []Listener{d}
	n.restart()
	machine := n.warm("w")
	n.wantStill("w")
	if status := n.Status(); len(d.entries) > 0 || len(RunsByVM(n.Dir)) > 0 || status.Warm != 1 || status.Sessions != 0 {
		t.Errorf("a warm VM has the listeners told %q, the records %v and the status %+v", d.entries, RunsByVM(n.Dir), status)
	}

	n.placeClaim("first", "w").Spec.Env = map[string]string{"WHO": "first"}
	n.runAll()
	if got := n.sessionIn(machine); got != "first" {
		t.Fatalf("the warm VM has the session %q", got)
	}
	d.want("bound, adopted false")
	n.wantOn("first", n.cpus[1])
	result, _ := n.exec("first", "echo $WHO; find /etc -name '.bulkhead-*'; grep -rls rehearsal /etc; touch /tmp/used")
	n.wantOutput(result, "first\n")

	n.placeClaim("second", "w")
	n.runAll()
	result, _ = n.exec("second", "test -e /tmp/used || echo fresh")
	n.wantOutput(result, "fresh\n")

	n.restart()
	n.runAll()
	n.wantRunning("first")
}

func TestAClaimWaitsForAHoldAndTakesOnlyWhatFits(t *testing.T) {
	n := newNode(t)
	fitting, other := n.warm("w1"), n.warm("w2")
	still := n.wantStill("w1")
	n.placeClaim("fits", "w1")
	n.placeClaim("larger", "w2").Pool.Disk = "32MiB"
	n.Apply(n.snapshot(poolA))
	n.until("the VM that did not fit is gone", func() bool { return !n.exists("w2") })
	still()
	if parked := n.status("fits").GetParked(); parked != nil {
		t.Errorf("a session that has yet to start is reported as %v", parked)
	}
	n.runAll()
	if got := []string{n.sessionIn(fitting), n.sessionIn(other)}; !slices.Equal(got, []string{"fits", ""}) {
		t.Errorf("the warm VMs have the sessions %q", got)
	}
}

func TestAWarmVMEndsAsASessionDoes(t *testing.T) {
	n := newNode(t)
	for _, id := range []string{"retired", "killed", "swept"} {
		n.warm(id)
	}
	n.listed["retired"].Termination = &wire.Termination{Revoke: true}
	n.Apply(n.snapshot())
	n.wantEnd("retired", "revoked")
	must(t, n.groups["killed"].Kill())
	n.wantEnd("killed", "the VMM")

	n.restart()
	n.Apply(n.snapshot())
	n.lease()
	n.wantEnd("swept", "no longer has it")
	clear(n.listed)
	n.placeClaim("late", "swept")
	n.runAll()
}
