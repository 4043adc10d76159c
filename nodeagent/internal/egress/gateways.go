package egress

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"maps"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/rawtcp"
	"github.com/bulkhead-fleet/bulkhead/internal/tunnel"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

const (
	// reachTimeout covers the dial and the handshake, so it is what a dead or hung gateway costs.
	reachTimeout = 5 * time.Second
	// openTimeout allows for the gateway's own dial of the destination.
	openTimeout = 45 * time.Second
	// shunTime is how long a gateway that has failed is tried last.
	shunTime = 10 * time.Second
	// socketBufferBytes is asked for in each direction. The kernel doubles it.
	socketBufferBytes = 128 << 10
)

type gateway struct {
	pki.Gateway
	address string
}

// gateways are those that the servers last named.
type gateways struct {
	mu     sync.Mutex
	known  []gateway
	failed map[gateway]time.Time
}

func (g *gateways) learn(addresses []*wire.GatewayAddress) {
	known := make([]gateway, len(addresses))
	for i, a := range addresses {
		known[i] = gateway{pki.Gateway{Name: a.GetName(), Enrolment: a.GetEnrolment()}, a.GetAddress()}
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.known = known
	maps.DeleteFunc(g.failed, func(one gateway, _ time.Time) bool { return !slices.Contains(known, one) })
}

func (g *gateways) count() int {
	g.mu.Lock()
	defer g.mu.Unlock()
	return len(g.known)
}

// inTurn returns them in a random order, except that those that have just failed come last.
func (g *gateways) inTurn(now time.Time) []gateway {
	g.mu.Lock()
	defer g.mu.Unlock()
	var sound, shunned []gateway
	for _, i := range rand.Perm(len(g.known)) {
		if one := g.known[i]; now.Sub(g.failed[one]) < shunTime {
			shunned = append(shunned, one)
		} else {
			sound = append(sound, one)
		}
	}
	return append(sound, shunned...)
}

func (g *gateways) shun(one gateway, now time.Time) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.failed == nil {
		g.failed = map[gateway]time.Time{}
	}
	g.failed[one] = now
}

// open leaves its connection with the flow, whether or not it fails.
func (g gateway) open(f *flow, root *x509.Certificate, svid *tls.Certificate, request tunnel.Request) (net.Conn, error) {
	reaching, cancel := context.WithTimeout(f.ctx, reachTimeout)
	defer cancel()
	dialled, err := new(net.Dialer).DialContext(reaching, "tcp", g.address)
	if err != nil {
		return nil, err
	}
	socket := dialled.(*net.TCPConn)
	f.setGateway(socket)
	conn := tls.Client(rawtcp.Wrap(socket), pki.NodeToGateway(root, g.Gateway, svid))
	err = errors.Join(socket.SetReadBuffer(socketBufferBytes), socket.SetWriteBuffer(socketBufferBytes), conn.HandshakeContext(reaching))
	if err != nil {
		return nil, err
	}
	opening, cancel := context.WithTimeout(f.ctx, openTimeout)
	defer cancel()
	return tunnel.Open(opening, conn, request)
}
