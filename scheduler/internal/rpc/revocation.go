package rpc

import (
	"context"
	"errors"
	"strings"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/identity"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/signing"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	heartbeatPeriod = time.Second
	// minWatchPause keeps each watcher to a small share of a busy leader.
	minWatchPause    = 20 * time.Millisecond
	maxIDsPerMessage = 10_000
)

// relyingParty is the destination on whose behalf a verifier asks.
type relyingParty struct{ tenant, name string }

func relyingPartyOf(ctx context.Context, destination string) (relyingParty, error) {
	tenant, name, ok := strings.Cut(destination, "/")
	if !ok {
		return relyingParty{}, invalid("write the destination as TENANT/NAME")
	}
	if caller := authz.CallerOf(ctx); caller.Confined() && caller.Tenant != tenant {
		return relyingParty{}, caller.Outside("destination " + destination)
	}
	return relyingParty{tenant, name}, nil
}

func (p relyingParty) origin(s *state.State) (string, error) {
	current, _ := s.Fleet()
	if tenant := current.Tenants[p.tenant]; tenant != nil && tenant.Destinations[p.name] != nil {
		return tenant.Destinations[p.name].GetUrl(), nil
	}
	return "", transport.Errorf(connect.CodeNotFound, "there is no destination %.160q; see `bulkhead fleet show`", p.tenant+"/"+p.name)
}

func (p relyingParty) expired(s *state.State) bool {
	current, _ := s.Fleet()
	tenant := current.Tenants[p.tenant]
	if tenant == nil {
		return false
	}
	expires := tenant.Destinations[p.name].GetExpires()
	return expires != nil && !time.Now().Before(expires.AsTime())
}

func (v identityService) Introspect(ctx context.Context, request *pb.IntrospectRequest) (*pb.IntrospectResponse, error) {
	party, err := relyingPartyOf(ctx, request.GetDestination())
	if err != nil {
		return nil, err
	}
	if (request.GetToken() == "") == (request.GetChain() == "") {
		return nil, invalid("give a token or a chain, and not both")
	}
	origin, originErr := state.Query(v.State, party.origin)
	keys, keysErr := v.Keys.Current()
	if err := errors.Join(originErr, keysErr); err != nil {
		return nil, err
	}
	id, err := verify(request, keys, party, origin)
	if err != nil {
		return &pb.IntrospectResponse{Reason: transport.Clip(err.Error(), maxReasonBytes)}, nil
	}
	return state.Query(v.State, func(s *state.State) (*pb.IntrospectResponse, error) {
		if party.expired(s) {
			return &pb.IntrospectResponse{Reason: "the destination has expired"}, nil
		}
		session, err := s.Session(id.Session())
		if err != nil || !s.Accepts(session, party.tenant, party.name) {
			return &pb.IntrospectResponse{Reason: "its session is held, has ended, or is no longer granted the destination"}, nil
		}
		spec := session.Spec
		return &pb.IntrospectResponse{Active: true, SpiffeId: id.String(), Session: session.ID, Pool: spec.GetPool(), User: spec.GetUser(), Params: spec.GetParams()}, nil
	})
}

func verify(request *pb.IntrospectRequest, keys *signing.Set, party relyingParty, origin string) (identity.ID, error) {
	if request.GetToken() != "" {
		return identity.VerifyJWT(strings.TrimSpace(request.GetToken()), keys.Bundle, party.tenant, origin)
	}
	chain, err := pki.ParseCertificates([]byte(request.GetChain()))
	if err != nil {
		return identity.ID{}, err
	}
	return identity.VerifyX509(chain, keys.Bundle, party.tenant, party.name)
}

// WatchRevocations lists who is accepted and not who is revoked, so that a session which a restore
// has forgotten, or that ended long ago, is refused too.
func (v identityService) WatchRevocations(ctx context.Context, request *pb.WatchRevocationsRequest, stream *connect.ServerStream[pb.WatchRevocationsResponse]) error {
	began := time.Now()
	party, err := relyingPartyOf(ctx, request.GetDestination())
	if err != nil {
		return err
	}
	roll := roll{party: party, accepted: map[string]bool{}}
	for sent := began.Add(-heartbeatPeriod); ; {
		asked := time.Now()
		// A deposed leader would go on vouching for sessions that its successor has revoked.
		if err := v.Raft.ConfirmLeader(ctx); err != nil {
			return err
		}
		news, changed, err := roll.update(v.Backend)
		took := time.Since(asked)
		if err == nil && (len(news.GetAccepted())+len(news.GetRevoked()) > 0 || news.GetBundle() != nil || time.Since(sent) >= heartbeatPeriod/2) {
			news.CurrentAt, sent = durationpb.New(asked.Sub(began)), time.Now()
			err = sendInParts(stream, news)
		}
		if err != nil {
			return err
		}
		rested := time.After(min(max(minWatchPause, 10*took), heartbeatPeriod/2))
		select {
		case <-changed:
			<-rested
		case <-time.After(heartbeatPeriod / 2):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func sendInParts(stream *connect.ServerStream[pb.WatchRevocationsResponse], news *pb.WatchRevocationsResponse) error {
	for len(news.Revoked)+len(news.Accepted) > maxIDsPerMessage {
		part, revoked := &pb.WatchRevocationsResponse{}, min(len(news.Revoked), maxIDsPerMessage)
		part.Revoked, news.Revoked = news.Revoked[:revoked], news.Revoked[revoked:]
		part.Accepted, news.Accepted = news.Accepted[:maxIDsPerMessage-revoked], news.Accepted[maxIDsPerMessage-revoked:]
		if err := stream.Send(part); err != nil {
			return err
		}
	}
	return stream.Send(news)
}

// roll is what one verifier has been told.
type roll struct {
	party    relyingParty
	accepted map[string]bool
	cursor   state.Cursor
	revision uint64
	origin   string
	expired  bool
	keys     *signing.Set
}

func (r *roll) update(b *Backend) (news *pb.WatchRevocationsResponse, changed <-chan struct{}, err error) {
	news, told := &pb.WatchRevocationsResponse{}, r.origin
	changed = b.State.ReadSince(&r.cursor, func(s *state.State, touched []string, all bool) {
		if r.origin, err = r.party.origin(s); err != nil {
			return
		}
		if expired := r.party.expired(s); expired != r.expired {
			r.expired, all = expired, true
		}
		for _, id := range touched {
			r.judge(s, id, news)
		}
		if _, revision := s.Fleet(); all || revision != r.revision {
			r.revision = revision
			for id := range r.accepted {
				r.judge(s, id, news)
			}
			for session := range s.Sessions(0) {
				if session.Tenant() == r.party.tenant {
					r.judge(s, session.ID, news)
				}
			}
		}
	})
	if err != nil {
		return nil, nil, err
	}
	keys, err := b.Keys.Current()
	if err == nil && (keys != r.keys || r.origin != told) {
		r.keys, news.Bundle, news.Origin = keys, keys.Published, r.origin
	}
	return news, changed, err
}

func (r *roll) judge(s *state.State, id string, news *pb.WatchRevocationsResponse) {
	session, err := s.Session(id)
	switch accepts := err == nil && !r.expired && s.Accepts(session, r.party.tenant, r.party.name); {
	case accepts && !r.accepted[id]:
		r.accepted[id], news.Accepted = true, append(news.Accepted, id)
	case !accepts && r.accepted[id]:
		delete(r.accepted, id)
		news.Revoked = append(news.Revoked, id)
	}
}
