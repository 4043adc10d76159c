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
	"sync/atomic"
	"time"

	"connectrpc.com/connect"
	"github.com/rs/zerolog"
	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/durable"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/metrics"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/absence"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/approval"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/auditserver"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/cluster"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/console"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/keyring"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/monitor"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/nodesync"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/nomad"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/raftstore"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/relay"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/signing"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/webhook"
)

const (
	defaultTrustDomain = "bulkhead.internal"
	defaultLease       = 10 * time.Second
	minLease           = time.Second
	maxLease           = 10 * time.Minute
	maxRequestBytes    = 8 << 20
)

// Config describes a server.
type Config struct {
	// DataDir holds the Raft log, snapshots and keyring. Unless JoinToken is set, an empty one starts
	// a new fleet, and is given ca.pem and operator.token, which are what a client needs.
	DataDir string
	// Name is fixed when the directory is first used: the host's name if empty.
	Name string
	// Listener serves the API, the nodes and the other servers. Run closes it.
	Listener net.Listener
	// MetricsListener, if set, serves /metrics, /healthz and /readyz. Run closes it.
	MetricsListener net.Listener
	// E2BListener, if set, serves the E2B SDKs. Run closes it. It has TLS unless E2BPlainHTTP is set,
	// which only a loopback address may be.
	E2BListener  net.Listener
	E2BPlainHTTP bool
	// Advertise is the HOST:PORT at which nodes and the other servers reach this one. If empty, it is
	// the listener's address; if that names no host, the first of Hosts, or else the host's name.
	Advertise string
	// Peers are addresses of the other servers. They are needed to join, and after all have moved.
	Peers []string
	// JoinToken and CACert, which is PEM, are needed only to join a fleet.
	JoinToken string
	CACert    []byte
	// Hosts are the names and addresses that clients use, beyond the listener's own and loopback.
	Hosts []string
	// TrustDomain is fixed when the fleet is set up: "bulkhead.internal" if empty.
	TrustDomain string
	// Lease is how long a node that is cut off keeps its sessions running: ten seconds if zero.
	Lease time.Duration
	// LostAfter is how long a node may stay away before its sessions are lost: at least three leases,
	// and ten minutes if zero.
	LostAfter time.Duration
	// NodeCertificateLifetime is 30 days if zero. A node that stays away for half of it may have to join anew.
	NodeCertificateLifetime time.Duration
	// ApprovalTimeout is how long a request in a supervised pool waits for a decision: five minutes if zero.
	ApprovalTimeout time.Duration
	// MinIsolation is the weakest isolation that is given sessions: "kvm" if empty.
	MinIsolation string
	Exceptions   Exceptions
	// AuditSpoolBytes bounds the server's own events that have yet to be shipped: 64 MiB if zero.
	AuditSpoolBytes int
	AuditLimits     AuditLimits

	TenantLimits TenantLimits
	Signing      Signing
	Nomad        Nomad
	Webhook      Webhook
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
	if err := cmp.Or(c.completeAddresses(), c.completeGroups(), c.checkExceptions(), c.checkE2B()); err != nil {
		return err
	}
	if err := fleet.ValidateName(c.Name); c.Name != "" && err != nil {
		return fmt.Errorf("cannot use that server name: %w", err)
	}
	lostAfter, err := absence.Limit(c.LostAfter, c.Lease)
	if c.LostAfter = lostAfter; err != nil {
		return err
	}
	if c.NodeCertificateLifetime, err = nodesync.CertificateLifetime(c.NodeCertificateLifetime); err != nil {
		return err
	}
	if c.ApprovalTimeout, err = approval.Timeout(c.ApprovalTimeout); err != nil {
		return err
	}
	if _, err := nodesync.NewPresence(c.Lease, c.MinIsolation); err != nil {
		return err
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

// server is what lasts from one term to the next.
type server struct {
	Config
	membership  *wire.Membership
	ring        *keyring.Keyring
	ca          *pki.CA
	certificate *certificate
	keys        *signing.Keys
	nomad       *nomad.Client

	state   *state.Store
	cluster *cluster.Cluster
	raft    *raftstore.Store
	monitor *monitor.Monitor
	audit   audit.Recorder
	trail   atomic.Pointer[auditserver.Trail]
	emit    func(authz.Event)
	limiter *authz.Limiter
	webhook *webhook.Sender
	options connect.HandlerOption
	// desk is that of the latest term that this server has led.
	desk atomic.Pointer[approval.Desk]
}

// Run serves until ctx ends. It then hands over its leadership, lets calls finish, and returns nil.
func Run(ctx context.Context, config Config) error {
	if config.Listener == nil {
		return errors.New("cannot start the server: it has no listener")
	}
	defer config.Listener.Close()
	if config.MetricsListener != nil {
		defer config.MetricsListener.Close()
	}
	if config.E2BListener != nil {
		defer config.E2BListener.Close()
	}
	if err := config.complete(); err != nil {
		return err
	}
	toNomad, err := nomad.New(nomad.Config(config.Nomad))
	if err != nil {
		return err
	}
	defer toNomad.Close()
	unlock, err := durable.LockDir(config.DataDir)
	if err != nil {
		return err
	}
	defer unlock()
	if err := finishRecovery(config.DataDir); err != nil {
		return err
	}

	s := &server{Config: config, nomad: toNomad, state: state.NewStore(), limiter: authz.NewLimiter(authz.Limits(config.TenantLimits)), audit: audit.Discard}
	s.webhook = webhook.New(webhook.Config(config.Webhook), config.Log)
	s.monitor = monitor.New(s.state)
	defer s.monitor.Start(ctx, s.MetricsListener, s.DataDir, s.Log, metrics.Collector(s.webhook.Collect), metrics.Collector(s.collectTrail))()
	defer s.closeTrail()
	if err := s.open(ctx); err != nil {
		if ctx.Err() != nil {
			return nil
		}
		return err
	}
	s.monitor.Opened(s.cluster)
	return s.run(ctx)
}

func (s *server) open(ctx context.Context) (err error) {
	if err := s.enrol(ctx); err != nil {
		return err
	}
	if s.certificate, err = newCertificate(s.ca, s.hosts()); err != nil {
		return err
	}
	if err := s.openTrail(); err != nil {
		return err
	}
	s.keys = signing.NewKeys(signing.Config(s.Signing), s.state, s.ring, s.ca.TrustDomain())
	s.emit = authz.RecordTo(s.audit, s.state, s.monitor.Counting(authz.LogTo(s.Log)))
	s.options = connect.WithHandlerOptions(transport.WithJSON(), transport.WithoutCompression(), connect.WithReadMaxBytes(maxRequestBytes),
		connect.WithInterceptors(authz.Observe(s.emit), authz.Veil(s.state), cluster.Interruptions()))
	return s.openCluster()
}

func (s *server) run(ctx context.Context) error {
	guests, local := relay.New(s.state, s.certificate.toNode, s.ask), http.NewServeMux()
	defer guests.Close()
	local.Handle(bulkheadv1connect.NewGuestServiceHandler(guests, s.options))
	local.Handle(bulkheadv1connect.NewArtifactContentServiceHandler(guests, s.options))
	local.Handle(bulkheadv1connect.NewEvidenceServiceHandler(guests.Evidence(), s.options))
	s.cluster.Mount(local, s.options)
	s.trail.Load().Mount(local, s.options)

	var background sync.WaitGroup
	defer background.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	background.Go(func() { s.announce(ctx) })
	background.Go(func() { s.webhook.Run(ctx) })
	if s.E2BListener != nil {
		background.Go(func() { s.Log.Err(s.serveE2B(ctx)).Msg("no longer serving the E2B SDKs") })
	}

	s.Log.Info().Str("name", cluster.NameOf(s.membership.GetId())).Stringer("address", s.Listener.Addr()).Str("advertise", s.Advertise).Msg("listening")
	lingering, stopTrail := s.runTrail(ctx)
	defer stopTrail()
	documents := s.keys.Documents()
	return s.cluster.Run(lingering, cluster.Work{
		Local: s.guard(local), Documents: documents, Lead: s.lead,
		Serve: func(ctx context.Context, server transport.Server) error {
			server.Handler = console.Before(server.Handler, documents)
			return server.Serve(ctx, s.Listener)
		},
	})
}

// announce writes ca.pem once the fleet answers through this server, so a script can wait for that file.
func (s *server) announce(ctx context.Context) {
	if untilAnswered(ctx, s.cluster.CatchUp) != nil {
		return
	}
	if !s.has(caFile) {
		if err := durable.WriteFile(s.path(caFile), pki.EncodeCertificate(s.ca.Certificate().Raw), 0o644); err != nil {
			s.Log.Error().Err(err).Msg("cannot write the CA certificate")
		}
	}
	s.Log.Info().Stringer("address", s.Listener.Addr()).Msg("serving")
}
