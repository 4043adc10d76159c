package nodesync

import (
	"context"
	"net"
	"slices"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const maxOfferBytes = 128 << 10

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
