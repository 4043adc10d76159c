package rpc

import (
	"context"
	"slices"
	"strings"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

type nodeService struct{ *Backend }

func (v nodeService) GetNode(ctx context.Context, request *pb.GetNodeRequest) (*pb.Node, error) {
	return state.Query(v.State, func(s *state.State) (*pb.Node, error) {
		if err := authz.CallerOf(ctx).CheckOwns(s, fleet.Scope{Kind: api.ScopeNode, Name: request.GetName()}); err != nil {
			return nil, err
		}
		node, err := s.Node(request.GetName())
		if err != nil {
			return nil, err
		}
		return v.describe(s, node), nil
	})
}

func (v nodeService) describe(s *state.State, node *state.Node) *pb.Node {
	described := s.DescribeNode(node)
	described.State, described.Problem = v.Presence.StateOf(s, node)
	return described
}

// ListNodes uses the last name sent as its page token.
func (v nodeService) ListNodes(_ context.Context, request *pb.ListNodesRequest) (*pb.ListNodesResponse, error) {
	if word := request.GetState(); word != "" && !slices.Contains(fleet.NodeStates, word) {
		return nil, invalid("%.64q is no state; use one of %s", word, strings.Join(fleet.NodeStates, ", "))
	}
	page, want, after := &pb.ListNodesResponse{}, request.GetPartition(), request.GetPageToken()
	if err := wire.DecodePartition(want).Sensitivity.Validate(); err != nil && want.GetSensitivity() != "" {
		return nil, invalid("%w", err)
	}
	v.State.Read(func(s *state.State) {
		for _, node := range s.Nodes() {
			got := node.Grant.GetPartition()
			if node.Name <= after || !unsetOr(want.GetSensitivity(), got.GetSensitivity()) || !unsetOr(want.GetTenancy(), got.GetTenancy()) {
				continue
			}
			described := v.describe(s, node)
			if !unsetOr(request.GetState(), described.GetState()) {
				continue
			}
			if len(page.Nodes) == pageSize(request.GetPageSize()) {
				page.NextPageToken = after
				return
			}
			page.Nodes, after = append(page.Nodes, described), node.Name
		}
	})
	return page, nil
}

func (v nodeService) RemoveNode(ctx context.Context, request *pb.RemoveNodeRequest) (*pb.RemoveNodeResponse, error) {
	remove := &wire.RemoveNode{Name: request.GetName(), Unreachable: v.Presence.Away(request.GetName())}
	if _, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_RemoveNode{RemoveNode: remove}}); err != nil {
		return nil, err
	}
	v.Presence.Forget(request.GetName())
	return &pb.RemoveNodeResponse{}, nil
}
