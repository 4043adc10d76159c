package rpc

import (
	"context"
	"slices"
	"strings"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

var artifactStates = []string{
	api.ArtifactClean, api.ArtifactFlagged, api.ArtifactApproved, api.ArtifactRejected,
	api.ArtifactMissing, api.ArtifactFailed, api.ArtifactExpired, api.ArtifactLost,
}

type artifactService struct{ *Backend }

func describeArtifact(s *state.State, caller authz.Caller, record *wire.ArtifactRecord, now time.Time) *pb.Artifact {
	artifact := proto.CloneOf(record.GetArtifact())
	if artifact.State = s.ArtifactState(record, now); artifact.State == api.ArtifactLost {
		artifact.Reason = "node " + artifact.Node + " was revoked, released or removed"
	}
	if artifact.Review != nil && caller.Confined() && !record.GetReviewedByTenant() {
		artifact.Review.Who = "an operator"
	}
	return artifact
}

func (v artifactService) GetArtifact(ctx context.Context, request *pb.GetArtifactRequest) (*pb.Artifact, error) {
	caller := authz.CallerOf(ctx)
	return state.Query(v.State, func(s *state.State) (*pb.Artifact, error) {
		record, err := caller.Artifact(s, request.GetId())
		if err != nil {
			return nil, err
		}
		return describeArtifact(s, caller, record, time.Now()), nil
	})
}

func (v artifactService) ListArtifacts(ctx context.Context, request *pb.ListArtifactsRequest) (*pb.ListArtifactsResponse, error) {
	caller, now := authz.CallerOf(ctx), time.Now()
	if err := checkArtifactFilter(caller, request); err != nil {
		return nil, err
	}
	after, err := parsePageToken(request.GetPageToken())
	if err != nil {
		return nil, err
	}
	page := &pb.ListArtifactsResponse{}
	v.State.Read(func(s *state.State) {
		for _, record := range s.Artifacts(request.GetSession(), after) {
			pool, states := record.GetArtifact().GetPool(), request.GetStates()
			if !caller.OwnsPool(pool) || request.GetPool() != "" && pool != request.GetPool() ||
				len(states) > 0 && !slices.Contains(states, s.ArtifactState(record, now)) {
				continue
			}
			if len(page.Artifacts) == pageSize(request.GetPageSize()) {
				page.NextPageToken = pageToken(after)
				return
			}
			page.Artifacts, after = append(page.Artifacts, describeArtifact(s, caller, record, now)), record.GetSequence()
		}
	})
	return page, nil
}

func checkArtifactFilter(caller authz.Caller, request *pb.ListArtifactsRequest) error {
	if states := request.GetStates(); len(states) > len(artifactStates) || slices.ContainsFunc(states, func(word string) bool { return !slices.Contains(artifactStates, word) }) {
		return invalid("an artifact's state is one of %s; name each at most once", strings.Join(artifactStates, ", "))
	}
	if pool := request.GetPool(); pool != "" {
		if _, _, err := fleet.SplitPool(pool); err != nil {
			return invalid("%w", err)
		}
		if !caller.OwnsPool(pool) {
			return caller.Outside("pool " + pool)
		}
	}
	return nil
}

func (v artifactService) ApproveArtifact(ctx context.Context, request *pb.ReviewArtifactRequest) (*pb.Artifact, error) {
	return v.review(ctx, request, true)
}

func (v artifactService) RejectArtifact(ctx context.Context, request *pb.ReviewArtifactRequest) (*pb.Artifact, error) {
	return v.review(ctx, request, false)
}

func (v artifactService) review(ctx context.Context, request *pb.ReviewArtifactRequest, approve bool) (*pb.Artifact, error) {
	if err := checkText("reason", request.GetReason()); err != nil {
		return nil, invalid("%w", err)
	}
	caller, named := authz.CallerOf(ctx), &pb.GetArtifactRequest{Id: request.GetId()}
	artifact, err := v.GetArtifact(ctx, named)
	if err != nil {
		return nil, err
	}
	if word := artifact.GetState(); word == api.ArtifactExpired || word == api.ArtifactLost {
		return nil, transport.Errorf(connect.CodeFailedPrecondition, "cannot review artifact %s: it is %s; run the session again", artifact.GetId(), word)
	}
	review := &wire.ReviewArtifact{Id: request.GetId(), Approve: approve, Who: caller.Name, Role: string(caller.Role), Reason: request.GetReason()}
	if _, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_ReviewArtifact{ReviewArtifact: review}}); err != nil {
		return nil, err
	}
	return v.GetArtifact(ctx, named)
}
