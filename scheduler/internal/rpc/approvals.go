package rpc

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/approval"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

type approvalService struct{ *Backend }

// Ask takes another server's word for who asked. A gateway speaks only for a session's tool calls.
func (v approvalService) Ask(ctx context.Context, request *wire.AskRequest) (*wire.AskResponse, error) {
	caller := authz.CallerOf(ctx)
	if _, err := state.Query(v.State, func(s *state.State) (none struct{}, _ error) { return none, caller.CheckGateway(s) }); err != nil {
		return nil, err
	}
	if asked := request.GetApproval(); caller.Role == authz.Gateway && (asked.GetCall() == nil || asked.GetAskedBy() != "" || request.GetTraceparent() != "") {
		return nil, invalid("a gateway may ask only about a tool call, and in nobody's name")
	}
	return v.Approvals.Ask(ctx, request)
}

// visibleTo keeps from a harness what other tokens ask for in its sessions, which may have their secrets.
func visibleTo(caller authz.Caller, filter *pb.ApprovalFilter) approval.Visible {
	return func(a *pb.Approval) bool {
		return caller.OwnsPool(a.GetPool()) && (caller.Role != authz.Harness || unsetOr(a.GetAskedBy(), caller.Name)) &&
			unsetOr(filter.GetPool(), a.GetPool()) && unsetOr(filter.GetSession(), a.GetSession())
	}
}

// checkApprovalFilter refuses a misspelt pool or session, for which an empty list would say that nothing waits.
func (v approvalService) checkApprovalFilter(caller authz.Caller, filter *pb.ApprovalFilter) (err error) {
	v.State.Read(func(s *state.State) {
		if pool := filter.GetPool(); pool != "" {
			if err = caller.CheckOwns(s, fleet.Scope{Kind: api.ScopePool, Name: pool}); err == nil {
				err = s.CheckSupervisable(fleet.Scope{Kind: api.ScopePool, Name: pool})
			}
		}
		if id := filter.GetSession(); id != "" && err == nil {
			_, err = caller.Session(s, id)
		}
	})
	return err
}

// approvalFor returns a copy, in which a tenant learns the names of no tokens but its own.
func approvalFor(caller authz.Caller, a *pb.Approval) *pb.Approval {
	a = proto.CloneOf(a)
	for _, who := range []*string{&a.AskedBy, &a.DecidedBy} {
		if caller.Confined() && *who != "" && !strings.HasPrefix(*who, caller.Tenant+"/") {
			*who = "an operator"
		}
	}
	return a
}

func (v approvalService) ListApprovals(ctx context.Context, request *pb.ListApprovalsRequest) (*pb.ListApprovalsResponse, error) {
	caller := authz.CallerOf(ctx)
	after, err := parsePageToken(request.GetPageToken())
	if err == nil {
		err = v.checkApprovalFilter(caller, request.GetFilter())
	}
	if err != nil {
		return nil, err
	}
	page, size := &pb.ListApprovalsResponse{}, 0
	pending, _ := v.Approvals.Pending(visibleTo(caller, request.GetFilter()))
	for _, waiting := range pending {
		if waiting.Sequence <= after {
			continue
		}
		if len(page.Approvals) == pageSize(request.GetPageSize()) || size >= maxPageBytes {
			page.NextPageToken = pageToken(after)
			break
		}
		page.Approvals, size, after = append(page.Approvals, approvalFor(caller, waiting.Approval)), size+proto.Size(waiting.Approval), waiting.Sequence
	}
	return page, nil
}

// WatchApprovals queues nothing. A slow reader misses the requests that came and went meanwhile, and none that waits.
func (v approvalService) WatchApprovals(ctx context.Context, request *pb.WatchApprovalsRequest, stream *connect.ServerStream[pb.WatchApprovalsResponse]) error {
	caller := authz.CallerOf(ctx)
	if err := v.checkApprovalFilter(caller, request.GetFilter()); err != nil {
		return err
	}
	if err := stream.Send(&pb.WatchApprovalsResponse{}); err != nil {
		return err
	}
	visible := visibleTo(caller, request.GetFilter())
	var told []approval.Waiting
	for {
		pending, changed := v.Approvals.Pending(visible)
		var news []*pb.Approval
		for _, gone := range missingFrom(pending, told) {
			if settled, err := v.Approvals.Get(gone.GetId(), visible); err == nil {
				news = append(news, settled)
			}
		}
		for _, fresh := range missingFrom(told, pending) {
			news = append(news, fresh.Approval)
		}
		for _, a := range news {
			if err := stream.Send(&pb.WatchApprovalsResponse{Approval: approvalFor(caller, a)}); err != nil {
				return err
			}
		}
		told = pending
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// missingFrom returns those of some that list lacks. Both are oldest first.
func missingFrom(list, some []approval.Waiting) []approval.Waiting {
	return slices.DeleteFunc(slices.Clone(some), func(one approval.Waiting) bool {
		_, found := slices.BinarySearchFunc(list, one, func(a, b approval.Waiting) int { return cmp.Compare(a.Sequence, b.Sequence) })
		return found
	})
}

func (v approvalService) GetApproval(ctx context.Context, request *pb.GetApprovalRequest) (*pb.Approval, error) {
	caller := authz.CallerOf(ctx)
	found, err := v.Approvals.Get(request.GetId(), visibleTo(caller, nil))
	if err != nil {
		return nil, err
	}
	return approvalFor(caller, found), nil
}

func (v approvalService) Approve(ctx context.Context, request *pb.DecisionRequest) (*pb.Approval, error) {
	return v.decide(ctx, request, api.ApprovalApproved)
}

func (v approvalService) Deny(ctx context.Context, request *pb.DecisionRequest) (*pb.Approval, error) {
	return v.decide(ctx, request, api.ApprovalDenied)
}

func (v approvalService) decide(ctx context.Context, request *pb.DecisionRequest, outcome string) (*pb.Approval, error) {
	// The body may have been kept back until another server led, and had paused the session.
	if err := v.Raft.ConfirmLeader(ctx); err != nil {
		return nil, err
	}
	caller := authz.CallerOf(ctx)
	by := approval.Decider{Name: caller.Name, Role: string(caller.Role)}
	decided, err := v.Approvals.Decide(request.GetId(), visibleTo(caller, nil), outcome, by, audit.Printable(request.GetReason(), maxReasonBytes))
	if err != nil {
		return nil, err
	}
	return approvalFor(caller, decided), nil
}
