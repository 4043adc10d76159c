package api

import (
	"context"
	"crypto/rand"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	rpc "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/random"
)

// repeatable reports whether a call may be sent again although a server may have carried it out.
func repeatable(request connect.AnyRequest) bool {
	switch procedure := request.Spec().Procedure; procedure {
	case rpc.SessionServiceCreateSessionsProcedure, rpc.StopServiceResumeProcedure, rpc.ApprovalServiceUnsuperviseProcedure:
		// They carry a key.
		return true
	case rpc.FleetServiceApplyProcedure:
		// It leaves the same fleet, though its answer then lists no changes.
		return true
	case rpc.SecretServicePutSecretProcedure:
		// It leaves the same value, under a later version.
		return true
	case rpc.NodeServiceCreateJoinTokenProcedure, rpc.ServerServiceCreateServerTokenProcedure, rpc.GatewayServiceCreateGatewayTokenProcedure:
		// At worst a token is left to expire, whose secret nobody has.
		return true
	case rpc.ServerServiceTransferLeadershipProcedure:
		// With no name, each repeat would move the leadership on again.
		transfer, _ := request.Any().(*pb.TransferLeadershipRequest)
		return transfer.GetName() != ""
	case rpc.GuestServiceWriteStdinProcedure:
		// Only an offset lets the guest tell a repeat.
		write, _ := request.Any().(*pb.WriteStdinRequest)
		return !write.GetAppend()
	default:
		return request.Spec().IdempotencyLevel != connect.IdempotencyUnknown || deletions[procedure] != nil
	}
}

// deletions holds the answer to each call whose repeat may find that the first has left nothing to delete.
var deletions = map[string]func() connect.AnyResponse{
	rpc.FleetServiceDeletePoolProcedure:      empty[pb.FleetChanges],
	rpc.FleetServiceDeleteTenantProcedure:    empty[pb.FleetChanges],
	rpc.GatewayServiceRemoveGatewayProcedure: empty[pb.RemoveGatewayResponse],
	rpc.SecretServiceDeleteSecretProcedure:   empty[pb.DeleteSecretResponse],
	rpc.NodeServiceRemoveNodeProcedure:       empty[pb.RemoveNodeResponse],
	rpc.NodeServiceRevokeJoinTokenProcedure:  empty[pb.RevokeJoinTokenResponse],
	rpc.ServerServiceRemoveServerProcedure:   empty[pb.RemoveServerResponse],
	rpc.TokenServiceRevokeTokenProcedure:     empty[pb.RevokeTokenResponse],
}

func empty[T any]() connect.AnyResponse { return connect.NewResponse(new(T)) }

// keyedSessions gives every create an idempotency key.
type keyedSessions struct{ rpc.SessionServiceClient }

func (s keyedSessions) CreateSessions(ctx context.Context, request *pb.CreateSessionsRequest) (*pb.CreateSessionsResponse, error) {
	if request != nil && request.GetIdempotencyKey() == "" {
		request = shallowCopy(request) // It may have thousands of specs.
		request.IdempotencyKey = rand.Text()
	}
	return s.SessionServiceClient.CreateSessions(ctx, request)
}

func shallowCopy[M proto.Message](message M) M {
	from := message.ProtoReflect()
	to := from.New()
	for field, value := range from.Range {
		to.Set(field, value)
	}
	to.SetUnknown(from.GetUnknown())
	return to.Interface().(M)
}

// keyedStops gives every stop one, so that a repeated resume lifts no hold that was placed in between.
type keyedStops struct{ rpc.StopServiceClient }

func (s keyedStops) Pause(ctx context.Context, request *pb.StopRequest) (*pb.Receipt, error) {
	return s.StopServiceClient.Pause(ctx, keyedStop(request))
}

func (s keyedStops) Revoke(ctx context.Context, request *pb.StopRequest) (*pb.Receipt, error) {
	return s.StopServiceClient.Revoke(ctx, keyedStop(request))
}

func (s keyedStops) Resume(ctx context.Context, request *pb.StopRequest) (*pb.Receipt, error) {
	return s.StopServiceClient.Resume(ctx, keyedStop(request))
}

func keyedStop(request *pb.StopRequest) *pb.StopRequest {
	if request != nil && request.GetIdempotencyKey() == "" {
		request = proto.CloneOf(request)
		request.IdempotencyKey = rand.Text()
	}
	return request
}

// keyedGuest names every process, so that a repeat finds it started.
type keyedGuest struct{ rpc.GuestServiceClient }

func (g keyedGuest) StartProcess(ctx context.Context, request *pb.StartProcessRequest) (*pb.StartProcessResponse, error) {
	if request != nil && request.GetProcess() == "" {
		request = proto.CloneOf(request)
		request.Process = "p-" + random.Text(16)
	}
	return g.GuestServiceClient.StartProcess(ctx, request)
}
