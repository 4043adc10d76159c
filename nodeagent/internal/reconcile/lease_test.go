package reconcile

import (
	"testing"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

func TestAfterALapseNothingThawsUntilTheCondemnedAreGone(t *testing.T) {
	n := newNode(t)
	for _, id := range []string{"unknown", "lost", "revoked", "free"} {
		n.place(id, poolA)
	}
	n.place("held", poolB)
	n.runAll()
	n.endLease()
	free, held := n.wantStill("free"), n.wantStill("held")

	// The servers' present state has no trace of the revoke's hold, which has been lifted since.
	delete(n.listed, "unknown")
	n.listed["lost"].Termination = &wire.Termination{Revoke: true, Lost: true}
	n.listed["revoked"].Termination = &wire.Termination{Revoke: true}
	n.place("never-seen", poolA).Termination = &wire.Termination{Revoke: true, Lost: true}
	release := n.stall(&n.reaps)
	n.Apply(n.snapshot(poolB))
	n.lease()
	n.passes()
	free()
	if destroyed := n.Report().GetProgress().GetDestroyed(); destroyed.Compare(n.position) >= 0 || n.status("lost").GetOutcome() != nil {
		t.Errorf("the node confirms %v and %v before the VMs are gone", destroyed, n.status("lost"))
	}

	release()
	n.wantRunning("free")
	if n.exists("unknown") {
		t.Error("the unknown VM is still there")
	}
	n.wantEnd("lost", "lost")
	n.wantEnd("revoked", "revoked")
	n.wantEnd("never-seen", "")
	if destroyed := n.Report().GetProgress().GetDestroyed(); destroyed.Compare(n.position) != 0 {
		t.Errorf("the node confirms %v, want %v", destroyed, n.position)
	}
	held()

	n.endLease()
	free = n.wantStill("free")
	n.Apply(n.snapshot())
	n.passes()
	free()
	held()
	n.lease()
	n.wantRunning("held")
}

func TestAPoolThatKeepsRunning(t *testing.T) {
	n := newNode(t)
	kept := n.place("kept", poolA)
	n.place("other", poolB)
	n.runAll()
	setting := func(word string) {
		kept.Pool.OnDisconnect = word
		n.Apply(n.snapshot())
	}
	wantSpared := func() {
		t.Helper()
		n.until("the other is frozen", func() bool { return n.frozen("other") })
		elapsed := n.elapsed("kept")
		n.passes()
		if n.frozen("kept") || n.thaws("kept") > 0 || n.elapsed("kept") == elapsed {
			t.Fatalf("frozen: %t; thaws: %d; its lifetime went from %s to %s", n.frozen("kept"), n.thaws("kept"), elapsed, n.elapsed("kept"))
		}
	}

	// The watchdog and the record hear of the setting with no renewal.
	setting(api.OnDisconnectKeepRunning)
	n.until("both know", func() bool {
		n.mu.Lock()
		defer n.mu.Unlock()
		return len(n.toldSpared) == 1 && RunsByVM(n.Dir)[n.toldSpared[0]].GetAssignment().GetPool().GetOnDisconnect() == api.OnDisconnectKeepRunning
	})
	n.endLease()
	wantSpared()

	// An agent that starts without a lease spares it too.
	n.restart()
	wantSpared()

	// A hold freezes it, and only a lease thaws it.
	n.Apply(n.snapshot(poolA))
	still := n.wantStill("kept")
	n.Apply(n.snapshot())
	n.passes()
	still()
	n.lease()
	n.wantRunning("kept")

	// The watchdog is not asked to spare what is held.
	n.Apply(n.snapshot(poolA))
	n.endLease()
	n.stopAgent()
	must(t, n.groups["kept"].Thaw())
	n.until("the watchdog has frozen it", func() bool { return n.frozen("kept") })

	// The setting can be taken back.
	n.restart()
	n.Apply(n.snapshot())
	n.lease()
	n.wantRunning("kept")
	n.endLease()
	setting(api.OnDisconnectFreeze)
	n.wantStill("kept")
}
