package scheduler_test

import (
	"testing"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

func internalFor(tenancy string) *pb.Partition {
	return &pb.Partition{Sensitivity: "internal", Tenancy: tenancy}
}

func TestNodes(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{MinIsolation: api.IsolationEmulated})
	t.Run("lists are filtered and paged", s.testListNodes)
	t.Run("a join token admits one key until it expires", s.testJoin)
	t.Run("a join token caps the capacity", s.testCapacityCap)
	t.Run("a lease names a position that covers every hold", s.testLeasePosition)
	t.Run("a revoke ends the stream and refuses the next call", s.testNodeRevoke)
}

func (s *server) testListNodes(t *testing.T) {
	s.readyNode(t, nodeSpec{name: "c", tenancy: "x", isolation: api.IsolationEmulated})
	s.registered(t, nodeSpec{name: "a", tenancy: "x", sensitivity: "restricted"})
	s.registered(t, nodeSpec{name: "b", tenancy: "y"})
	list := func(request *pb.ListNodesRequest) (names string) {
		page := get(s.Nodes.ListNodes(t.Context(), request))(t)
		for _, node := range page.GetNodes() {
			names += node.GetName()
		}
		request.PageToken = page.GetNextPageToken()
		return names
	}
	paged := &pb.ListNodesRequest{PageSize: 2}
	equal(t, "pages", []string{list(paged), list(paged), paged.GetPageToken()}, []string{"ab", "c", ""})
	equal(t, "by state", list(&pb.ListNodesRequest{State: api.NodeUnreachable}), "ab")
	equal(t, "by tenancy", list(&pb.ListNodesRequest{Partition: &pb.Partition{Tenancy: "x"}}), "ac")
	equal(t, "by sensitivity", list(&pb.ListNodesRequest{Partition: internalFor("")}), "bc")
	for _, request := range []*pb.ListNodesRequest{{State: "secret"}, {Partition: &pb.Partition{Sensitivity: "secret"}}} {
		wantCode(t, failure(s.Nodes.ListNodes(t.Context(), request)), connect.CodeInvalidArgument, "secret")
	}
}

func (s *server) testJoin(t *testing.T) {
	request := &pb.CreateJoinTokenRequest{Partition: internalFor("join")}
	token, key, otherKey := s.joinToken(t, request), get(pki.NewKey())(t), get(pki.NewKey())(t)
	wantCode(t, failure(s.join(t, token, "No Name", key)), connect.CodeInvalidArgument, "node name")
	equal(t, "partition", get(s.join(t, token, "first", key))(t).GetPartition(), request.GetPartition())
	get(s.join(t, token, "first", key))(t)
	for _, err := range []error{
		failure(s.join(t, token, "first", otherKey)),
		failure(s.join(t, token, "second", key)),
		failure(s.join(t, s.token, "second", key)),
	} {
		wantCode(t, err, connect.CodeUnauthenticated, "unknown, used or expired")
	}

	token = s.joinToken(t, request)
	wantCode(t, failure(s.join(t, token, "first", otherKey)), connect.CodeAlreadyExists, "choose another name")
	get(s.join(t, token, "second", otherKey))(t)

	request.Ttl = durationpb.New(time.Nanosecond)
	wantCode(t, failure(s.join(t, s.joinToken(t, request), "late", key)), connect.CodeUnauthenticated, "expired")
	for _, bad := range []*pb.CreateJoinTokenRequest{
		{},
		{Partition: &pb.Partition{Sensitivity: "restricted", Tenancy: "shared"}},
		{Partition: internalFor("join"), Ttl: durationpb.New(0)},
		{Partition: internalFor("join"), Ttl: durationpb.New(365 * 24 * time.Hour)},
	} {
		wantCode(t, failure(s.Nodes.CreateJoinToken(t.Context(), bad)), connect.CodeInvalidArgument, "")
	}
}

func (s *server) testCapacityCap(t *testing.T) {
	token := s.joinToken(t, &pb.CreateJoinTokenRequest{Partition: internalFor("cap"), MaxCpus: 2, MaxMemoryMib: 1024})
	node := s.enrol(t, token, nodeSpec{name: "cap", cores: 3})
	node.start(t)
	offer := func(state, problem string) *pb.Node {
		get(node.sync.Register(t.Context(), node.offer))(t)
		return s.awaitNode(t, "cap", state, problem)
	}
	equal(t, "cores", offer(api.NodeUnfit, "3 CPUs and its join token allows 2").GetCores(), 0)
	node.offer.Capacity.Cpus = node.offer.Capacity.Cpus[:2]
	equal(t, "memory", offer(api.NodeUnfit, "4096 MiB and its join token allows 1024").GetMemoryMib(), 0)
	node.offer.Capacity.Memory[0].Mib = 1024
	equal(t, "cores", offer(api.NodeReady, "").GetCores(), 2)
}

func (s *server) testLeasePosition(t *testing.T) {
	node := s.tenant(t, "lease")
	s.running(t, "lease/main", "")
	node.stop()
	stream := get(node.sync.Follow(t.Context(), &wire.FollowRequest{}))(t)
	equal(t, "a snapshot comes first", stream.Receive() && stream.Msg().GetSnapshot(), true)
	before := stream.Msg().GetPosition()

	pause := withoutWait(stopOf(api.ScopePool, "lease/main"))
	get(s.Stops.Pause(t.Context(), pause))(t)
	grant := get(node.sync.Renew(t.Context(), &wire.RenewRequest{}))(t)
	equal(t, "the grant against the state before the hold", grant.GetPosition().Compare(before), +1)
	equal(t, "a change follows", stream.Receive(), true)
	equal(t, "held", stream.Msg().GetHeld(), []*pb.Scope{pause.GetScope()})
	equal(t, "the grant against the change", grant.GetPosition().Compare(stream.Msg().GetPosition()), 0)
}

func (s *server) testNodeRevoke(t *testing.T) {
	node, ctx := s.tenant(t, "bad"), t.Context()
	id := s.running(t, "bad/main", "")
	node.stop()
	// While this stream is open, so is the connection that the later calls use.
	stream := get(node.sync.Follow(ctx, &wire.FollowRequest{}))(t)
	equal(t, "a snapshot", stream.Receive(), true)
	wantRefusal(t, failure(s.Nodes.RemoveNode(ctx, &pb.RemoveNodeRequest{Name: "bad"})), api.RefusalInUse)

	opened := get(s.Stops.Revoke(ctx, withoutWait(stopOf(api.ScopeNode, "bad"))))(t)
	equal(t, "another message", stream.Receive(), false)
	wantRefusal(t, stream.Err(), api.RefusalNodeRevoked)
	wantRefusal(t, failure(node.sync.Renew(ctx, &wire.RenewRequest{})), api.RefusalNodeRevoked)
	wantRefusal(t, issue(t, node.identity, id, "tickets"), api.RefusalNodeRevoked)
	equal(t, "connections used", len(s.log.peers("bad")), 1)
	wantRefusal(t, failure(s.Stops.Resume(ctx, stopOf(api.ScopeNode, "bad"))), api.RefusalNodeRevoked)

	// It may still say that its sessions are gone, and then nothing more.
	must(t, node.exit(ctx, id, 0))
	equal(t, "confirmed", get(s.Stops.GetReceipt(ctx, &pb.GetReceiptRequest{Id: opened.GetId()}))(t).GetConfirmed(), true)
	equal(t, "state", s.session(t, id).GetState(), api.SessionRevoked)
	wantRefusal(t, node.exit(ctx, id, 0), api.RefusalNodeRevoked)

	get(s.Nodes.RemoveNode(ctx, &pb.RemoveNodeRequest{Name: "bad"}))(t)
	s.readyNode(t, nodeSpec{name: "bad", tenancy: "bad"})
	wantRefusal(t, failure(node.sync.Renew(ctx, &wire.RenewRequest{})), api.RefusalNodeRevoked)
}
