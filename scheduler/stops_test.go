package scheduler_test

import (
	"math"
	"testing"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/receipt"
)

func confirmations(r *pb.Receipt) map[string]bool {
	confirmed := map[string]bool{}
	for _, party := range r.GetParties() {
		confirmed[party.GetName()] = party.GetConfirmed()
	}
	return confirmed
}

func withoutWait(request *pb.StopRequest) *pb.StopRequest {
	request.Wait = durationpb.New(0)
	return request
}

func allowance(r *pb.Receipt) time.Duration {
	return r.GetDeadline().AsTime().Sub(r.GetAcknowledgedAt().AsTime())
}

func TestStops(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	t.Run("every scope is paused and resumed with a confirmed receipt", s.testScopes)
	t.Run("holds stack, and a create in a held pool gets a typed refusal", s.testHolds)
	t.Run("a resume revives no revoked session", s.testRevoke)
	t.Run("a silent node is named as unconfirmed", s.testSilentNode)
}

func (s *server) testScopes(t *testing.T) {
	s.tenant(t, "scopes")
	id, neighbour := s.running(t, "scopes/main", ""), s.running(t, "scopes/other", "")
	for _, c := range []struct {
		kind, name, neighbour string
		sessions              uint32
	}{
		{api.ScopeSession, id, "running", 1},
		{api.ScopePool, "scopes/main", "running", 1},
		{api.ScopeTenant, "scopes", "paused", 2},
		{api.ScopeNode, "scopes", "paused", 2},
		{api.ScopeFleet, "", "paused", 2},
	} {
		paused := get(s.Stops.Pause(t.Context(), stopOf(c.kind, c.name)))(t)
		equal(t, c.kind+" receipt", []any{paused.GetConfirmed(), paused.GetSessions(), confirmations(paused)}, []any{true, c.sessions, map[string]bool{"scopes": true}})
		equal(t, c.kind+" states", []string{s.session(t, id).GetState(), s.session(t, neighbour).GetState()}, []string{"paused", c.neighbour})
		resumed := get(s.Stops.Resume(t.Context(), stopOf(c.kind, c.name)))(t)
		equal(t, c.kind+" resume", []any{resumed.GetConfirmed(), resumed.GetLifted()}, []any{true, []*pb.Hold{paused.GetHold()}})
		equal(t, c.kind+" state", s.session(t, id).GetState(), "running")
	}
	wantCode(t, failure(s.Stops.Pause(t.Context(), &pb.StopRequest{})), connect.CodeInvalidArgument, "no kind of scope")
	wantCode(t, failure(s.Stops.Pause(t.Context(), stopOf(api.ScopePool, "scopes/absent"))), connect.CodeNotFound, "no pool")
	wantCode(t, failure(s.Stops.GetReceipt(t.Context(), &pb.GetReceiptRequest{Id: "r-absent"})), connect.CodeNotFound, "no receipt")
}

func (s *server) testHolds(t *testing.T) {
	s.apply(t, tenantFleet("holds"))
	ctx, request := t.Context(), stopOf(api.ScopePool, "holds/main")
	request.Reason = " a\n\x1bleak "
	onPool := get(s.Stops.Pause(ctx, request))(t).GetHold()
	equal(t, "the hold", []string{onPool.GetWho(), onPool.GetReason()}, []string{"operator", "a leak"})
	create := &pb.CreateSessionsRequest{Sessions: []*pb.SessionSpec{{Pool: "holds/other"}, {Pool: "holds/main"}}}
	err := failure(s.Sessions.CreateSessions(ctx, create))
	wantCode(t, err, connect.CodeFailedPrecondition, "pool holds/main is held")
	equal(t, "the refusal", api.RefusalOf(err), &pb.Refusal{Reason: api.RefusalHeld, Holds: []*pb.Hold{onPool}})
	equal(t, "sessions", s.list(t, &pb.SessionFilter{Tenant: "holds"}), nil)

	onTenant := get(s.Stops.Pause(ctx, stopOf(api.ScopeTenant, "holds")))(t).GetHold()
	list := func(request *pb.ListHoldsRequest) *pb.ListHoldsResponse {
		return get(s.Stops.ListHolds(ctx, request))(t)
	}
	first := list(&pb.ListHoldsRequest{PageSize: 1})
	equal(t, "the first page", first.GetHolds(), []*pb.Hold{onPool})
	equal(t, "the last page", list(&pb.ListHoldsRequest{PageToken: first.GetNextPageToken()}), &pb.ListHoldsResponse{Holds: []*pb.Hold{onTenant}})
	equal(t, "one scope", list(&pb.ListHoldsRequest{Scope: onTenant.GetScope()}).GetHolds(), []*pb.Hold{onTenant})
	for _, scope := range []*pb.Scope{{Kind: "pools", Name: "holds/main"}, {Kind: "pool"}} {
		wantCode(t, failure(s.Stops.ListHolds(ctx, &pb.ListHoldsRequest{Scope: scope})), connect.CodeInvalidArgument, "scope")
	}

	equal(t, "remaining", get(s.Stops.Resume(ctx, request))(t).GetRemaining(), []*pb.Hold{onTenant})
	wantRefusal(t, failure(s.Sessions.CreateSessions(ctx, create)), api.RefusalHeld)
	get(s.Stops.Resume(ctx, stopOf(api.ScopeTenant, "holds")))(t)
	get(s.Sessions.CreateSessions(ctx, create))(t)
}

func (s *server) testRevoke(t *testing.T) {
	s.tenant(t, "revoke")
	id, scope := s.running(t, "revoke/main", ""), stopOf(api.ScopePool, "revoke/main")
	equal(t, "confirmed", get(s.Stops.Revoke(t.Context(), scope))(t).GetConfirmed(), true)
	equal(t, "state once confirmed", s.session(t, id).GetState(), api.SessionRevoked)
	get(s.Stops.Resume(t.Context(), scope))(t)
	s.running(t, "revoke/main", "")
	equal(t, "state after a resume", s.session(t, id).GetState(), api.SessionRevoked)
}

func (s *server) testSilentNode(t *testing.T) {
	s.tenant(t, "loud")
	silent, ctx := s.readyNode(t, nodeSpec{name: "silent", tenancy: "loud"}), t.Context()
	s.running(t, "loud/main", "loud")
	s.running(t, "loud/main", "silent")
	silent.stop()
	// Not even a claim made in advance may count as its confirmation.
	future := &wire.Position{Epoch: 1, Index: math.MaxUint64}
	get(silent.sync.Report(ctx, &wire.ReportRequest{Progress: &wire.Progress{Frozen: future}}))(t)

	opened := get(s.Stops.Pause(ctx, withoutWait(stopOf(api.ScopeTenant, "loud"))))(t)
	equal(t, "deadline less acknowledgement", allowance(opened), longLease+receipt.Margin)
	get(s.Stops.Pause(ctx, stopOf(api.ScopeNode, "loud")))(t) // Its confirmation covers the earlier stop too.
	partial := get(s.Stops.GetReceipt(ctx, &pb.GetReceiptRequest{Id: opened.GetId(), Wait: durationpb.New(0)}))(t)
	equal(t, "confirmed", partial.GetConfirmed(), false)
	equal(t, "parties", confirmations(partial), map[string]bool{"loud": true, "silent": false})

	silent.start(t)
	final := get(s.Stops.GetReceipt(ctx, &pb.GetReceiptRequest{Id: opened.GetId()}))(t)
	equal(t, "confirmed once it is back", final.GetConfirmed(), true)
	equal(t, "deadline", final.GetDeadline(), opened.GetDeadline())
}

func TestAStopWaitsForASilentNodeUntilTheDeadline(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{Lease: time.Second})
	node := s.tenant(t, "acme")
	s.running(t, "acme/main", "")
	node.stop()
	r := get(s.Stops.Pause(t.Context(), stopOf(api.ScopeFleet, "")))(t)
	equal(t, "the deadline has passed", time.Now().Before(r.GetDeadline().AsTime()), false)
	equal(t, "receipt", []any{r.GetConfirmed(), confirmations(r), allowance(r)}, []any{false, map[string]bool{"acme": false}, time.Second + receipt.Margin})
	s.awaitNode(t, "acme", api.NodeUnreachable, "")
}
