// Package gateway is sessions' only way out. It holds a lease from the servers as a node does, follows
// the sessions, grants, holds and secrets, and has its proxy enforce them on every request.
package gateway

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"path/filepath"
	"runtime"
	"time"

	"github.com/rs/zerolog"
	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-fleet/bulkhead/gateway/internal/proxy"
	"github.com/bulkhead-fleet/bulkhead/internal/audit/spool"
	"github.com/bulkhead-fleet/bulkhead/internal/durable"
	"github.com/bulkhead-fleet/bulkhead/internal/lease"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/trip"
	"github.com/bulkhead-fleet/bulkhead/internal/uplink"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// lastWords is how long a gateway that is stopping ships its audit trail. Its next start ships the rest.
const lastWords = time.Second

// ballastBytes are allocated and never touched. A gateway's live heap can be so small that, without them,
// the collector would run every few hundred requests.
const ballastBytes = 16 << 20

// Config describes a gateway.
type Config struct {
	// DataDir holds the gateway's key and its audit spool, and no tenant's secret.
	DataDir string
	// AuditSpoolBytes bounds the audit records that have yet to be shipped: 64 MiB if zero.
	AuditSpoolBytes int
	// Servers are the fleet's servers, as https://HOST:PORT.
	Servers []string

	// Name, JoinToken and CACert (PEM) are needed only to join. The name defaults to the host's.
	Name      string
	JoinToken string
	CACert    []byte

	// Listener serves the nodes' tunnels. Run closes it.
	Listener net.Listener
	// Advertise is the HOST:PORT at which nodes and servers reach Listener. By default the servers work it out.
	Advertise string
	// MetricsListener, if set, serves /metrics, /healthz and /readyz. Run closes it.
	MetricsListener net.Listener

	// DrainTimeout is how long open connections have to finish once the gateway is told to stop.
	DrainTimeout time.Duration
	// AlsoMetadata is refused as the clouds' metadata addresses are.
	AlsoMetadata []netip.Prefix
	// Hosts gives addresses to names, in place of DNS. The names are in lower case, without a final dot.
	Hosts map[string][]netip.Addr
	Log   zerolog.Logger
}

type gateway struct {
	Config
	uplink *uplink.Link
	trail  *spool.Spool
	trips  *trip.Reporter
	*holder
}

// Run runs the gateway until ctx ends. It then drains, and returns nil. If the gateway is revoked, it
// closes every connection at once and returns an error.
func Run(ctx context.Context, config Config) error {
	defer config.Listener.Close()
	defer runtime.KeepAlive(make([]byte, ballastBytes))
	if err := run(ctx, config); ctx.Err() == nil {
		return err
	}
	return nil
}

func run(ctx context.Context, config Config) error {
	var m monitor
	defer m.start(config)()
	if config.DataDir == "" {
		return errors.New("cannot start the gateway: it has no data directory; name one with --data-dir")
	}
	if parsed, err := transport.ParseAddrs([]string{config.Advertise}); config.Advertise != "" && (err != nil || parsed[0] != config.Advertise) {
		return errors.New("cannot use that --advertise: write it as HOST:PORT")
	}
	unlock, err := durable.LockDir(config.DataDir)
	if err != nil {
		return err
	}
	defer unlock()
	link, name, err := enrol(ctx, config)
	if err != nil {
		return err
	}
	defer link.Close()

	config.Log = config.Log.With().Str("gateway", name).Logger()
	trail, err := spool.Open(spool.Config{Dir: filepath.Join(config.DataDir, "audit"), Writer: "gateway/" + name, MaxBytes: config.AuditSpoolBytes, Log: config.Log})
	if err != nil {
		return err
	}
	defer trail.Close()
	defer trail.Ship(link.Trail)(lastWords)
	trips := trip.NewReporter(trail, config.Log)
	svids := newIdentities(link.Identity)
	g := &gateway{Config: config, uplink: link, trail: trail, trips: trips, holder: &holder{
		proxy:      proxy.New(proxy.Config{Identities: svids, Approvers: link.Approvers, Trips: trips, AlsoMetadata: config.AlsoMetadata, Hosts: config.Hosts, Log: config.Log, Observe: proxy.RecordTo(trail)}),
		identities: svids, log: config.Log, stopping: ctx.Done(), news: make(chan struct{}, 1),
	}}
	m.gateway.Store(g)
	return g.serve(ctx)
}

// serve goes on following and renewing while it drains, so that stops reach the connections that are left.
func (g *gateway) serve(ctx context.Context) error {
	group, running := errgroup.WithContext(context.WithoutCancel(ctx))
	port, traffic := newPort(g.Listener), g.newTrafficReporter()
	defer traffic.finish(ctx)
	group.Go(func() error { return traffic.keepReporting(running) })
	group.Go(func() error { return g.proxy.Serve(running, port, g.uplink.Own) })
	group.Go(func() error { return port.serveBeckons(running, g.uplink, g.Log) })
	group.Go(func() error { return g.uplink.Run(running) })
	group.Go(func() error { return g.keepReporting(running, g.uplink.Sync) })
	group.Go(func() error { return g.trips.Run(running, g.uplink.Sync) })
	group.Go(func() error { return g.holdLease(running) })
	group.Go(func() error {
		select {
		case <-ctx.Done():
			g.drain(running)
			return errStopping
		case <-running.Done():
			return nil
		}
	})
	g.Log.Info().Stringer("address", g.Listener.Addr()).Msg("listening")
	return group.Wait()
}

// holdLease registers first, so that no node is sent to the address of an earlier life.
func (g *gateway) holdLease(ctx context.Context) error {
	offer := &wire.RegisterRequest{Address: cmp.Or(g.Advertise, g.Listener.Addr().String())}
	err := lease.RetryCall(ctx, g.Log, "register", func(ctx context.Context) error {
		_, err := g.uplink.Sync.Register(ctx, offer)
		return err
	})
	if err != nil {
		return err
	}
	return lease.Run(ctx, lease.Config{Servers: g.uplink.Sync, Holder: g.holder, Describe: g.describe, Learn: g.uplink.Learn, Log: g.Log})
}

func (g *gateway) drain(ctx context.Context) {
	g.Log.Info().Int("tunnels", g.proxy.Stats().Tunnels).Dur("timeout_ms", g.DrainTimeout).Msg("draining")
	ctx, cancel := context.WithTimeout(ctx, g.DrainTimeout)
	defer cancel()
	if err := g.proxy.Drain(ctx); err != nil {
		g.Log.Warn().Err(err).Msg("closing the connections that have not finished")
	}
}
