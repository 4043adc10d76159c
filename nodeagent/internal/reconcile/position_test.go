package reconcile

import (
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

func TestOlderStateKillsNothingAndLiftsNothing(t *testing.T) {
	n := newNode(t)
	empty := n.snapshot()
	n.place("held", poolA)
	n.place("free", poolB)
	n.runAll()
	unheld := n.snapshot()
	n.Apply(n.snapshot(poolA))
	held := n.wantStill("held")
	earlierEpoch := &wire.FollowResponse{Snapshot: true, Position: &wire.Position{Index: 1 << 40}}
	replay := func() {
		t.Helper()
		for _, old := range []*wire.FollowResponse{empty, earlierEpoch, unheld} {
			n.Apply(old)
			n.lease()
		}
		n.passes()
		held()
		if !n.exists("free") || n.status("free").GetOutcome() != nil {
			t.Fatal("old state ended a session")
		}
	}
	replay()
	n.wantRunning("free")

	// The position is on disk while the agent runs, so a crash keeps it as well as this restart does.
	n.until("the position is recorded", func() bool {
		saved, err := n.records.loadPosition()
		return err == nil && saved.Compare(n.position) == 0
	})
	n.restart()
	replay()
	n.wantStill("free")
	n.Apply(n.snapshot(poolA))
	n.wantRunning("free")
	held()

	clear(n.listed)
	n.Apply(n.snapshot())
	n.awaitForgotten("held")
	n.awaitForgotten("free")
	n.restart()
	if n.seen.Compare(n.position) != 0 {
		t.Errorf("a node with no session left remembers %v, want %v", n.seen, n.position)
	}
}

func TestARestoreStartsNothingASecondTime(t *testing.T) {
	n := newNode(t)
	backup := map[string]*wire.Assignment{}
	for _, id := range []string{"survivor", "was-starting", "was-running", "dying"} {
		backup[id] = n.place(id, poolA)
	}
	n.place("newer", poolB)
	n.runAll()
	delete(n.listed, "was-starting")
	delete(n.listed, "was-running")
	n.Apply(n.snapshot())
	n.awaitForgotten("was-starting")
	n.awaitForgotten("was-running")
	n.restart()

	release := n.stall(&n.reaps)
	delete(n.listed, "dying")
	n.Apply(n.snapshot())
	backup["was-running"].Started = true
	n.listed, n.position = backup, &wire.Position{Epoch: 2, Index: 1}
	n.Apply(n.snapshot())
	n.lease()
	release()

	n.wantEnd("was-starting", "never started twice")
	n.wantEnd("was-running", "never started twice")
	n.wantEnd("dying", "no longer place it")
	n.wantRunning("survivor")
	if machines, err := n.Host.List(); len(machines) != 1 || n.exists("newer") || err != nil {
		t.Errorf("the host has %v (%v), want only the survivor", machines, err)
	}
	n.passes()
	if n.status("dying").GetOutcome() == nil || !n.status("survivor").GetStarted() {
		t.Errorf("the restored servers are told only %v", n.Report())
	}
	if frozen := n.Report().GetProgress().GetFrozen(); frozen.Compare(n.position) != 0 {
		t.Errorf("the node confirms %v, want %v", frozen, n.position)
	}
}
