package nodesync

import (
	"context"
	"crypto/tls"
	"math/rand/v2"
	"time"

	"connectrpc.com/connect"
	"github.com/rs/zerolog"
	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	// maxBeckonGrace bounds how long a new leader waits for nodes to find it by themselves.
	maxBeckonGrace = 5 * time.Second
	minBeckonPause = time.Second
	maxBeckonPause = 30 * time.Second
	beckonTimeout  = 3 * time.Second
	maxBeckons     = 64
	// maxBeckonReplyBytes bounds the answer of a node, which may be hostile.
	maxBeckonReplyBytes = 4 << 10
)

// stray is a node, or else a gateway, that is out of touch, at one address.
type stray struct {
	node    pki.Node
	gateway pki.Gateway
	address string
}

func (s stray) holder() string {
	if s.gateway.Name != "" {
		return state.GatewayKey(s.gateway.Name)
	}
	return s.node.Name
}

type schedule struct {
	due   time.Time
	pause time.Duration
}

// Beckon tells each node and gateway that is out of touch where the servers are, until ctx ends. That is how
// nodes come back after every server has moved. tlsFor must accept only the node that it is given.
func (v *Service) Beckon(ctx context.Context, tlsFor func(pki.Node) *tls.Config, log zerolog.Logger) {
	var schedules map[stray]schedule
	for wait := min(v.Presence.lease/2, maxBeckonGrace); ; wait = minBeckonPause {
		select {
		case <-time.After(wait):
		case <-ctx.Done():
			return
		}
		var calls errgroup.Group
		calls.SetLimit(maxBeckons)
		next := map[stray]schedule{}
		for _, to := range v.strays() {
			plan := schedules[to]
			if !time.Now().Before(plan.due) {
				plan.pause = min(max(2*plan.pause, minBeckonPause), maxBeckonPause)
				plan.due = time.Now().Add(plan.pause/2 + rand.N(plan.pause/2))
				calls.Go(func() error {
					if ctx.Err() == nil && !v.Presence.InTouch(to.holder()) {
						err := v.beckon(ctx, to, tlsFor)
						log.Debug().Err(err).Str("holder", to.holder()).Msg("beckoned a node or gateway that is out of touch")
					}
					return nil
				})
			}
			next[to] = plan
		}
		_ = calls.Wait()
		schedules = next
	}
}

// strays includes a revoked node that has yet to hear that it must destroy its VMs.
func (v *Service) strays() (strays []stray) {
	v.State.Read(func(s *state.State) {
		for _, node := range s.Nodes() {
			if node.Offer != nil && (!node.Revoked || !node.Empty()) && !v.Presence.InTouch(node.Name) {
				strays = append(strays, stray{node: node.Identity(), address: node.Offer.GetAddress()})
			}
		}
		for _, gateway := range s.Gateways() {
			to := stray{gateway: state.GatewayIdentity(gateway), address: gateway.GetAddress()}
			if to.address != "" && !gateway.GetRevoked() && !v.Presence.InTouch(to.holder()) {
				strays = append(strays, to)
			}
		}
	})
	return strays
}

func (v *Service) beckon(ctx context.Context, to stray, tlsFor func(pki.Node) *tls.Config) error {
	var config *tls.Config
	if to.gateway.Name != "" {
		config = v.ToGateway(to.gateway)
	} else {
		config = tlsFor(to.node)
	}
	ctx, cancel := context.WithTimeout(ctx, beckonTimeout)
	defer cancel()
	link := transport.NewClient([]string{to.address}, config)
	defer link.Close()
	node := wireconnect.NewBeckonServiceClient(link, transport.BaseURL, connect.WithReadMaxBytes(maxBeckonReplyBytes))
	_, err := node.Beckon(ctx, &wire.BeckonRequest{Servers: v.Servers()})
	return err
}
