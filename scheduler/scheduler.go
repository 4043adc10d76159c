// Package scheduler is the Bulkhead server: the Raft-replicated state, the API over it, placement,
// and the leases and receipts that make a stop hold.
package scheduler

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"
	"time"

	"connectrpc.com/connect"
	"github.com/hashicorp/raft"
	"github.com/rs/zerolog"
	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/durable"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/dispatch"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/drain"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/nodesync"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/raftstore"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/receipt"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/relay"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/rpc"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	defaultTrustDomain = "bulkhead.internal"
	defaultLease       = 10 * time.Second
	minLease           = time.Second
	maxLease           = 10 * time.Minute
	maxRequestBytes    = 8 << 20
	// serverID names the only member of the Raft cluster.
	serverID = "server-1"
)

// Config describes a server.
type Config struct {
	// DataDir holds the Raft log, snapshots and keyring. An empty one starts a new fleet, and is given
	// ca.pem and operator.token, which are what a client needs.
	DataDir string
	// Listener serves the API and the nodes. Run closes it.
	Listener net.Listener
	// Hosts are the names and addresses that clients use, beyond the listener's own and loopback.
	Hosts []string
	// TrustDomain is fixed when the fleet is set up: "bulkhead.internal" if empty.
	TrustDomain string
	// Lease is how long a node that is cut off keeps its sessions running: ten seconds if zero.
	Lease time.Duration
	// MinIsolation is the weakest isolation that is given sessions: "kvm" if empty.
	MinIsolation string
	Log          zerolog.Logger
}

// complete fills in the defaults, and refuses what is wrong before anything is written.
func (c *Config) complete() error {
	if c.DataDir == "" {
		return errors.New("cannot start the server: it has no data directory; name one with --data-dir")
	}
	c.Lease, c.MinIsolation = cmp.Or(c.Lease, defaultLease), cmp.Or(c.MinIsolation, api.IsolationKVM)
	if c.Lease < minLease || c.Lease > maxLease {
		return fmt.Errorf("cannot use a lease of %s: it must be from %s to %s", c.Lease, minLease, maxLease)
	}
	for _, host := range c.Hosts {
		if !isHost(host) {
			return fmt.Errorf("cannot use host %q: give a DNS name or an IP address, with no scheme or port", host)
		}
	}
	if c.TrustDomain != "" {
		domain, err := spiffeid.TrustDomainFromString(c.TrustDomain)
		if err != nil {
			return fmt.Errorf("cannot use trust domain %q: %w", c.TrustDomain, err)
		}
		c.TrustDomain = domain.Name()
	}
	return nil
}

type server struct {
	Config
	state      *state.Store
	raft       *raftstore.Store
	presence   *nodesync.Presence
	dispatcher *dispatch.Dispatcher
}

// Run serves until ctx ends, and then returns nil.
func Run(ctx context.Context, config Config) (err error) {
	if config.Listener == nil {
		return errors.New("cannot start the server: it has no listener")
	}
	defer config.Listener.Close()
	if err := config.complete(); err != nil {
		return err
	}
	s := &server{Config: config, state: state.NewStore()}
	if s.presence, err = nodesync.NewPresence(s.Lease, s.MinIsolation); err != nil {
		return err
	}
	unlock, err := durable.LockDir(s.DataDir)
	if err != nil {
		return err
	}
	defer unlock()

	// A cluster of one has no peer to talk to, so it opens no Raft port.
	address, peers := raft.NewInmemTransport(serverID)
	founders := []raft.Server{{ID: serverID, Address: address}}
	if s.raft, err = raftstore.Open(raftstore.Config{Dir: s.DataDir, ID: serverID, Transport: peers, Founders: founders, Log: s.Log}, s.state); err != nil {
		return err
	}
	s.dispatcher = dispatch.New(s.state, s.raft, s.presence, s.Log)

	group, running := errgroup.WithContext(ctx)
	caughtUp := make(chan struct{}, 1)
	group.Go(func() error {
		return s.raft.Run(running, func(term context.Context) {
			select {
			case caughtUp <- struct{}{}:
			default:
			}
			var leading sync.WaitGroup
			leading.Go(func() { s.dispatcher.Run(term) })
			leading.Go(func() {
				drain.Expire(term, drain.Config{State: s.state, Raft: s.raft, WallClock: time.Now, Log: s.Log})
			})
			leading.Wait()
		})
	})
	group.Go(func() error {
		select {
		case <-caughtUp:
			return s.serve(running)
		case <-running.Done():
			return nil
		}
	})
	if err := group.Wait(); ctx.Err() == nil {
		return err
	}
	return nil
}

func (s *server) serve(ctx context.Context) error {
	keys, err := s.loadKeys(ctx)
	if err != nil {
		return err
	}
	if err := s.recordLease(ctx); err != nil {
		return err
	}
	certificate, err := newCertificate(keys.ca, s.hosts())
	if err != nil {
		return err
	}

	emit, receipts, mux := authz.LogTo(s.Log), receipt.NewBook(), http.NewServeMux()
	options := connect.WithHandlerOptions(transport.WithJSON(), transport.WithoutCompression(),
		connect.WithReadMaxBytes(maxRequestBytes), connect.WithInterceptors(authz.Observe(emit)))
	rpc.Mount(mux, &rpc.Backend{
		State: s.state, Raft: s.raft, Dispatcher: s.dispatcher, Presence: s.presence, Receipts: receipts, Issuer: keys.issuer,
	}, options)
	mux.Handle(wireconnect.NewSyncServiceHandler(&nodesync.Service{
		State: s.state, Raft: s.raft, CA: keys.ca, Presence: s.presence, Receipts: receipts, Servers: func() []string { return nil },
	}, options))
	guests := relay.New(s.state, certificate.toNode)
	defer guests.Close()
	mux.Handle(bulkheadv1connect.NewGuestServiceHandler(guests, options))

	s.Log.Info().Stringer("address", s.Listener.Addr()).Msg("serving")
	return transport.Serve(ctx, s.Listener, certificate.listener(), authz.Guard(s.state, emit, mux), s.Log)
}
