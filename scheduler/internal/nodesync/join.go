package nodesync

import (
	"context"
	"time"

	"connectrpc.com/connect"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// Join checks the token before it proposes, so that a stranger cannot grow the log.
func (v *Service) Join(ctx context.Context, request *wire.JoinRequest) (*wire.JoinResponse, error) {
	if err := fleet.ValidateName(request.GetName()); err != nil {
		return nil, transport.Errorf(connect.CodeInvalidArgument, "cannot use that node name: %w", err)
	}
	key, err := pki.ParseCSR(request.GetCsr())
	if err != nil {
		return nil, connect.NewError(connect.CodeInvalidArgument, err)
	}
	join := &wire.JoinNode{Name: request.GetName(), TokenHash: authz.Hash(request.GetToken())}
	if join.KeyHash, err = pki.KeyHash(key); err != nil {
		return nil, connect.NewError(connect.CodeInvalidArgument, err)
	}
	repeat, err := state.Query(v.State, func(s *state.State) (bool, error) { return s.CheckJoin(join, time.Now().UnixNano()) })
	if err == nil && !repeat {
		_, err = v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_JoinNode{JoinNode: join}})
	}
	if err != nil {
		return nil, err
	}

	partition, err := state.Query(v.State, func(s *state.State) (*pb.Partition, error) {
		node, err := s.Node(join.GetName())
		if err != nil {
			return nil, err
		}
		return node.Grant.GetPartition(), nil
	})
	if err != nil {
		return nil, err
	}
	certificate, err := v.CA.IssueNode(join.GetName(), key, time.Now())
	return &wire.JoinResponse{Certificate: certificate, Partition: partition}, err
}

// RenewCertificate is a PLACEHOLDER.
func (v *Service) RenewCertificate(context.Context, *wire.RenewCertificateRequest) (*wire.RenewCertificateResponse, error) {
	return nil, transport.Errorf(connect.CodeUnimplemented, "PLACEHOLDER")
}
