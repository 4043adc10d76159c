package rpc

import (
	"cmp"
	"context"
	"crypto/sha256"
	"slices"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	maxBatchSessions = 10_000
	defaultGrace     = 10 * time.Second
	maxGrace         = 10 * time.Minute
	// maxPageBytes closes a page or a watch message early when its sessions are large.
	maxPageBytes = 2 << 20
)

type sessionService struct{ *Backend }

func (v sessionService) CreateSessions(ctx context.Context, request *pb.CreateSessionsRequest) (*pb.CreateSessionsResponse, error) {
	caller := authz.CallerOf(ctx)
	create, err := createCommand(caller, request)
	if err != nil {
		return nil, err
	}
	for _, spec := range create.GetSpecs() {
		if err := checkDrillSpec(caller, spec); err != nil {
			return nil, err
		}
		spec.Traceparent = cmp.Or(spec.GetTraceparent(), authz.TraceparentOf(ctx))
	}
	if err := v.sealFirstSecrets(caller, create, request.GetSecrets()); err != nil {
		return nil, err
	}
	if v.State.Read(func(s *state.State) { err = checkConfined(s, caller, request.GetSessions()) }); err != nil {
		return nil, err
	}
	result, err := v.Dispatcher.Create(ctx, create)
	if err != nil {
		return nil, err
	}
	described := make([]*pb.Session, 0, len(result.Sessions))
	// A page at a time, so that neither a stop nor a placement waits for a large answer.
	for ids := range slices.Chunk(result.Sessions, maxPageSize) {
		v.State.Read(func(s *state.State) {
			for _, id := range ids {
				if session, err := caller.Session(s, id); err == nil {
					described = append(described, s.Describe(session))
				} else {
					described = append(described, &pb.Session{Id: id})
				}
			}
		})
	}
	return &pb.CreateSessionsResponse{Sessions: described}, nil
}

// checkConfined answers alike for another's pool or node and for none, before the state machine can tell them apart.
func checkConfined(s *state.State, caller authz.Caller, specs []*pb.SessionSpec) error {
	for _, spec := range specs {
		if !caller.OwnsPool(spec.GetPool()) {
			return caller.Outside("pool " + spec.GetPool())
		}
		if node := spec.GetNode(); node != "" && caller.Confined() && !s.Serves(node, caller.Tenant) {
			return transport.Errorf(connect.CodeNotFound, "tenant %s has no node %.64q; name one that is shared or its own, or none", caller.Tenant, node)
		}
	}
	return nil
}

func createCommand(caller authz.Caller, request *pb.CreateSessionsRequest) (*wire.CreateSessions, error) {
	specs := request.GetSessions()
	if len(specs) == 0 || len(specs) > maxBatchSessions {
		return nil, invalid("a request creates from 1 to %d sessions, not %d", maxBatchSessions, len(specs))
	}
	create := &wire.CreateSessions{Specs: specs}
	for i, spec := range specs {
		if err := checkSpec(spec); err != nil {
			return nil, invalid("cannot create session %d of %d: %w", i+1, len(specs), err)
		}
		create.Ids = append(create.Ids, newID("s-"))
	}
	if key := request.GetIdempotencyKey(); key != "" {
		if err := checkText("idempotency_key", key); err != nil {
			return nil, invalid("%w", err)
		}
		content, err := proto.MarshalOptions{Deterministic: true}.Marshal(withoutValues(request))
		if err != nil {
			return nil, err
		}
		// Each caller has keys of its own, so that none can find or block another's.
		digest := sha256.Sum256(content)
		create.Key, create.Digest = caller.Name+"\n"+key, digest[:]
	}
	return create, nil
}

func (v sessionService) GetSession(ctx context.Context, request *pb.GetSessionRequest) (*pb.Session, error) {
	return v.describe(ctx, request.GetId())
}

func (v sessionService) describe(ctx context.Context, id string) (*pb.Session, error) {
	return state.Query(v.State, func(s *state.State) (*pb.Session, error) {
		session, err := authz.CallerOf(ctx).Session(s, id)
		if err != nil {
			return nil, err
		}
		return s.Describe(session), nil
	})
}

func (v sessionService) ListSessions(ctx context.Context, request *pb.ListSessionsRequest) (*pb.ListSessionsResponse, error) {
	filter, err := newFilter(authz.CallerOf(ctx), request.GetFilter())
	if err != nil {
		return nil, err
	}
	after, err := parsePageToken(request.GetPageToken())
	if err != nil {
		return nil, err
	}
	page, size := &pb.ListSessionsResponse{}, 0
	v.State.Read(func(s *state.State) {
		candidates := filter.candidates(s, after)
		if request.GetNewestFirst() {
			candidates = s.SessionsBefore(after)
		}
		for session := range candidates {
			if !filter.matches(s, session) {
				continue
			}
			if len(page.Sessions) == pageSize(request.GetPageSize()) || size >= maxPageBytes {
				page.NextPageToken = pageToken(after)
				return
			}
			described := s.Describe(session)
			page.Sessions, size, after = append(page.Sessions, described), size+proto.Size(described), session.Sequence
		}
	})
	return page, nil
}

func (v sessionService) ExplainSession(ctx context.Context, request *pb.ExplainSessionRequest) (*pb.Explanation, error) {
	return v.Dispatcher.Explain(authz.CallerOf(ctx), request.GetId())
}

func (v sessionService) SetSessionTimeout(ctx context.Context, request *pb.SetSessionTimeoutRequest) (*pb.Session, error) {
	if err := checkTimeout(request.GetTimeout()); err != nil {
		return nil, invalid("%w", err)
	}
	if _, err := v.describe(ctx, request.GetId()); err != nil {
		return nil, err
	}
	set := &wire.SetTimeout{Session: request.GetId(), Length: request.GetTimeout(), OnlyLonger: request.GetOnlyLonger()}
	if _, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_SetTimeout{SetTimeout: set}}); err != nil {
		return nil, err
	}
	return v.describe(ctx, request.GetId())
}

// checkStop keeps a harness from destroying a VM that somebody else has frozen, perhaps to look into it.
// Harnesses clean up after any error, and a pause causes one.
func (v sessionService) checkStop(caller authz.Caller, session *pb.Session) error {
	if caller.Role != authz.Harness || session.GetNode() == "" || session.GetState() == api.SessionStopping || api.Ended(session.GetState()) {
		return nil
	}
	holds, local := slices.Clone(session.GetHolds()), v.Presence.LocalHolds()
	v.State.Read(func(s *state.State) {
		for _, hold := range local {
			if hold.GetNode() == session.GetNode() && s.HoldsLocally(hold, fleet.Scope{Kind: api.ScopeSession, Name: session.GetId()}) {
				holds = append(holds, hold)
			}
		}
	})
	for _, hold := range holds {
		if kind := hold.GetKind(); kind != api.HoldHarness && kind != api.HoldRamp {
			return transport.Refuse(connect.CodeFailedPrecondition, &pb.Refusal{Reason: api.RefusalHeld, Holds: session.GetHolds()},
				"a harness cannot stop session %s, which has a hold of kind %s; ask an operator to resume or stop it", session.GetId(), kind)
		}
	}
	return nil
}

func (v sessionService) StopSession(ctx context.Context, request *pb.StopSessionRequest) (*pb.Session, error) {
	grace, err := durationOr("grace", request.GetGrace(), defaultGrace, maxGrace)
	if err != nil {
		return nil, err
	}
	session, err := v.describe(ctx, request.GetId())
	if err := cmp.Or(err, v.checkStop(authz.CallerOf(ctx), session)); err != nil {
		return nil, err
	}
	// The session's tenant reads who stopped it.
	seen := state.ForTenants(&pb.Hold{Kind: authz.CallerOf(ctx).HoldKind(), Who: authz.CallerOf(ctx).Name})
	stop := &wire.StopSession{Session: request.GetId(), Grace: durationpb.New(grace), Who: seen.GetWho()}
	if authz.CallerOf(ctx).Driver() {
		stop.Who = state.WhoNomad
	}
	if _, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_StopSession{StopSession: stop}}); err != nil {
		return nil, err
	}
	return v.describe(ctx, request.GetId())
}
