package rpc

import (
	"context"
	"slices"
	"strings"
	"time"
	"unicode"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	maxReasonBytes = 512
	operatorHold   = "operator"
)

var scopeKinds = []string{api.ScopeSession, api.ScopePool, api.ScopeTenant, api.ScopeNode, api.ScopeFleet}

type stopService struct{ *Backend }

func (v stopService) Pause(ctx context.Context, request *pb.StopRequest) (*pb.Receipt, error) {
	return v.stop(ctx, api.ActionPause, request, holdCommand(ctx, api.ActionPause, request))
}

func (v stopService) Revoke(ctx context.Context, request *pb.StopRequest) (*pb.Receipt, error) {
	return v.stop(ctx, api.ActionRevoke, request, holdCommand(ctx, api.ActionRevoke, request))
}

func (v stopService) Resume(ctx context.Context, request *pb.StopRequest) (*pb.Receipt, error) {
	return v.stop(ctx, api.ActionResume, request, &wire.Command{Kind: &wire.Command_LiftHolds{LiftHolds: &wire.LiftHolds{Scope: request.GetScope()}}})
}

// holdCommand tidies the reason and does not refuse it: a stop must not fail over its wording.
func holdCommand(ctx context.Context, action string, request *pb.StopRequest) *wire.Command {
	reason := strings.Join(strings.FieldsFunc(request.GetReason(), func(r rune) bool { return unicode.IsSpace(r) || unicode.IsControl(r) }), " ")
	return &wire.Command{Kind: &wire.Command_AddHold{AddHold: &wire.AddHold{Hold: &pb.Hold{
		Id: newID("h-"), Scope: fleet.ScopeOf(request.GetScope()).Proto(), Action: action, Kind: operatorHold,
		Who: authz.CallerOf(ctx).Name, Reason: transport.Clip(reason, maxReasonBytes),
	}}}}
}

func (v stopService) stop(ctx context.Context, action string, request *pb.StopRequest, command *wire.Command) (*pb.Receipt, error) {
	result, err := v.Raft.Propose(ctx, command)
	if err != nil {
		return nil, err
	}
	var lease time.Duration
	v.State.Read(func(s *state.State) { lease = s.Cluster().GetLease().AsDuration() })
	id := newID("r-")
	v.Receipts.Open(id, action, request.GetScope(), result.Stop, lease)
	return v.await(ctx, id, request.GetWait())
}

func (v stopService) GetReceipt(ctx context.Context, request *pb.GetReceiptRequest) (*pb.Receipt, error) {
	return v.await(ctx, request.GetId(), request.GetWait())
}

func (v stopService) await(ctx context.Context, id string, wait *durationpb.Duration) (*pb.Receipt, error) {
	if wait != nil {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, wait.AsDuration())
		defer cancel()
	}
	if receipt := v.Receipts.Await(ctx, id); receipt != nil {
		return receipt, nil
	}
	return nil, transport.Errorf(connect.CodeNotFound,
		"there is no receipt %.64q; a server keeps its latest until it restarts. The hold stands: repeat the stop for a new receipt", id)
}

func (v stopService) ListHolds(_ context.Context, request *pb.ListHoldsRequest) (*pb.ListHoldsResponse, error) {
	// An empty list for a misspelt scope would say that nothing is held.
	if scope := request.GetScope(); scope != nil && (!slices.Contains(scopeKinds, scope.GetKind()) || (scope.GetKind() == api.ScopeFleet) != (scope.GetName() == "")) {
		return nil, invalid("a scope's kind is one of %s, and all but the fleet need a name", strings.Join(scopeKinds, ", "))
	}
	after, err := parsePageToken(request.GetPageToken())
	if err != nil {
		return nil, err
	}
	var records []*wire.HoldRecord
	v.State.Read(func(s *state.State) { records = s.Holds() })
	page := &pb.ListHoldsResponse{}
	for _, record := range records {
		hold := record.GetHold()
		if record.GetSequence() <= after || request.GetScope() != nil && fleet.ScopeOf(request.GetScope()) != fleet.ScopeOf(hold.GetScope()) {
			continue
		}
		if len(page.Holds) == pageSize(request.GetPageSize()) {
			page.NextPageToken = pageToken(after)
			break
		}
		page.Holds, after = append(page.Holds, hold), record.GetSequence()
	}
	return page, nil
}

func (v stopService) ListReceipts(context.Context, *pb.ListReceiptsRequest) (*pb.ListReceiptsResponse, error) {
	return nil, invalid("PLACEHOLDER")
}
