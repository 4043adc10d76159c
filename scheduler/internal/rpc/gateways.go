package rpc

import (
	"context"
	"time"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

type gatewayService struct{ *Backend }

func (v gatewayService) CreateGatewayToken(ctx context.Context, request *pb.CreateGatewayTokenRequest) (*pb.JoinToken, error) {
	return v.newJoinToken(ctx, "bhg_", request.GetTtl(), &wire.JoinGrant{Gateway: true, Nodes: 1})
}

func (v gatewayService) ListGateways(context.Context, *pb.ListGatewaysRequest) (*pb.ListGatewaysResponse, error) {
	list := &pb.ListGatewaysResponse{}
	v.State.Read(func(s *state.State) {
		for _, gateway := range s.Gateways() {
			list.Gateways = append(list.Gateways, v.Presence.DescribeGateway(gateway))
		}
	})
	return list, nil
}

func (v gatewayService) DrainGateway(ctx context.Context, request *pb.DrainGatewayRequest) (*pb.Gateway, error) {
	return v.change(ctx, &wire.ChangeGateway{Name: request.GetName(), Change: &wire.ChangeGateway_Draining{Draining: !request.GetCancel()}})
}

func (v gatewayService) ConfirmGateway(ctx context.Context, request *pb.ConfirmGatewayRequest) (*pb.Gateway, error) {
	return v.change(ctx, &wire.ChangeGateway{Name: request.GetName(), Change: &wire.ChangeGateway_Confirm{Confirm: true}})
}

func (v gatewayService) RevokeGateway(ctx context.Context, request *pb.RevokeGatewayRequest) (*pb.Gateway, error) {
	return v.change(ctx, &wire.ChangeGateway{Name: request.GetName(), Change: &wire.ChangeGateway_Revoke{Revoke: true}})
}

// RemoveGateway revokes first, and then waits out the last lease: receipts stop listing the gateway
// only when it can forward nothing.
func (v gatewayService) RemoveGateway(ctx context.Context, request *pb.RemoveGatewayRequest) (*pb.RemoveGatewayResponse, error) {
	gateway, err := v.find(request.GetName())
	if err != nil {
		return nil, err
	}
	name, key := gateway.GetName(), state.GatewayKey(gateway.GetName())
	if !gateway.GetRevoked() {
		if !v.Presence.Away(key) {
			return nil, transport.Refuse(connect.CodeFailedPrecondition, &pb.Refusal{Reason: api.RefusalInUse},
				"cannot remove gateway %s: it may still hold a lease; stop it and wait for that to end, or run `bulkhead gateway revoke %[1]s`", name)
		}
		if err := v.propose(ctx, gateway, &wire.ChangeGateway{Name: name, Change: &wire.ChangeGateway_Revoke{Revoke: true}}); err != nil {
			return nil, err
		}
	}
	var lease time.Duration
	v.State.Read(func(s *state.State) { lease = s.Cluster().GetLease().AsDuration() })
	select {
	case <-time.After(lease - v.Presence.Silence(key)):
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if err := v.propose(ctx, gateway, &wire.ChangeGateway{Name: name, Change: &wire.ChangeGateway_Remove{Remove: true}}); err != nil {
		return nil, err
	}
	v.Presence.Forget(key)
	return &pb.RemoveGatewayResponse{}, nil
}

func (v gatewayService) find(name string) (*wire.GatewayRecord, error) {
	return state.Query(v.State, func(s *state.State) (*wire.GatewayRecord, error) { return s.Gateway(name) })
}

func (v gatewayService) propose(ctx context.Context, gateway *wire.GatewayRecord, change *wire.ChangeGateway) error {
	change.Enrolment = state.GatewayIdentity(gateway).Enrolment
	_, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_ChangeGateway{ChangeGateway: change}})
	return err
}

func (v gatewayService) change(ctx context.Context, change *wire.ChangeGateway) (*pb.Gateway, error) {
	gateway, err := v.find(change.GetName())
	if err != nil {
		return nil, err
	}
	if err := v.propose(ctx, gateway, change); err != nil {
		return nil, err
	}
	if gateway, err = v.find(change.GetName()); err != nil {
		return nil, err
	}
	return v.Presence.DescribeGateway(gateway), nil
}
