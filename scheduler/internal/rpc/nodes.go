package rpc

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	defaultJoinTTL      = time.Hour
	maxJoinTTL          = 30 * 24 * time.Hour
	defaultMaxCPUs      = 1024
	defaultMaxMemoryMiB = 16 << 20
)

var nodeStates = []string{
	api.NodeReady, api.NodeUnfit, api.NodeUnreachable, api.NodeDraining, api.NodeDrained, api.NodeReleasing, api.NodePaused, api.NodeRevoked,
}

type nodeService struct{ *Backend }

func (v nodeService) CreateJoinToken(ctx context.Context, request *pb.CreateJoinTokenRequest) (*pb.JoinToken, error) {
	partition := request.GetPartition()
	if err := cmp.Or(wire.DecodePartition(partition).Validate(), fleet.ValidateName(partition.GetTenancy())); err != nil {
		return nil, invalid("cannot use that partition: %w", err)
	}
	ttl, err := durationOr("ttl", request.GetTtl(), defaultJoinTTL, maxJoinTTL)
	if err != nil {
		return nil, err
	}
	if ttl == 0 {
		return nil, invalid("a token with a ttl of 0s could never be used; leave ttl out for %s", defaultJoinTTL)
	}
	token, hash := authz.NewToken("bhj_")
	expires := time.Now().Add(ttl)
	grant := &wire.JoinGrant{
		TokenHash: hash, Partition: partition, ExpiresUnixNano: expires.UnixNano(),
		MaxCpus: cmp.Or(request.GetMaxCpus(), defaultMaxCPUs), MaxMemoryMib: cmp.Or(request.GetMaxMemoryMib(), defaultMaxMemoryMiB),
	}
	if _, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_AddJoinGrant{AddJoinGrant: grant}}); err != nil {
		return nil, err
	}
	return &pb.JoinToken{Token: token, Partition: partition, ExpiresAt: timestamppb.New(expires)}, nil
}

func (v nodeService) GetNode(_ context.Context, request *pb.GetNodeRequest) (*pb.Node, error) {
	return state.Query(v.State, func(s *state.State) (*pb.Node, error) {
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
	if word := request.GetState(); word != "" && !slices.Contains(nodeStates, word) {
		return nil, invalid("%.64q is no state; use one of %s", word, strings.Join(nodeStates, ", "))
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
	remove := &wire.RemoveNode{Name: request.GetName()}
	if _, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_RemoveNode{RemoveNode: remove}}); err != nil {
		return nil, err
	}
	v.Presence.Forget(request.GetName())
	v.Receipts.Forget(request.GetName())
	return &pb.RemoveNodeResponse{}, nil
}
