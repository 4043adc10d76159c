package reconcile

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/artifact"
)

// copyTimeout is how long a guest may run on after its command, to hand over its artifacts.
const copyTimeout = time.Minute

var errSlowCopy = errors.New("the guest took over a minute to hand over its artifacts")

// Exporter keeps a session's artifacts. Copy needs the VM, and Scan comes once that is gone.
type Exporter interface {
	Copy(context.Context, *wire.Assignment, artifact.Guest) []*wire.ExportedPath
	Scan(context.Context, *wire.Assignment, []*wire.ExportedPath)
	Discard(session string) error
}

// copyArtifacts is part of the session's life: a hold freezes it and stops its clock, and the ttl, a
// stop's grace and a revoke all cut it short. An agent that dies here adopts the VM, and begins again.
func (w *worker) copyArtifacts(ctx context.Context) {
	if w.r.Artifacts == nil || w.assignment.GetPool().GetArtifacts() == nil {
		return
	}
	w.r.mu.Lock()
	defer w.r.openCall(w.s)()
	w.r.mu.Unlock()
	var began time.Duration
	free := func() bool {
		began = w.s.elapsed
		// It may have parked just as its command ended, and the wait for cores is not the guest's doing.
		return !w.r.isHeld(w.s) && w.s.onItsCores()
	}
	if w.r.await(ctx, free) != nil {
		return
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		if w.r.await(ctx, func() bool { return w.s.elapsed-began >= copyTimeout }) == nil {
			cancel(errSlowCopy)
		}
	}()
	w.exports = w.r.Artifacts.Copy(ctx, w.assignment, w.machine.Guest())
}

// scanArtifacts follows destroy, and keeps nothing of a session that is condemned meanwhile. It
// fails only if the process is shutting down; the next one then finds them unscanned in the record.
func (w *worker) scanArtifacts(ctx context.Context, outcome *wire.Outcome) error {
	unscanned := func(e *wire.ExportedPath) bool { return e.GetDigest() != "" && e.GetScan() == nil }
	if w.r.Artifacts == nil || !slices.ContainsFunc(outcome.GetArtifacts(), unscanned) {
		return nil
	}
	if ctx.Err() == nil {
		w.r.Artifacts.Scan(ctx, w.assignment, outcome.GetArtifacts())
	}
	if err := w.r.lifetime.Err(); err != nil {
		return err
	}
	if ctx.Err() != nil {
		outcome.Artifacts = nil
		w.note(w.r.Artifacts.Discard(w.assignment.GetSession()), "discard the artifacts")
	}
	w.note(w.save(), "record the scan")
	return nil
}
