package rpc

import (
	"context"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	maxDrainDeadline = 30 * 24 * time.Hour
	maxReleaseWait   = time.Hour
)

func (v nodeService) DrainNode(ctx context.Context, request *pb.DrainNodeRequest) (*pb.Node, error) {
	if _, err := durationOr("deadline", request.GetDeadline(), 0, maxDrainDeadline); err != nil {
		return nil, err
	}
	drain := &wire.DrainNode{Name: request.GetName(), Who: authz.CallerOf(ctx).Name, Deadline: request.GetDeadline(), Grace: durationpb.New(defaultGrace)}
	if _, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_DrainNode{DrainNode: drain}}); err != nil {
		return nil, err
	}
	return v.GetNode(ctx, &pb.GetNodeRequest{Name: request.GetName()})
}

func (v nodeService) CancelDrain(ctx context.Context, request *pb.CancelDrainRequest) (*pb.Node, error) {
	cancel := &wire.CancelDrain{Name: request.GetName()}
	if _, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_CancelDrain{CancelDrain: cancel}}); err != nil {
		return nil, err
	}
	return v.GetNode(ctx, &pb.GetNodeRequest{Name: request.GetName()})
}

// ReleaseNode goes by the record of the erasure. That the node is gone would prove nothing: RemoveNode does that too.
func (v nodeService) ReleaseNode(ctx context.Context, request *pb.ReleaseNodeRequest) (*pb.NodeRelease, error) {
	wait, err := durationOr("wait", request.GetWait(), 0, maxReleaseWait)
	if err != nil {
		return nil, err
	}
	order := &wire.ReleaseNode{Name: request.GetName()}
	if _, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_ReleaseNode{ReleaseNode: order}}); err != nil {
		return nil, err
	}
	waiting, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	var release *pb.NodeRelease
	// It fails only when the wait is over, and then the release as it stands is the answer.
	_ = v.State.Await(waiting, func(s *state.State) (bool, error) {
		release = s.ReleaseOf(request.GetName())
		return release == nil || release.GetErasedAt() != nil, nil
	})
	if release == nil {
		return nil, transport.Errorf(connect.CodeAborted,
			"node %s was revoked or removed before it confirmed its erasure; run `bulkhead node wipe --all` on its host", request.GetName())
	}
	return release, ctx.Err()
}
