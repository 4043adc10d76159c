package rpc

import (
	"context"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	rescueTokenTTL     = 24 * time.Hour
	maxServerNameBytes = 63
)

type rescueService struct{ *Backend }

// Rescue gives away nothing new: a server's certificate could write any entry to the log.
func (v rescueService) Rescue(ctx context.Context, request *wire.RescueRequest) (*wire.RescueResponse, error) {
	now := time.Now()
	secret, hash := authz.NewToken("bh_")
	token := &wire.Token{
		Hash: hash, Name: newID("rescue-"), Role: api.RoleOperator, CreatedBy: "server " + transport.Clip(request.GetServer(), maxServerNameBytes),
		CreatedUnixNano: now.UnixNano(), ExpiresUnixNano: now.Add(rescueTokenTTL).UnixNano(),
	}
	if _, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_AddRescueToken{AddRescueToken: token}}); err != nil {
		return nil, err
	}
	return &wire.RescueResponse{Created: &pb.CreateTokenResponse{Secret: secret, Token: state.DescribeToken(token, now)}}, nil
}
