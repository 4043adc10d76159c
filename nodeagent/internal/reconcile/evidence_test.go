package reconcile

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// stalledKeeper never finishes a capture.
type stalledKeeper chan Frozen

func (k stalledKeeper) Keep(ctx context.Context, from Freezer, assignment *wire.Assignment) error {
	for ctx.Err() == nil {
		if session, err := from.Frozen(assignment.GetSession()); !errors.Is(err, errFreezing) {
			k <- session
			break
		}
	}
	<-ctx.Done()
	return ctx.Err()
}

func TestACaptureHoldsUpNoStopNoReceiptAndNoResume(t *testing.T) {
	n, keeper := newNode(t), make(stalledKeeper, 1)
	n.Keeper = keeper
	kept := n.place("kept", poolA)
	n.place("other", poolB)
	n.runAll()
	confirms := func(what string, progress func(*wire.Progress) *wire.Position) {
		t.Helper()
		n.until(what+" is confirmed", func() bool { return progress(n.Report().GetProgress()).Compare(n.position) == 0 })
	}

	kept.Termination = &wire.Termination{Revoke: true, KeepEvidence: true}
	n.Apply(n.snapshot())
	n.until("the capture has begun", func() bool { return len(keeper) == 1 })
	session, stillSince := <-keeper, n.wantStill("kept")
	confirms("the revoke", (*wire.Progress).GetDestroyed)

	// A restore forgets the session, and so may give its cores away.
	delete(n.listed, "kept")
	n.Apply(n.snapshot(poolB))
	confirms("a pause", (*wire.Progress).GetFrozen)
	n.place("next", poolA)
	n.Apply(n.snapshot())
	n.wantRunning("other")
	n.listed["other"].Termination = &wire.Termination{Revoke: true}
	n.Apply(n.snapshot())
	n.wantEnd("other", "revoked")
	confirms("another revoke", (*wire.Progress).GetDestroyed)
	n.passes()
	if n.HasGuest("next") || n.status("next") != nil {
		t.Error("a session was started in the place of a VM that is still there")
	}
	stillSince()
	must(t, session.Undisturbed())

	n.listed["kept"] = kept
	delete(n.listed, "next")
	n.Apply(n.snapshot())
	must(t, n.DestroyAll(t.Context()))
	n.wantEnd("kept", "revoked")
	if failure := n.status("kept").GetOutcome().GetEvidenceFailure(); !strings.Contains(failure, "node was revoked") {
		t.Errorf("the capture failed with %q", failure)
	}
	select {
	case <-session.Gone:
	default:
		t.Error("the capture is not told that its VM has gone")
	}
	if err := session.Undisturbed(); !errors.Is(err, ErrEnded) {
		t.Errorf("once the VM has gone: got %v", err)
	}
}
