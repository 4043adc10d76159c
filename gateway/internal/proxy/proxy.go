// Package proxy is a gateway's data plane. It admits tunnels from nodes, checks each request in them,
// adds the credential and passes the request on. It knows nothing of the servers: its owner tells it
// the fleet's state with [Proxy.Apply] and its lease with [Proxy.Extend].
//
// Every socket that carries a session's bytes belongs to one [link]. Stopping the session closes
// those sockets, so it depends on no goroutine noticing anything, and on no peer.
package proxy

import (
	"context"
	"crypto/tls"
	"io"
	"log"
	"net/http"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/internal/trip"
)

// Identities gets a session's SVIDs for a destination, which is named without its tenant.
// It is asked for each request or handshake, so it should cache.
type Identities interface {
	JWT(ctx context.Context, session, destination string) (string, error)
	X509(ctx context.Context, session, destination string) (*tls.Certificate, error)
}

// Resolver looks up origins. A *net.Resolver is one.
type Resolver interface {
	LookupNetIP(ctx context.Context, network, host string) ([]netip.Addr, error)
}

// Config describes a proxy. Only Identities is required.
type Config struct {
	Identities Identities
	// Without Approvers, a supervised session can only read.
	Approvers Approvers
	// AlsoMetadata is refused as the clouds' metadata addresses are.
	AlsoMetadata []netip.Prefix
	// Hosts are not looked up. Their addresses are checked like any others.
	Hosts map[string][]netip.Addr
	// Resolver is the host's own by default.
	Resolver Resolver
	Limits   Limits
	Log      zerolog.Logger
	// Observe, if set, is shown every event, even those that the log drops. It must not block.
	Observe func(Event)
	// Trips is told of the sessions that trip their tripwires here.
	Trips *trip.Reporter
}

// Proxy is safe for concurrent use. It refuses everything until it has a snapshot and a lease.
type Proxy struct {
	config Config
	events *recorder

	// mu guards state. Nothing that waits on a peer, or on the log, is done under it.
	mu    sync.RWMutex
	state state
	// leaseEnd is a time.Duration on host.Uptime's clock.
	leaseEnd atomic.Int64
	draining atomic.Bool

	handshakes, tunnels, requests, origins, held *quota
	// unused counts the tunnels whose first request has yet to come.
	unused atomic.Int64

	dueTallies dueTallies

	guests  *http.Server
	handoff *handoff
}

// New returns a proxy that is ready for [Proxy.Serve]. It silences the standard library's log, where
// net/http may quote what an origin sent, secrets and all.
func New(config Config) *Proxy {
	log.SetOutput(io.Discard)
	config.Limits = config.Limits.withDefaults()
	if config.Resolver == nil {
		config.Resolver = absoluteResolver{}
	}
	if config.Trips == nil {
		config.Trips = trip.NewReporter(nil, zerolog.Nop())
	}
	p := &Proxy{
		config:     config,
		events:     newRecorder(config.Log, config.Observe),
		state:      newState(),
		handshakes: newQuota("handshakes", config.Limits.Handshakes),
		tunnels:    newQuota("connections", config.Limits.Tunnels),
		requests:   newQuota("requests", config.Limits.Requests),
		origins:    newQuota("connections to origins", config.Limits.Origins),
		held:       newQuota("requests that need approval", config.Limits.Held),
		handoff:    newHandoff(),
	}
	p.guests = p.newGuestServer()
	return p
}

// Stats is what a proxy is doing, and has done since it was made.
type Stats struct {
	// These are open now.
	Tunnels, Requests, Origins int
	Sessions                   int

	// Forwarded counts the requests and uninspected connections that were passed on and have ended.
	Forwarded uint64
	// Refusals are counted by rule.
	Refusals map[string]uint64
	// Scrubbed counts the replies from which a secret was removed.
	Scrubbed uint64
	// These count bodies and streams, once they have ended.
	BytesSent, BytesReceived uint64
	// DroppedEvents were left out of the log.
	DroppedEvents uint64
}

// Stats returns the present figures.
func (p *Proxy) Stats() Stats {
	stats := p.events.totals()
	stats.Tunnels, stats.Requests, stats.Origins = p.tunnels.inUse(), p.requests.inUse(), p.origins.inUse()
	p.mu.RLock()
	defer p.mu.RUnlock()
	stats.Sessions = len(p.state.sessions)
	return stats
}
