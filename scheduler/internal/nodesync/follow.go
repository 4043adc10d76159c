package nodesync

import (
	"context"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// Follow ends when its node is revoked. A slow node is sent fewer, larger changes; nothing queues for it.
func (v *Service) Follow(ctx context.Context, request *wire.FollowRequest, stream *connect.ServerStream[wire.FollowResponse]) error {
	if isGateway(ctx) {
		return v.followGateway(ctx, stream.Send)
	}
	if err := v.outrank(ctx, request.GetSeen()); err != nil {
		return err
	}
	caller := authz.CallerOf(ctx)
	ctx, done := v.allowanceOf(caller.Name).admitFollow(ctx)
	defer done()
	view := state.ResumeView(request.GetMark())
	for {
		changed := v.State.NodeChanged(caller.Name)
		update, err := state.Query(v.State, func(s *state.State) (*wire.FollowResponse, error) {
			node, err := caller.Node(s)
			if err != nil {
				return nil, err
			}
			return view.Next(s, node), nil
		})
		if err == nil && update != nil {
			update.Term = v.Presence.term
			update.OmitRepeatedPools()
			err = stream.Send(update)
			view.Recycle(update)
		}
		if err != nil {
			return err
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// Renew reads the position only after leadership is confirmed, so that it covers every acknowledged hold.
func (v *Service) Renew(ctx context.Context, request *wire.RenewRequest) (*wire.RenewResponse, error) {
	if err := v.Raft.ConfirmLeader(ctx); err != nil {
		return nil, err
	}
	return state.Query(v.State, func(s *state.State) (*wire.RenewResponse, error) {
		if isGateway(ctx) {
			return v.renewGateway(s, authz.CallerOf(ctx), request)
		}
		node, err := authz.CallerOf(ctx).Node(s)
		if err != nil {
			return nil, err
		}
		v.Presence.renewed(node.Name, request)
		return &wire.RenewResponse{
			Lease: durationpb.New(v.Presence.lease), Position: s.LeasePosition(node), Servers: v.Servers(), Term: v.Presence.term,
			Gateways: v.Presence.openGateways(s),
		}, nil
	})
}
