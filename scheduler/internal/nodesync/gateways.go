package nodesync

import (
	"bytes"
	"context"
	"crypto"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// drainRenewals of a gateway take longer than one of a node, so by then each has heard of the drain.
const drainRenewals = 3

func isGateway(ctx context.Context) bool { return authz.CallerOf(ctx).Role == authz.Gateway }

func (v *Service) callingGateway(ctx context.Context) (*wire.GatewayRecord, error) {
	return state.Query(v.State, authz.CallerOf(ctx).Gateway)
}

func (v *Service) joinGateway(ctx context.Context, join *wire.JoinNode, key crypto.PublicKey) (*wire.JoinResponse, error) {
	repeat, err := state.Query(v.State, func(s *state.State) (bool, error) { return s.CheckGatewayJoin(join, time.Now().UnixNano()) })
	if err == nil && !repeat {
		_, err = v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_JoinGateway{JoinGateway: join}})
	}
	if err != nil {
		return nil, err
	}
	gateway, err := state.Query(v.State, func(s *state.State) (*wire.GatewayRecord, error) { return s.Gateway(join.GetName()) })
	if err != nil {
		return nil, err
	}
	if !bytes.Equal(gateway.GetKeyHash(), join.GetKeyHash()) {
		return nil, transport.Errorf(connect.CodeAborted, "gateway %s was removed as it joined, and another has taken its name", join.GetName())
	}
	certificate, err := v.CA.IssueGateway(state.GatewayIdentity(gateway), key, time.Now(), v.CertificateLifetime)
	return &wire.JoinResponse{Certificate: certificate}, err
}

func (v *Service) recertifyGateway(ctx context.Context, key crypto.PublicKey) (*wire.RenewCertificateResponse, error) {
	gateway, err := v.callingGateway(ctx)
	if err != nil {
		return nil, err
	}
	certificate, err := v.CA.IssueGateway(state.GatewayIdentity(gateway), key, time.Now(), v.CertificateLifetime)
	return &wire.RenewCertificateResponse{Certificate: certificate}, err
}

// registerGateway writes to the log only if the address is new.
func (v *Service) registerGateway(ctx context.Context, offer *wire.RegisterRequest) (*wire.RegisterResponse, error) {
	address := completeAddress(ctx, offer.GetAddress())
	if parsed, err := transport.ParseAddrs([]string{address}); err != nil || parsed[0] != address || len(address) > maxWordBytes {
		return nil, transport.Errorf(connect.CodeInvalidArgument, "a gateway's address must be HOST:PORT; check its --advertise")
	}
	gateway, err := v.callingGateway(ctx)
	if err != nil || gateway.GetAddress() == address {
		return &wire.RegisterResponse{}, err
	}
	if err := v.allowanceOf(state.GatewayKey(gateway.GetName())).admitOffer(); err != nil {
		return nil, err
	}
	change := &wire.ChangeGateway{Name: gateway.GetName(), Enrolment: state.GatewayIdentity(gateway).Enrolment, Change: &wire.ChangeGateway_Address{Address: address}}
	_, err = v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_ChangeGateway{ChangeGateway: change}})
	return &wire.RegisterResponse{}, err
}

// followGateway is the only place where a secret is unsealed. A suspended gateway is told of an empty
// fleet: if it is honest it then forgets every secret, and can confirm that it forwards nothing.
func (v *Service) followGateway(ctx context.Context, send func(*wire.FollowResponse) error) error {
	caller := authz.CallerOf(ctx)
	ctx, done := v.allowanceOf(caller.Holder()).admitFollow(ctx)
	defer done()
	var cursor state.EgressCursor
	view, suspended := &egressView{ring: v.Keyring}, false
	for {
		var news *state.EgressNews
		var err error
		last := &wire.FollowResponse{Term: v.Presence.term}
		changed := v.State.Read(func(s *state.State) {
			var gateway *wire.GatewayRecord
			if gateway, err = caller.Gateway(s); err != nil {
				return
			}
			if gateway.GetSuspended() != suspended {
				cursor, view, suspended = state.EgressCursor{}, &egressView{ring: v.Keyring}, !suspended
			}
			news, last.Suspended, last.Awaited = s.EgressSince(&cursor), suspended, s.Owes(caller.Holder())
		})
		if news != nil {
			if suspended {
				news = &state.EgressNews{Position: news.Position, Cluster: news.Cluster, Fleet: &fleet.Compiled{}}
			}
			err = view.tell(news, last, send)
		}
		if err != nil {
			return err
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (v *Service) renewGateway(s *state.State, caller authz.Caller, request *wire.RenewRequest) (*wire.RenewResponse, error) {
	gateway, err := caller.Gateway(s)
	if err != nil {
		return nil, err
	}
	v.Presence.gatewayRenewed(gateway, request)
	return &wire.RenewResponse{Lease: durationpb.New(v.Presence.lease), Position: s.GatewayLeasePosition(), Servers: v.Servers(), Term: v.Presence.term}, nil
}

func (v *Service) reportGateway(caller authz.Caller, claimed *wire.Progress) (*wire.ReportResponse, error) {
	progress, err := state.Query(v.State, func(s *state.State) (*wire.Progress, error) {
		gateway, err := caller.Gateway(s)
		progress := plausible(claimed, s.Position())
		if gateway.GetSuspended() {
			progress.Thawed = nil
		}
		return progress, err
	})
	if err != nil {
		return nil, err
	}
	v.Receipts.Advance(caller.Holder(), progress)
	return &wire.ReportResponse{}, nil
}

// openGateways returns those that nodes should use. One that a new leader has yet to hear from is among
// them for a lease, so that a failover takes away nobody's egress.
func (p *Presence) openGateways(s *state.State) (open []*wire.GatewayAddress) {
	for _, gateway := range s.Gateways() {
		key := state.GatewayKey(gateway.GetName())
		if gateway.GetAddress() == "" || gateway.GetRevoked() || gateway.GetSuspended() || gateway.GetDraining() || p.Away(key) || p.lastHeard(key).problem != "" {
			continue
		}
		open = append(open, &wire.GatewayAddress{Name: gateway.GetName(), Enrolment: state.GatewayIdentity(gateway).Enrolment, Address: gateway.GetAddress()})
	}
	return open
}

func (p *Presence) gatewayRenewed(gateway *wire.GatewayRecord, request *wire.RenewRequest) {
	key := state.GatewayKey(gateway.GetName())
	beat := heartbeat{at: time.Now(), problem: transport.Clip(request.GetProblem(), maxTextBytes), tunnels: request.GetTunnels()}
	p.mu.Lock()
	defer p.mu.Unlock()
	if gateway.GetDraining() {
		beat.drainedFor = p.heard[key].drainedFor + 1
	}
	p.heard[key] = beat
}

func (p *Presence) lastHeard(holder string) heartbeat {
	p.mu.RLock()
	defer p.mu.RUnlock()
	return p.heard[holder]
}

// DescribeGateway returns a gateway as the API shows it.
func (p *Presence) DescribeGateway(gateway *wire.GatewayRecord) *pb.Gateway {
	described := &pb.Gateway{Name: gateway.GetName(), Address: gateway.GetAddress(), JoinedAt: timestamppb.New(time.Unix(0, gateway.GetJoinedUnixNano()))}
	last := p.lastHeard(state.GatewayKey(gateway.GetName()))
	silent := time.Since(last.at) >= p.lease
	if !silent {
		described.Tunnels = last.tunnels
	}
	switch {
	case gateway.GetRevoked():
		described.State, described.Problem = api.NodeRevoked, "receipts wait for it until `bulkhead gateway remove`"
	case gateway.GetSuspended():
		described.State, described.Problem = api.NodeSuspended, "a recovery may have lost its revocation; see `bulkhead gateway confirm --help`"
	case silent:
		described.State = api.NodeUnreachable
	case gateway.GetDraining() && (last.tunnels > 0 || last.drainedFor < drainRenewals):
		described.State = api.NodeDraining
	case gateway.GetDraining():
		described.State = api.NodeDrained
	case last.problem != "":
		described.State, described.Problem = api.NodeUnfit, last.problem
	default:
		described.State = api.NodeReady
	}
	return described
}
