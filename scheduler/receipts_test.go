package scheduler_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

func underKey(key string, request *pb.StopRequest) *pb.StopRequest {
	request.IdempotencyKey = key
	return request
}

func receiptNow(t *testing.T, client *api.Client, id string) (*pb.Receipt, error) {
	return client.Stops.GetReceipt(t.Context(), &pb.GetReceiptRequest{Id: id, Wait: durationpb.New(0)})
}

func holdsSeenBy(t *testing.T, client *api.Client, scope *pb.Scope) []*pb.Hold {
	t.Helper()
	return get(client.Stops.ListHolds(t.Context(), &pb.ListHoldsRequest{Scope: scope}))(t).GetHolds()
}

func kindsOf(holds []*pb.Hold) (kinds []string) {
	for _, hold := range holds {
		kinds = append(kinds, hold.GetKind())
	}
	return kinds
}

func TestReceiptsAndRampsOutliveTheirLeader(t *testing.T) {
	t.Parallel()
	all := startServers(t, 3, scheduler.Config{})
	leader, client, ctx := all.leader(t), all.client(t), t.Context()
	survivor := all.without(leader)[0]
	survivor.apply(t, tenantFleet("acme"))
	survivor.readyNode(t, nodeSpec{name: "quick", tenancy: "acme"})
	silent := survivor.readyNode(t, nodeSpec{name: "silent", tenancy: "acme"})
	held := survivor.running(t, "acme/main", "quick")
	survivor.running(t, "acme/main", "silent")

	get(client.Stops.Pause(ctx, stopOf(api.ScopePool, "acme/main")))(t)
	resume := underKey("once", stopOf(api.ScopePool, "acme/main"))
	resumed := get(client.Stops.Resume(ctx, resume))(t)
	silent.stop()
	paused := get(client.Stops.Pause(ctx, withoutWait(stopOf(api.ScopePool, "acme/main"))))(t)
	waited := make(chan error, 1)
	go func() {
		receipt, err := client.Stops.GetReceipt(ctx, &pb.GetReceiptRequest{Id: paused.GetId()})
		waited <- check(receipt.GetConfirmed() && proto.Equal(receipt.GetDeadline(), paused.GetDeadline()), "the wait ended with %v (%v)", receipt, err)
	}()

	// These wait for a node that has no lease, so they are let go without anyone's report.
	survivor.registered(t, nodeSpec{name: "absent", tenancy: "acme"})
	spec := &pb.SessionSpec{Pool: "acme/other", Node: "absent"}
	survivor.create(t, spec, spec, spec)
	get(client.Stops.Pause(ctx, stopOf(api.ScopePool, "acme/other")))(t)
	gradual := stopOf(api.ScopePool, "acme/other")
	gradual.Rate = 1
	equal(t, "the resume's hold", get(client.Stops.Resume(ctx, gradual))(t).GetHold().GetKind(), api.HoldRamp)

	leader.stop()
	leader.vacate()
	again := get(client.Stops.Resume(ctx, withoutWait(resume)))(t)
	equal(t, "the repeat", []any{again.GetId(), again.GetDeadline(), again.GetLifted()}, []any{resumed.GetId(), resumed.GetDeadline(), resumed.GetLifted()})
	equal(t, "the session after the repeat", survivor.session(t, held).GetState(), api.SessionPaused)
	wantRefusal(t, failure(client.Stops.Pause(ctx, resume)), api.RefusalKeyReused)
	equal(t, "the silent node has confirmed", confirmations(get(receiptNow(t, client, paused.GetId()))(t))["silent"], false)
	testkit.Eventually(t, func() error {
		return check(len(holdsSeenBy(t, client, gradual.GetScope())) == 0, "the new leader has not finished the ramp")
	})

	silent.start(t)
	must(t, <-waited)
}

func TestConfirmationsSurviveARestartWithoutTheirNodes(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	node := s.tenant(t, "acme")
	s.running(t, "acme/main", "")
	first := get(s.Stops.Pause(t.Context(), stopOf(api.ScopeFleet, "")))(t)
	node.stop()
	// A restart may come before the confirmation is committed, and then the node must give it again.
	testkit.Eventually(t, func() error {
		s.stop()
		s.run(t)
		if get(receiptNow(t, s.Client, first.GetId()))(t).GetConfirmed() {
			return nil
		}
		node.start(t)
		first = get(s.Stops.GetReceipt(t.Context(), &pb.GetReceiptRequest{Id: first.GetId()}))(t)
		node.stop()
		return fmt.Errorf("the server has not kept the confirmation of %v", first)
	})
	equal(t, "the receipt", get(receiptNow(t, s.Client, first.GetId()))(t), first)
}

func TestReceipts(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	t.Run("they are listed newest first", s.testListReceipts)
	t.Run("a dry run changes nothing, and a rate lets all run in the end", s.testDryRunAndRate)
	t.Run("a resume lifts only the caller's kinds", s.testLiftByKind)
	t.Run("a tenant learns nothing of others, or of who an operator is", s.testStopsOfOthers)
	t.Run("local holds are listed, bounded, and not lifted", s.testLocalHoldsListed)
}

func (s *server) testListReceipts(t *testing.T) {
	s.tenant(t, "listed")
	s.running(t, "listed/main", "")
	request, ctx := stopOf(api.ScopePool, "listed/main"), t.Context()
	paused, resumed := get(s.Stops.Pause(ctx, request))(t), get(s.Stops.Resume(ctx, request))(t)
	get(s.Stops.Pause(ctx, stopOf(api.ScopePool, "listed/other")))(t)
	paused.Parties, resumed.Parties = nil, nil

	list := &pb.ListReceiptsRequest{Scope: request.GetScope(), PageSize: 1}
	first := get(s.Stops.ListReceipts(ctx, list))(t)
	equal(t, "the first page", first.GetReceipts(), []*pb.Receipt{resumed})
	list.PageToken = first.GetNextPageToken()
	equal(t, "the last page", get(s.Stops.ListReceipts(ctx, list))(t), &pb.ListReceiptsResponse{Receipts: []*pb.Receipt{paused}})
	wantCode(t, failure(s.Stops.ListReceipts(ctx, &pb.ListReceiptsRequest{Scope: &pb.Scope{Kind: "pools"}})), connect.CodeInvalidArgument, "scope")
}

func (s *server) testDryRunAndRate(t *testing.T) {
	s.tenant(t, "ramp")
	ctx, scope := t.Context(), &pb.Scope{Kind: api.ScopeTenant, Name: "ramp"}
	first, held, last := s.running(t, "ramp/main", ""), s.running(t, "ramp/main", ""), s.running(t, "ramp/other", "")
	wantCode(t, failure(s.Stops.Revoke(ctx, &pb.StopRequest{Scope: scope, DryRun: true})), connect.CodeInvalidArgument, "only for a resume")
	wide := get(s.Stops.Pause(ctx, &pb.StopRequest{Scope: scope}))(t).GetHold()
	narrow := get(s.Stops.Pause(ctx, stopOf(api.ScopeSession, held)))(t).GetHold()

	equal(t, "the dry run", get(s.Stops.Resume(ctx, &pb.StopRequest{Scope: scope, DryRun: true, Rate: 20}))(t), &pb.Receipt{
		DryRun: true, Action: api.ActionResume, Scope: scope, Who: "operator", Sessions: 3, Freed: 2, Rate: 20, Lifted: []*pb.Hold{wide}, Remaining: []*pb.Hold{narrow},
	})
	equal(t, "the holds after it", holdsSeenBy(t, s.Client, scope), []*pb.Hold{wide})

	equal(t, "confirmed", get(s.Stops.Resume(ctx, &pb.StopRequest{Scope: scope, Rate: 20}))(t).GetConfirmed(), true)
	s.awaitSession(t, last, api.SessionRunning)
	equal(t, "states", []string{s.session(t, first).GetState(), s.session(t, held).GetState()}, []string{api.SessionRunning, api.SessionPaused})
	equal(t, "the holds at the end", holdsSeenBy(t, s.Client, scope), nil)
}

func (s *server) testLiftByKind(t *testing.T) {
	s.apply(t, tenantFleet("kinds"))
	// All use one key, and none is taken for another.
	request, ctx := underKey("same", stopOf(api.ScopePool, "kinds/main")), t.Context()
	harness, admin := s.as(t, "kinds/ci", api.RoleHarness, "kinds/main"), s.as(t, "kinds/admin", api.RoleTenantAdmin)
	for _, client := range []*api.Client{s.Client, admin, harness} {
		get(client.Stops.Pause(ctx, request))(t)
	}
	kinds := []string{api.HoldOperator, api.HoldTenant, api.HoldHarness}
	for _, client := range []*api.Client{harness, admin, s.Client} {
		resumed, last := get(client.Stops.Resume(ctx, stopOf(api.ScopePool, "kinds/main")))(t), len(kinds)-1
		equal(t, "lifted and remaining", [][]string{kindsOf(resumed.GetLifted()), kindsOf(resumed.GetRemaining())}, [][]string{kinds[last:], kinds[:last]})
		kinds = kinds[:last]
	}
}

func (s *server) testStopsOfOthers(t *testing.T) {
	s.apply(t, tenantFleet("mine"))
	s.apply(t, tenantFleet("theirs"))
	s.readyNode(t, nodeSpec{name: "common", tenancy: "shared"})
	s.running(t, "mine/main", "common")
	theirs, ctx := s.running(t, "theirs/main", "common"), t.Context()
	admin, oncall := s.as(t, "mine/admin", api.RoleTenantAdmin), s.as(t, "night-shift", api.RoleOnCall)

	var hidden []*pb.Receipt
	for _, request := range []*pb.StopRequest{stopOf(api.ScopeSession, theirs), stopOf(api.ScopePool, "theirs/main"), stopOf(api.ScopeNode, "common")} {
		request.Reason = "theirs is leaking"
		hidden = append(hidden, get(oncall.Stops.Pause(ctx, request))(t))
	}
	own := get(oncall.Stops.Pause(ctx, stopOf(api.ScopePool, "mine/main")))(t)
	absent := failure(receiptNow(t, admin, "r-absent")).Error()
	for _, receipt := range hidden {
		wantText(t, failure(receiptNow(t, admin, receipt.GetId())), strings.Replace(absent, "r-absent", receipt.GetId(), 1))
		equal(t, "another's holds", holdsSeenBy(t, admin, receipt.GetScope()), nil)
		for _, dryRun := range []bool{false, true} {
			if failure(admin.Stops.Resume(ctx, &pb.StopRequest{Scope: receipt.GetScope(), DryRun: dryRun})) == nil {
				t.Errorf("a tenant's resume of %v was answered", receipt.GetScope())
			}
		}
	}

	resumed := get(admin.Stops.Resume(ctx, stopOf(api.ScopeTenant, "mine")))(t)
	equal(t, "the resume", []any{resumed.GetWho(), resumed.GetParties()[0].GetSessions(), len(resumed.GetRemaining())}, []any{"mine/admin", uint32(1), 2})
	listed := get(admin.Stops.ListReceipts(ctx, &pb.ListReceiptsRequest{}))(t)
	equal(t, "receipts", len(listed.GetReceipts()), 2)
	refused := failure(admin.Sessions.CreateSessions(ctx, &pb.CreateSessionsRequest{Sessions: []*pb.SessionSpec{{Pool: "mine/main", Node: "common"}}}))
	wantRefusal(t, refused, api.RefusalHeld)
	seen := fmt.Sprint(resumed, listed, get(receiptNow(t, admin, own.GetId()))(t), holdsSeenBy(t, admin, nil), refused, api.RefusalOf(refused))
	if strings.Contains(seen, "theirs") || strings.Contains(seen, "night-shift") {
		t.Errorf("the tenant was told %s", seen)
	}
	equal(t, "what an operator sees", get(receiptNow(t, s.Client, own.GetId()))(t).GetHold().GetWho(), "night-shift")
}

func (s *server) testLocalHoldsListed(t *testing.T) {
	node, ctx := s.tenant(t, "local"), t.Context()
	s.apply(t, tenantFleet("elsewhere"))
	s.running(t, "local/main", "")
	pool := &pb.Scope{Kind: api.ScopePool, Name: "local/main"}
	reported := []*pb.Hold{
		{Id: "l-1", Scope: pool, Kind: api.HoldOperator, Node: "another", Who: "root", Reason: strings.Repeat("x", 1000), CreatedAt: &timestamppb.Timestamp{Nanos: -1}},
	}
	for range 100 {
		reported = append(reported, &pb.Hold{Scope: &pb.Scope{Kind: api.ScopePool, Name: "elsewhere/main"}})
	}
	get(node.sync.Renew(ctx, &wire.RenewRequest{LocalHolds: reported}))(t)

	listed := holdsSeenBy(t, s.Client, pool)
	get(protojson.Marshal(listed[0]))(t)
	equal(t, "the hold", []any{len(listed), listed[0].GetKind(), listed[0].GetNode(), len(listed[0].GetReason()) < 1000}, []any{1, api.HoldLocal, "local", true})
	page := &pb.ListHoldsRequest{Scope: reported[1].GetScope(), PageSize: 60}
	page.PageToken = get(s.Stops.ListHolds(ctx, page))(t).GetNextPageToken()
	equal(t, "holds after the first page", len(get(s.Stops.ListHolds(ctx, page))(t).GetHolds()), 3)
	equal(t, "what a tenant that it does not run sees", holdsSeenBy(t, s.as(t, "elsewhere/admin", api.RoleTenantAdmin), nil), nil)

	get(s.Stops.Pause(ctx, &pb.StopRequest{Scope: pool}))(t)
	resumed := get(s.Stops.Resume(ctx, &pb.StopRequest{Scope: pool}))(t)
	equal(t, "the resume", []any{resumed.GetFreed(), resumed.GetRemaining()}, []any{uint32(0), listed})

	get(node.sync.Renew(ctx, &wire.RenewRequest{}))(t)
	equal(t, "once the host has lifted it", holdsSeenBy(t, s.Client, pool), nil)
}

func TestTheSessionsOfANodeThatStaysAwayAreLost(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{Lease: time.Second, LostAfter: 5 * time.Second})
	node, ctx := s.tenant(t, "acme"), t.Context()
	removed := s.readyNode(t, nodeSpec{name: "removed", tenancy: "acme"})
	id, other := s.running(t, "acme/main", "acme"), s.running(t, "acme/main", "removed")
	node.stop()
	removed.stop()

	s.awaitNode(t, "removed", api.NodeUnreachable, "")
	get(s.Nodes.RemoveNode(ctx, &pb.RemoveNodeRequest{Name: "removed"}))(t)
	equal(t, "the removed node's session", s.session(t, other).GetState(), api.SessionLost)

	equal(t, "the reason", s.awaitSession(t, id, api.SessionLost).GetReason(), "node acme was not heard from for 5s")
	wantText(t, issue(t, s.Identity, id, "tickets"), "it is lost")
	equal(t, "free cores", s.awaitNode(t, "acme", api.NodeUnreachable, "").GetFreeCores(), 3)

	node.start(t)
	testkit.Eventually(t, func() error {
		return check(s.awaitNode(t, "acme", api.NodeReady, "").GetFreeCores() == 4, "the lost session still has its core")
	})
	equal(t, "the state once its VM is gone", s.session(t, id).GetState(), api.SessionLost)
}
