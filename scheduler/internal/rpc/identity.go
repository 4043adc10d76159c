package rpc

import (
	"context"
	"slices"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/identity"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

type identityService struct{ *Backend }

// entitlement is a session's right, at this moment, to an identity for one destination.
type entitlement struct {
	session identity.ID
	origin  string
}

// entitle confirms leadership first: a deposed leader would not know of a newer hold. An SVID
// works without a gateway, so a supervised session's goes only to the roles that need it to make a call through one.
func (v identityService) entitle(ctx context.Context, id, destination string, onTheWay ...authz.Role) (entitlement, error) {
	if err := v.Raft.ConfirmLeader(ctx); err != nil {
		return entitlement{}, err
	}
	caller := authz.CallerOf(ctx)
	return state.Query(v.State, func(s *state.State) (entitlement, error) {
		if err := caller.CheckGateway(s); err != nil {
			return entitlement{}, err
		}
		session, err := caller.Session(s, id)
		// One answer for another node's session and for none, so that a node cannot probe for ids.
		if caller.Role == authz.Node && (err != nil || session.Placement.Node != caller.Name) {
			return entitlement{}, transport.Errorf(connect.CodePermissionDenied, "that session is not on node %s", caller.Name)
		}
		if err != nil {
			return entitlement{}, err
		}
		if err := s.CheckLive(session, "issue an identity for"); err != nil {
			return entitlement{}, err
		}
		if decoy := session.GrantedDecoy(destination); decoy != nil {
			subject, err := s.IdentityOf(session)
			return entitlement{subject, decoy.GetUrl()}, err
		}
		if err := s.CheckUnsupervised(session, "hand out an identity of", "it could be used where nobody approves"); err != nil && !slices.Contains(onTheWay, caller.Role) {
			return entitlement{}, err
		}
		// The pool as it is now, not as it was placed: a removed grant is lost at once.
		current, _ := s.Fleet()
		if pool := session.Spec.GetPool(); !current.Pools[pool].Grants(destination) {
			return entitlement{}, transport.Refuse(connect.CodePermissionDenied, &pb.Refusal{Reason: api.RefusalNotGranted},
				"pool %s was not granted destination %.64q; add one of its tools to the pool's `tools`", pool, destination)
		}
		subject, err := s.IdentityOf(session)
		return entitlement{subject, current.Tenants[session.Tenant()].Destinations[destination].GetUrl()}, err
	})
}

func (v identityService) IssueX509SVID(ctx context.Context, request *pb.IssueX509SVIDRequest) (*pb.X509SVID, error) {
	key, err := pki.ParseCSR([]byte(request.GetCsr()))
	if err != nil {
		return nil, invalid("%w", err)
	}
	// Read before the check, so that no identity outlasts a hold by more than its lifetime.
	now := time.Now()
	right, err := v.entitle(ctx, request.GetSession(), request.GetDestination(), authz.Node, authz.Gateway)
	if err != nil {
		return nil, err
	}
	id, err := right.session.ForDestination(request.GetDestination())
	if err != nil {
		return nil, err
	}
	keys, err := v.Keys.Current()
	if err != nil {
		return nil, err
	}
	leaf, err := keys.Issuer.SignX509(id, key, now)
	if err != nil {
		return nil, err
	}
	return &pb.X509SVID{SpiffeId: id.String(), Chain: string(pki.EncodeCertificate(leaf.Raw)) + keys.Chain, ExpiresAt: timestamppb.New(leaf.NotAfter)}, nil
}

func (v identityService) IssueJWTSVID(ctx context.Context, request *pb.IssueJWTSVIDRequest) (*pb.JWTSVID, error) {
	now := time.Now()
	right, err := v.entitle(ctx, request.GetSession(), request.GetDestination(), authz.Gateway)
	if err != nil {
		return nil, err
	}
	keys, err := v.Keys.Current()
	if err != nil {
		return nil, err
	}
	token, expires, err := keys.Issuer.SignJWT(right.session, right.origin, now)
	if err != nil {
		return nil, err
	}
	return &pb.JWTSVID{SpiffeId: right.session.String(), Audience: right.origin, Token: token, ExpiresAt: timestamppb.New(expires)}, nil
}

func (v identityService) GetBundle(context.Context, *pb.GetBundleRequest) (*pb.Bundle, error) {
	keys, err := v.Keys.Current()
	if err != nil {
		return nil, err
	}
	return keys.Published, nil
}

func (v identityService) RotateKeys(ctx context.Context, request *pb.RotateKeysRequest) (*pb.RotateKeysResponse, error) {
	id, signsIn, err := v.Rotator.Rotate(ctx, request.GetCompromised())
	return &pb.RotateKeysResponse{KeyId: id, SignsIn: durationpb.New(signsIn)}, err
}
