package scheduler_test

import (
	"testing"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

func TestDrains(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	t.Run("a draining node gets no session until the drain is cancelled", s.testDrain)
	t.Run("the deadline stops all but the held", s.testDrainDeadline)
	t.Run("a node that is revoked or removed has confirmed no erasure", s.testReleaseCutShort)
	t.Run("bad requests", s.testBadDrains)
}

func (s *server) drain(t *testing.T, node string, deadline *durationpb.Duration) *pb.Node {
	t.Helper()
	return get(s.Nodes.DrainNode(t.Context(), &pb.DrainNodeRequest{Name: node, Deadline: deadline}))(t)
}

func (s *server) release(t *testing.T, node string, wait time.Duration) (*pb.NodeRelease, error) {
	return s.Nodes.ReleaseNode(t.Context(), &pb.ReleaseNodeRequest{Name: node, Wait: durationpb.New(wait)})
}

func (s *server) testDrain(t *testing.T) {
	node, ctx := s.tenant(t, "slow"), t.Context()
	old := s.running(t, "slow/main", "")
	equal(t, "state", s.drain(t, "slow", nil).GetState(), api.NodeDraining)
	pinned := &pb.CreateSessionsRequest{Sessions: []*pb.SessionSpec{{Pool: "slow/main", Node: "slow"}}}
	err := failure(s.Sessions.CreateSessions(ctx, pinned))
	wantRefusal(t, err, api.RefusalNodeDraining)
	wantText(t, err, "bulkhead node drain slow --cancel")
	next := s.create(t, &pb.SessionSpec{Pool: "slow/main"})[0]
	obstacles := get(s.Sessions.ExplainSession(ctx, &pb.ExplainSessionRequest{Id: next}))(t).GetObstacles()
	equal(t, "the obstacle", obstacles[len(obstacles)-1].GetRule(), "node_draining")
	wantText(t, failure(s.release(t, "slow", 0)), "bulkhead node drain slow --deadline 0s")

	must(t, node.exit(ctx, old, 0))
	equal(t, "the reason of a session that ran to its end", s.session(t, old).GetReason(), "")
	equal(t, "drained nodes", len(get(s.Nodes.ListNodes(ctx, &pb.ListNodesRequest{State: api.NodeDrained}))(t).GetNodes()), 1)
	equal(t, "the next session", s.session(t, next).GetState(), api.SessionPending)
	equal(t, "the drain", get(s.Nodes.CancelDrain(ctx, &pb.CancelDrainRequest{Name: "slow"}))(t).GetDrain(), nil)
	s.awaitSession(t, next, api.SessionRunning)
}

func (s *server) testDrainDeadline(t *testing.T) {
	s.tenant(t, "late")
	held, free, ctx := s.running(t, "late/main", ""), s.running(t, "late/other", ""), t.Context()
	get(s.Stops.Pause(ctx, stopOf(api.ScopePool, "late/main")))(t)
	s.drain(t, "late", durationpb.New(time.Hour))
	s.drain(t, "late", durationpb.New(0))
	const reason = "stopped at the deadline of an operator's drain of node late"
	equal(t, "reason", s.awaitSession(t, free, api.SessionExited).GetReason(), reason)
	equal(t, "the held session", s.session(t, held).GetState(), api.SessionPaused)
	equal(t, "expired", s.awaitNode(t, "late", api.NodeDraining, "").GetDrain().GetExpired(), true)

	get(s.Stops.Resume(ctx, stopOf(api.ScopePool, "late/main")))(t)
	equal(t, "reason", s.awaitSession(t, held, api.SessionExited).GetReason(), reason)
	s.awaitNode(t, "late", api.NodeDrained, "")

	get(s.Stops.Pause(ctx, stopOf(api.ScopeNode, "late")))(t)
	wantRefusal(t, failure(s.release(t, "late", 0)), api.RefusalHeld)
	equal(t, "state after a cancel", get(s.Nodes.CancelDrain(ctx, &pb.CancelDrainRequest{Name: "late"}))(t).GetState(), api.NodePaused)
	s.drain(t, "late", nil)
	get(s.Stops.Resume(ctx, stopOf(api.ScopeNode, "late")))(t)
	equal(t, "the partition of a tenant's own node", get(s.release(t, "late", time.Hour))(t).GetPartition(), internalFor("late"))
}

func (s *server) testReleaseCutShort(t *testing.T) {
	node, ctx := s.registered(t, nodeSpec{name: "gone", tenancy: "gone"}), t.Context()
	s.drain(t, "gone", nil)
	wantRefusal(t, failure(node.sync.ConfirmErasure(ctx, &wire.ConfirmErasureRequest{})), api.RefusalNotDrained)
	waited := make(chan error, 1)
	go func() { waited <- failure(s.release(t, "gone", time.Hour)) }()
	s.awaitNode(t, "gone", api.NodeReleasing, "not in touch")

	get(s.Stops.Revoke(ctx, stopOf(api.ScopeNode, "gone")))(t)
	wantCode(t, <-waited, connect.CodeAborted, "before it confirmed")
	wantRefusal(t, failure(node.sync.ConfirmErasure(ctx, &wire.ConfirmErasureRequest{})), api.RefusalNodeRevoked)
	wantRefusal(t, failure(s.release(t, "gone", 0)), api.RefusalNodeRevoked)
	get(s.Nodes.RemoveNode(ctx, &pb.RemoveNodeRequest{Name: "gone"}))(t)
	wantCode(t, failure(s.release(t, "gone", 0)), connect.CodeNotFound, "no node")
}

func (s *server) testBadDrains(t *testing.T) {
	ctx := t.Context()
	for _, deadline := range []time.Duration{-time.Second, 31 * 24 * time.Hour} {
		wantCode(t, failure(s.Nodes.DrainNode(ctx, &pb.DrainNodeRequest{Name: "slow", Deadline: durationpb.New(deadline)})), connect.CodeInvalidArgument, "deadline")
	}
	wantCode(t, failure(s.release(t, "slow", -time.Second)), connect.CodeInvalidArgument, "wait")
	wantCode(t, failure(s.Nodes.DrainNode(ctx, &pb.DrainNodeRequest{Name: "typo"})), connect.CodeNotFound, "typo")
	wantCode(t, failure(s.Nodes.CancelDrain(ctx, &pb.CancelDrainRequest{Name: "typo"})), connect.CodeNotFound, "typo")
}

func TestAClaimEndsOnlyWhenTheNodeConfirmsItsErasure(t *testing.T) {
	t.Parallel()
	s, ctx := startServer(t, scheduler.Config{}), t.Context()
	s.apply(t, tenantFleet("acme"))
	s.apply(t, tenantFleet("globex"))
	spec := nodeSpec{name: "n", tenancy: "claimable"}
	node := s.readyNode(t, spec)
	s.running(t, "acme/main", "")
	wantText(t, failure(s.release(t, "n", 0)), "run `bulkhead node drain n` first")
	s.drain(t, "n", durationpb.New(0))
	s.awaitNode(t, "n", api.NodeDrained, "")

	node.stop()
	want := &pb.NodeRelease{Name: "n", Partition: internalFor("claimable"), ClaimedBy: "acme"}
	equal(t, "the release of a silent node", get(s.release(t, "n", time.Millisecond))(t), want)
	s.stop()
	s.run(t)
	equal(t, "the claim", s.awaitNode(t, "n", api.NodeReleasing, "not in touch").GetClaimedBy(), "acme")
	wantRefusal(t, failure(s.Nodes.CancelDrain(ctx, &pb.CancelDrainRequest{Name: "n"})), api.RefusalNodeReleasing)

	node.start(t)
	testkit.Eventually(t, func() error {
		return check(connect.CodeOf(failure(s.Nodes.GetNode(ctx, &pb.GetNodeRequest{Name: "n"}))) == connect.CodeNotFound, "the node is still there")
	})
	equal(t, "a repeat knows of the erasure", get(s.release(t, "n", 0))(t).GetErasedAt() != nil, true)

	s.readyNode(t, spec)
	wantRefusal(t, failure(s.release(t, "n", 0)), api.RefusalNotDrained)
	wantRefusal(t, failure(node.sync.ConfirmErasure(ctx, &wire.ConfirmErasureRequest{})), api.RefusalNodeRevoked)
	s.running(t, "globex/main", "")
	equal(t, "the new claim", s.awaitNode(t, "n", api.NodeReady, "").GetClaimedBy(), "globex")
}
