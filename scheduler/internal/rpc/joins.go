package rpc

import (
	"cmp"
	"context"
	"regexp"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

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
	maxJoinNodes        = 100_000
)

var joinTokenID = regexp.MustCompile(`^j-[0-9a-f]{16}$`)

func (v nodeService) CreateJoinToken(ctx context.Context, request *pb.CreateJoinTokenRequest) (*pb.JoinToken, error) {
	partition := request.GetPartition()
	if err := cmp.Or(wire.DecodePartition(partition).Validate(), fleet.ValidateName(partition.GetTenancy())); err != nil {
		return nil, invalid("cannot use that partition: %w", err)
	}
	if request.GetNodes() > maxJoinNodes {
		return nil, invalid("a token admits at most %d nodes; make several", maxJoinNodes)
	}
	return v.newJoinToken(ctx, "bhj_", request.GetTtl(), &wire.JoinGrant{
		Partition: partition, Nodes: max(request.GetNodes(), 1),
		MaxCpus: cmp.Or(request.GetMaxCpus(), defaultMaxCPUs), MaxMemoryMib: cmp.Or(request.GetMaxMemoryMib(), defaultMaxMemoryMiB),
	})
}

// newJoinToken completes a grant, and commits it.
func (b *Backend) newJoinToken(ctx context.Context, prefix string, asked *durationpb.Duration, grant *wire.JoinGrant) (*pb.JoinToken, error) {
	ttl, err := durationOr("ttl", asked, defaultJoinTTL, maxJoinTTL)
	if err != nil {
		return nil, err
	}
	if ttl == 0 {
		return nil, invalid("a token with a ttl of 0s could never be used; leave ttl out for %s", defaultJoinTTL)
	}
	secret, hash := authz.NewToken(prefix)
	grant.TokenHash, grant.ExpiresUnixNano, grant.CreatedBy = hash, time.Now().Add(ttl).UnixNano(), authz.CallerOf(ctx).Name
	if _, err := b.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_AddJoinGrant{AddJoinGrant: grant}}); err != nil {
		return nil, err
	}
	token := state.DescribeJoinToken(grant)
	token.Token = secret
	return token, nil
}

// ListJoinTokens uses the last id sent as its page token.
func (v nodeService) ListJoinTokens(_ context.Context, request *pb.ListJoinTokensRequest) (*pb.ListJoinTokensResponse, error) {
	var grants []*wire.JoinGrant
	v.State.Read(func(s *state.State) { grants = s.JoinGrants(time.Now().UnixNano()) })
	page := &pb.ListJoinTokensResponse{}
	for _, grant := range grants {
		if token := state.DescribeJoinToken(grant); token.GetId() > request.GetPageToken() {
			page.Tokens = append(page.Tokens, token)
		}
	}
	slices.SortFunc(page.Tokens, func(a, b *pb.JoinToken) int { return cmp.Compare(a.GetId(), b.GetId()) })
	if size := pageSize(request.GetPageSize()); len(page.Tokens) > size {
		page.Tokens, page.NextPageToken = page.Tokens[:size], page.Tokens[size-1].GetId()
	}
	return page, nil
}

// RevokeJoinToken checks the id's form, so that a secret given by mistake does not reach the Raft log.
func (v nodeService) RevokeJoinToken(ctx context.Context, request *pb.RevokeJoinTokenRequest) (*pb.RevokeJoinTokenResponse, error) {
	if !joinTokenID.MatchString(request.GetId()) {
		return nil, invalid("that is not a join token's id, which starts with j-; `bulkhead node token list` shows the ids")
	}
	revoke := &wire.RevokeJoinGrant{Id: request.GetId()}
	if _, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_RevokeJoinGrant{RevokeJoinGrant: revoke}}); err != nil {
		return nil, err
	}
	return &pb.RevokeJoinTokenResponse{}, nil
}
