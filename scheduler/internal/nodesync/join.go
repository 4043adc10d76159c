package nodesync

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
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

const (
	defaultCertificateLifetime = 30 * 24 * time.Hour
	// A certificate counts in whole seconds.
	minCertificateLifetime = 3 * time.Second
	maxCertificateLifetime = 365 * 24 * time.Hour
)

// CertificateLifetime checks a configured lifetime, and returns the default for zero.
func CertificateLifetime(configured time.Duration) (time.Duration, error) {
	lifetime := cmp.Or(configured, defaultCertificateLifetime)
	if lifetime < minCertificateLifetime || lifetime > maxCertificateLifetime {
		return 0, fmt.Errorf("cannot give nodes certificates that last %s: it must be from %s to %s", lifetime, minCertificateLifetime, maxCertificateLifetime)
	}
	return lifetime, nil
}

// Join checks the token before it proposes, so that a stranger cannot grow the log.
func (v *Service) Join(ctx context.Context, request *wire.JoinRequest) (*wire.JoinResponse, error) {
	if err := fleet.ValidateName(request.GetName()); err != nil {
		return nil, transport.Errorf(connect.CodeInvalidArgument, "cannot use that gateway or node name: %w", err)
	}
	key, err := pki.ParseCSR(request.GetCsr())
	if err != nil {
		return nil, connect.NewError(connect.CodeInvalidArgument, err)
	}
	join := &wire.JoinNode{Name: request.GetName(), TokenHash: authz.Hash(request.GetToken())}
	if join.KeyHash, err = pki.KeyHash(key); err != nil {
		return nil, connect.NewError(connect.CodeInvalidArgument, err)
	}
	if request.GetGateway() {
		return v.joinGateway(ctx, join, key)
	}
	repeat, err := state.Query(v.State, func(s *state.State) (bool, error) { return s.CheckJoin(join, time.Now().UnixNano()) })
	if err == nil && !repeat {
		_, err = v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_JoinNode{JoinNode: join}})
	}
	if err != nil {
		return nil, err
	}

	var joined pki.Node
	partition, err := state.Query(v.State, func(s *state.State) (*pb.Partition, error) {
		node, err := s.Node(join.GetName())
		if err != nil {
			return nil, err
		}
		if !bytes.Equal(node.KeyHash, join.GetKeyHash()) {
			return nil, transport.Errorf(connect.CodeAborted, "node %s was removed as it joined, and another has taken its name", node.Name)
		}
		joined = node.Identity()
		return node.Grant.GetPartition(), nil
	})
	if err != nil {
		return nil, err
	}
	certificate, err := v.CA.IssueNode(joined, key, time.Now(), v.CertificateLifetime)
	return &wire.JoinResponse{Certificate: certificate, Partition: partition}, err
}

// RenewCertificate writes nothing to the log. A deposed leader may answer it: a node that was revoked
// meanwhile is refused at each call, whichever certificate it shows.
func (v *Service) RenewCertificate(ctx context.Context, request *wire.RenewCertificateRequest) (*wire.RenewCertificateResponse, error) {
	key, err := pki.ParseCSR(request.GetCsr())
	if err != nil {
		return nil, connect.NewError(connect.CodeInvalidArgument, err)
	}
	if isGateway(ctx) {
		return v.recertifyGateway(ctx, key)
	}
	caller, err := state.Query(v.State, func(s *state.State) (pki.Node, error) {
		node, err := authz.CallerOf(ctx).Node(s)
		if err != nil {
			return pki.Node{}, err
		}
		return node.Identity(), nil
	})
	if err != nil {
		return nil, err
	}
	certificate, err := v.CA.IssueNode(caller, key, time.Now(), v.CertificateLifetime)
	return &wire.RenewCertificateResponse{Certificate: certificate}, err
}
