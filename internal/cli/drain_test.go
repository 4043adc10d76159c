package cli

import (
	"context"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// drainedNode has the drain that was last asked for, unless one was ever cancelled.
func (f *fakeFleet) drainedNode(name string) *pb.Node {
	node := &pb.Node{Name: name, State: api.NodeReady}
	if drains := requestsOf[*pb.DrainNodeRequest](f); len(drains) > 0 && len(requestsOf[*pb.CancelDrainRequest](f)) == 0 {
		node.State, node.Drain = api.NodeDraining, &pb.Drain{Deadline: drains[len(drains)-1].Deadline, Expired: true}
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, session := range f.sessions {
		if !api.Ended(session.State) {
			node.Sessions++
		}
	}
	return node
}

func (f *fakeFleet) GetNode(_ context.Context, request *pb.GetNodeRequest) (*pb.Node, error) {
	return f.drainedNode(request.Name), nil
}

func (f *fakeFleet) DrainNode(_ context.Context, request *pb.DrainNodeRequest) (*pb.Node, error) {
	return f.drainedNode(request.Name), nil
}

func (f *fakeFleet) CancelDrain(_ context.Context, request *pb.CancelDrainRequest) (*pb.Node, error) {
	return f.drainedNode(request.Name), nil
}

func TestDrainTellsNoDeadlineFromAnImmediateOne(t *testing.T) {
	f := fleetWithRunningSession(t)
	f.command("node drain n1 --no-wait").exits(0).prints("Node n1 is draining: 1 session left, no deadline\n")
	f.command("node drain n1 --no-wait --deadline 0s").exits(0).prints("Node n1 is draining: 1 session left, deadline passed\n")
	f.command("node drain n1 --cancel --deadline 1m").exits(exitUsage, "--cancel takes no --deadline")
}

func TestDrainWaitsUntilTheNodeIsEmpty(t *testing.T) {
	f := fleetWithRunningSession(t)
	drain := f.command("node drain n1 --json").start()
	drain.stderr.await(t, "waiting for session s1 of acme/web: it is running")
	f.setState("s1", api.SessionExited)
	var node pb.Node
	must(t, protojson.Unmarshal([]byte(drain.exits(0).stdout.String()), &node))
	equal(t, node.Name, "n1")
	equal(t, node.Sessions, 0)
}

func TestDrainFailsIfItIsCancelledMeanwhile(t *testing.T) {
	f := fleetWithRunningSession(t)
	drain := f.command("node drain n1").start()
	drain.stderr.await(t, "node n1 has 1 session left")
	f.command("node drain n1 --cancel").exits(0).prints("Node n1 has no drain, and is ready\n")
	drain.exits(exitFailure, "was cancelled").prints("")
}

func TestReleaseNeedsConsent(t *testing.T) {
	f := newFakeFleet(t)
	f.command("node release n1").exits(exitFailure, "add --yes")
	f.command("node release n1").typing("n").exits(exitFailure, "nothing was changed")
	equal(t, len(requestsOf[*pb.ReleaseNodeRequest](f)), 0)
}
