package rpc

import (
	"cmp"
	"context"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
)

const (
	defaultJoinTTL      = time.Hour
	maxJoinTTL          = 30 * 24 * time.Hour
	defaultMaxCPUs      = 1024
	defaultMaxMemoryMiB = 16 << 20
)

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

func (v nodeService) ListJoinTokens(context.Context, *pb.ListJoinTokensRequest) (*pb.ListJoinTokensResponse, error) {
	return nil, invalid("PLACEHOLDER")
}

func (v nodeService) RevokeJoinToken(context.Context, *pb.RevokeJoinTokenRequest) (*pb.RevokeJoinTokenResponse, error) {
	return nil, invalid("PLACEHOLDER")
}
