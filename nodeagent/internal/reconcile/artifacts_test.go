package reconcile

import (
	"context"
	"errors"
	"testing"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/artifact"
)

// stalledExporter stands for a guest that never hands over its last path, and a scan that never ends.
type stalledExporter struct {
	copying, scanning, discarded chan struct{}
	cause                        error
}

func (e *stalledExporter) Copy(ctx context.Context, _ *wire.Assignment, _ artifact.Guest) []*wire.ExportedPath {
	close(e.copying)
	<-ctx.Done()
	e.cause = context.Cause(ctx)
	return []*wire.ExportedPath{{Path: "/first", Digest: "some"}}
}

func (e *stalledExporter) Scan(ctx context.Context, _ *wire.Assignment, _ []*wire.ExportedPath) {
	close(e.scanning)
	<-ctx.Done()
}

func (e *stalledExporter) Discard(string) error {
	close(e.discarded)
	return nil
}

func TestArtifactsHoldUpNoStopAndNoTeardown(t *testing.T) {
	n := newNode(t)
	e := &stalledExporter{copying: make(chan struct{}), scanning: make(chan struct{}), discarded: make(chan struct{})}
	n.Artifacts = e
	reached := func(step chan struct{}, what string) {
		n.until(what, func() bool {
			select {
			case <-step:
				return true
			default:
				return false
			}
		})
	}
	assignment := n.place("a", poolA)
	assignment.Spec.Command, assignment.Pool.Artifacts = []string{"true"}, &pb.ArtifactPolicy{Paths: []string{"/first", "/last"}}
	n.runAll()
	reached(e.copying, "the copy has begun")

	n.Apply(n.snapshot(poolA))
	if !n.frozen("a") || n.Report().GetProgress().GetFrozen().Compare(n.position) != 0 {
		t.Error("a pause during the copy was not carried out at once")
	}
	n.Apply(n.snapshot())

	n.update(func() { n.sessions["a"].elapsed += copyTimeout })
	reached(e.scanning, "the scan has begun")
	if !errors.Is(e.cause, errSlowCopy) || n.exists("a") || n.status("a").GetOutcome() != nil {
		t.Errorf("the copy ended because %v; during the scan the VM exists: %v, and the status is %v", e.cause, n.exists("a"), n.status("a"))
	}

	assignment.Termination = &wire.Termination{Revoke: true}
	n.Apply(n.snapshot())
	n.wantEnd("a", "")
	reached(e.discarded, "the revoked session's artifacts are gone")
	if kept := n.status("a").GetOutcome().GetArtifacts(); kept != nil {
		t.Errorf("a revoked session reports %v", kept)
	}
}

// The test stands in for a worker that hears of its command's exit just after the VM has parked.
func TestTheTimeForArtifactsBeginsWithTheWake(t *testing.T) {
	n := newNode(t)
	e := &stalledExporter{copying: make(chan struct{})}
	n.Artifacts = e
	n.placeIdle("a", poolA).Pool.Artifacts = &pb.ArtifactPolicy{Paths: []string{"/first"}}
	n.runAll()
	n.takeBack("a")
	n.mu.Lock()
	s := n.sessions["a"]
	w := &worker{r: n.Reconciler, s: s, assignment: s.assignment, machine: s.vm}
	n.mu.Unlock()
	go w.copyArtifacts(t.Context())
	n.awaitReport("a", &wire.Parked{Wake: true})
	n.passes()
	select {
	case <-e.copying:
		t.Fatal("the copy began while the session had no cores")
	default:
	}
	n.give("a", n.cpus[1])
	n.Apply(n.snapshot())
	<-e.copying
}
