package uplink

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// maxServers bounds what a node takes from one message.
const maxServers = 32

// Spread returns addrs in an order of the caller's own, so that nodes neither start on one server
// nor all move to the same one.
func Spread(addrs []string) []string {
	addrs = slices.Clone(addrs)
	rand.Shuffle(len(addrs), func(i, j int) { addrs[i], addrs[j] = addrs[j], addrs[i] })
	return addrs
}

func usable(offered []string) (addrs []string) {
	for _, addr := range offered[:min(len(offered), maxServers)] {
		parsed, _ := transport.ParseAddrs([]string{addr}) // One bad address must not cost the rest.
		addrs = append(addrs, parsed...)
	}
	slices.Sort(addrs)
	return slices.Compact(addrs)
}

// addrs needs l.mu. The latest news comes first.
func (l *Link) addrs() (addrs []string) {
	for _, addr := range slices.Concat(Spread(l.beckoned), Spread(l.learnt), Spread(l.config.Servers)) {
		if !slices.Contains(addrs, addr) {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// Learn takes each grant of a lease, for the addresses in it.
func (l *Link) Learn(grant *wire.RenewResponse) {
	servers := usable(grant.GetServers())
	l.mu.Lock()
	defer l.mu.Unlock()
	l.inTouchUntil = time.Now().Add(grant.GetLease().AsDuration())
	if len(servers) == 0 || slices.Equal(servers, l.learnt) && l.beckoned == nil {
		return
	}
	l.learnt, l.beckoned = servers, nil
	l.client.SetAddrs(l.addrs())
	select {
	case l.relearnt <- struct{}{}:
	default:
	}
}

// Beckon is refused while the node holds a lease, so that a second copy of the fleet, such as a
// restore that is being rehearsed, cannot draw it away.
func (l *Link) Beckon(_ context.Context, request *wire.BeckonRequest) (*wire.BeckonResponse, error) {
	servers := usable(request.GetServers())
	if len(servers) == 0 {
		return nil, transport.Errorf(connect.CodeInvalidArgument, "no server's address is given as HOST:PORT")
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if time.Now().Before(l.inTouchUntil) {
		return nil, transport.Errorf(connect.CodeFailedPrecondition, "this node holds a lease from the servers that it knows")
	}
	if !slices.Equal(servers, l.beckoned) {
		l.config.Log.Info().Strs("servers", servers).Msg("a leader has said where the servers are")
		l.beckoned = servers
		l.client.SetAddrs(l.addrs())
	}
	return &wire.BeckonResponse{}, nil
}

// keepServersSaved keeps the disk out of the way of renewals.
func (l *Link) keepServersSaved(ctx context.Context) error {
	for {
		select {
		case <-l.relearnt:
		case <-ctx.Done():
			return nil
		}
		l.mu.Lock()
		servers := l.learnt
		l.mu.Unlock()
		if err := l.save(func(e *wire.Enrolment) { e.Servers = servers }); err != nil {
			l.config.Log.Warn().Err(err).Msg("cannot store the servers' addresses")
		}
	}
}
