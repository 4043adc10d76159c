// Package nodesync is the server's side of the sync protocol: joining, following, leases and reports.
// A node may be hostile, so whatever it sends is bounded and speaks only for itself.
package nodesync

import (
	"context"
	"crypto/tls"
	"net"
	"slices"
	"sync"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/keyring"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/raftstore"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/receipt"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	maxOfferBytes = 128 << 10
	// maxTextBytes bounds a node's account of a failure or a problem.
	maxTextBytes = 2048
	maxWordBytes = 255
)

// Service implements wireconnect.SyncServiceHandler.
type Service struct {
	State    *state.Store
	Raft     *raftstore.Store
	CA       *pki.CA
	Presence *Presence
	Receipts *receipt.Book
	// Keyring unseals secrets for gateways.
	Keyring *keyring.Keyring
	// ToGateway must accept only the gateway that it is given.
	ToGateway func(pki.Gateway) *tls.Config
	// Servers returns the address of each server.
	Servers func() []string
	// CertificateLifetime is that of the certificates that nodes are given.
	CertificateLifetime time.Duration
	// Tripped is told of each trip once it has been acted on. It must not block.
	Tripped func(*pb.Trip)

	// allowances holds an *allowance for each node and gateway that has called.
	allowances sync.Map
}

// Register writes to the log only if the offer differs from the one accepted.
func (v *Service) Register(ctx context.Context, offer *wire.RegisterRequest) (*wire.RegisterResponse, error) {
	if isGateway(ctx) {
		return v.registerGateway(ctx, offer)
	}
	if err := completeOffer(ctx, offer); err != nil {
		return nil, err
	}
	caller := authz.CallerOf(ctx)
	var accepted bool
	standing := func(s *state.State) (*wire.RegisterResponse, error) {
		node, err := caller.Node(s)
		if err != nil {
			return nil, err
		}
		accepted = node.Problem == "" && proto.Equal(node.Offer, offer)
		return &wire.RegisterResponse{Problem: node.Problem}, nil
	}
	if response, err := state.Query(v.State, standing); accepted || err != nil {
		return response, err
	}
	if err := v.allowanceOf(caller.Name).admitOffer(); err != nil {
		return nil, err
	}
	register := &wire.RegisterNode{Name: caller.Name, Offer: offer}
	if _, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_RegisterNode{RegisterNode: register}}); err != nil {
		return nil, err
	}
	return state.Query(v.State, standing)
}

func completeOffer(ctx context.Context, offer *wire.RegisterRequest) error {
	_, _, err := net.SplitHostPort(offer.GetAddress())
	if err != nil || len(offer.GetAddress()) > maxWordBytes || len(offer.GetRuntime()) > maxWordBytes ||
		!slices.Contains(isolations, offer.GetIsolation()) || proto.Size(offer) > maxOfferBytes {
		return transport.Errorf(connect.CodeInvalidArgument, "an offer needs a HOST:PORT address and a known isolation, and is at most %d bytes", maxOfferBytes)
	}
	offer.Address = completeAddress(ctx, offer.GetAddress())
	return nil
}

// completeAddress gives an address that names no host the one that the call came from.
func completeAddress(ctx context.Context, address string) string {
	host, port, err := net.SplitHostPort(address)
	if call, ok := connect.CallInfoForHandlerContext(ctx); ok && err == nil && (host == "" || net.ParseIP(host).IsUnspecified()) {
		if host, _, err = net.SplitHostPort(call.Peer().Addr); err == nil {
			return net.JoinHostPort(host, port)
		}
	}
	return address
}

// Follow ends when its node is revoked. A slow node is sent fewer, larger changes; nothing queues for it.
func (v *Service) Follow(ctx context.Context, request *wire.FollowRequest, stream *connect.ServerStream[wire.FollowResponse]) error {
	if isGateway(ctx) {
		return v.followGateway(ctx, stream.Send)
	}
	if err := v.outrank(ctx, request.GetSeen()); err != nil {
		return err
	}
	caller := authz.CallerOf(ctx)
	ctx, done := v.allowanceOf(caller.Name).admitFollow(ctx)
	defer done()
	view := state.ResumeView(request.GetMark())
	for {
		changed := v.State.NodeChanged(caller.Name)
		update, err := state.Query(v.State, func(s *state.State) (*wire.FollowResponse, error) {
			node, err := caller.Node(s)
			if err != nil {
				return nil, err
			}
			return view.Next(s, node), nil
		})
		if err == nil && update != nil {
			update.Term = v.Presence.term
			update.OmitRepeatedPools()
			err = stream.Send(update)
			view.Recycle(update)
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

// Renew reads the position only after leadership is confirmed, so that it covers every acknowledged hold.
func (v *Service) Renew(ctx context.Context, request *wire.RenewRequest) (*wire.RenewResponse, error) {
	if err := v.Raft.ConfirmLeader(ctx); err != nil {
		return nil, err
	}
	return state.Query(v.State, func(s *state.State) (*wire.RenewResponse, error) {
		if isGateway(ctx) {
			return v.renewGateway(s, authz.CallerOf(ctx), request)
		}
		node, err := authz.CallerOf(ctx).Node(s)
		if err != nil {
			return nil, err
		}
		v.Presence.renewed(node.Name, request)
		return &wire.RenewResponse{
			Lease: durationpb.New(v.Presence.lease), Position: s.LeasePosition(node), Servers: v.Servers(), Term: v.Presence.term,
			Gateways: v.Presence.openGateways(s),
		}, nil
	})
}

// Report commits endings before it confirms receipts, so that a confirmed revoke shows its sessions revoked.
func (v *Service) Report(ctx context.Context, request *wire.ReportRequest) (*wire.ReportResponse, error) {
	if request.GetTraffic() != nil {
		return &wire.ReportResponse{}, v.reportTraffic(ctx, request.GetTraffic())
	}
	if len(request.GetTrips()) > 0 {
		return &wire.ReportResponse{}, v.reportTrips(ctx, request.GetTrips())
	}
	caller := authz.CallerOf(ctx)
	if isGateway(ctx) {
		return v.reportGateway(caller, request.GetProgress())
	}
	news := &wire.ReportSessions{Node: caller.Name}
	v.State.Read(func(s *state.State) {
		seen := map[string]bool{}
		for _, status := range request.GetSessions() {
			if s.IsNews(caller.Name, status) && !seen[status.GetSession()] {
				seen[status.GetSession()] = true
				news.Sessions = append(news.Sessions, bounded(status))
			}
		}
	})
	if len(news.Sessions) > 0 {
		if _, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_ReportSessions{ReportSessions: news}}); err != nil {
			return nil, err
		}
	}

	var progress *wire.Progress
	v.State.Read(func(s *state.State) {
		progress = plausible(request.GetProgress(), s.Position())
		// A revoked node is told no positions. With no VM left, it has nothing more to stop.
		if node, err := s.Node(caller.Name); err == nil && node.Empty() {
			progress = &wire.Progress{Frozen: s.Position(), Destroyed: s.Position(), Thawed: s.Position()}
		}
	})
	v.Receipts.Advance(caller.Name, progress)
	return &wire.ReportResponse{}, nil
}

// ConfirmErasure checks before it proposes, so that a node that was not released cannot grow the log.
func (v *Service) ConfirmErasure(ctx context.Context, _ *wire.ConfirmErasureRequest) (*wire.ConfirmErasureResponse, error) {
	erasure, err := state.Query(v.State, func(s *state.State) (*wire.RecordErasure, error) {
		node, err := authz.CallerOf(ctx).Node(s)
		if err != nil {
			return nil, err
		}
		erasure := &wire.RecordErasure{Name: node.Name, KeyHash: node.KeyHash}
		return erasure, s.CheckErasure(erasure)
	})
	if err != nil {
		return nil, err
	}
	if _, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_RecordErasure{RecordErasure: erasure}}); err != nil {
		return nil, err
	}
	v.Presence.Forget(erasure.GetName())
	return &wire.ConfirmErasureResponse{}, nil
}

// plausible drops any position that is yet to come, which would confirm stops before they are made,
// and any of another epoch, which may be of a history that has lost them.
func plausible(claimed *wire.Progress, now *wire.Position) *wire.Progress {
	past := func(position *wire.Position) *wire.Position {
		if position.GetEpoch() != now.GetEpoch() || position.Compare(now) > 0 {
			return nil
		}
		return &wire.Position{Epoch: position.GetEpoch(), Index: position.GetIndex()}
	}
	return &wire.Progress{Frozen: past(claimed.GetFrozen()), Destroyed: past(claimed.GetDestroyed()), Thawed: past(claimed.GetThawed())}
}

func bounded(status *wire.SessionStatus) *wire.SessionStatus {
	copied := &wire.SessionStatus{Session: status.GetSession(), Started: status.GetStarted()}
	if slices.Contains(isolations, status.GetIsolation()) {
		copied.Isolation = status.GetIsolation()
	}
	if parked := status.GetParked(); parked != nil {
		copied.Parked = &wire.Parked{Wakes: parked.GetWakes(), Wake: parked.GetWake()}
	}
	if outcome := status.GetOutcome(); outcome != nil {
		copied.Outcome = &wire.Outcome{ExitCode: outcome.ExitCode, Failure: transport.Clip(outcome.GetFailure(), maxTextBytes)}
		copied.Outcome.EvidenceKept, copied.Outcome.EvidenceFailure = outcome.GetEvidenceKept(), transport.Clip(outcome.GetEvidenceFailure(), maxTextBytes)
		copied.Outcome.Artifacts = boundedExports(outcome.GetArtifacts())
	}
	return copied
}
