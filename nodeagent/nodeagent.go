// Package nodeagent runs one host's sessions. VMs outlive the agent: stopping it leaves them to the
// watchdog, which freezes them when the lease ends, and the next agent adopts them.
package nodeagent

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/netip"
	"sync/atomic"

	"connectrpc.com/connect"
	"github.com/rs/zerolog"
	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	auditspool "github.com/bulkhead-fleet/bulkhead/internal/audit/spool"
	"github.com/bulkhead-fleet/bulkhead/internal/durable"
	"github.com/bulkhead-fleet/bulkhead/internal/lease"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/uplink"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/capture"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/egress"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestapi"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/reconcile"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/spool"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/svid"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/tripwire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/watchdog"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/workloadapi"
)

const maxRequestBytes = 1 << 20

// Config describes a node.
type Config struct {
	// DataDir holds the node's key, its images, scratch disks and logs.
	DataDir string
	// Servers are the fleet's servers, as https://HOST:PORT.
	Servers []string

	// Name, JoinToken and CACert (PEM) are needed only to join. The name defaults to the host's.
	Name      string
	JoinToken string
	CACert    []byte

	// Listener serves the servers' calls into sessions. Run closes it.
	Listener net.Listener
	// Advertise is the HOST:PORT at which servers reach Listener. By default they work it out.
	Advertise string
	// MetricsListener, if set, serves /metrics, /healthz and /readyz. Run closes it.
	MetricsListener net.Listener

	// CPUs are the node's share of the host: all that the process may use, if nil. They must be whole cores.
	CPUs []int
	// ReservedCPUs are for the host and for the agent itself: the first core if nil, and none if
	// empty. A reserved thread withholds its whole core.
	ReservedCPUs []int
	// MemoryMiB is what sessions may use: if zero, the host's memory less a tenth, and at least 512 MiB less.
	MemoryMiB int
	// ParkedPerCore bounds the sessions that may park, for each core: placement.DefaultParkedPerCore if zero.
	ParkedPerCore int
	// RegistryAuthDir holds a Docker config.json for each tenant, as TENANT.json. If it is empty,
	// every tenant's images are pulled with the node's own Docker credentials.
	RegistryAuthDir string
	Evidence        EvidenceLimits
	// ArtifactStoreMiB is the disk that artifacts may take: 4 GiB if zero.
	ArtifactStoreMiB uint32
	// AlsoMetadata trips a session that tries it, as the clouds' metadata addresses do.
	AlsoMetadata []netip.Prefix
	// AuditSpoolBytes bounds the audit records that have yet to be shipped: 64 MiB if zero.
	AuditSpoolBytes int

	RuntimeConfig
	Log zerolog.Logger
}

type agent struct {
	Config
	layout     layout
	enrolment  *wire.Enrolment
	uplink     *uplink.Link
	offer      atomic.Pointer[wire.RegisterRequest]
	servers    wireconnect.SyncServiceClient
	reconciler *reconcile.Reconciler
	egress     *egress.Service
	tripwires  *tripwire.Service
	audit      audit.Recorder
	trail      *auditspool.Spool
	monitor    monitor
	// checkRuntime says why the runtime cannot start a VM just now.
	checkRuntime func(context.Context) error
}

// Run runs the node until ctx ends, and then returns nil. It needs root, and RunWatchdog in another
// process. If the node is revoked, it destroys its VMs and returns an error. If it is released, it
// erases itself and returns nil.
func Run(ctx context.Context, config Config) error {
	defer config.Listener.Close()
	if err := run(ctx, config); ctx.Err() == nil {
		return err
	}
	return nil
}

func run(ctx context.Context, config Config) (err error) {
	a := &agent{Config: config, audit: audit.Discard, checkRuntime: func(context.Context) error { return nil }}
	defer a.monitor.start(config)()
	if a.RuntimeConfig, err = config.resolve(); err != nil {
		return err
	}
	if a.Servers, err = transport.ParseAddrs(config.Servers); err != nil {
		return err
	}
	if a.layout, err = newLayout(config.DataDir); err != nil {
		return err
	}
	if err := durable.CheckLayout(a.layout.data, layoutVersion); err != nil {
		return err
	}
	unlock, err := durable.LockDir(a.layout.data)
	if err != nil {
		return err
	}
	defer unlock()

	// Whatever can be wrong with the host is found before the join, which uses up the token.
	capacity, err := readCapacity("/", config)
	if err != nil {
		return err
	}
	runtime, err := a.openRuntime(ctx)
	if err != nil {
		return err
	}
	capacity.OverheadMib = uint32(runtime.OverheadMiB())
	a.offer.Store(&wire.RegisterRequest{Address: a.address(), Runtime: runtime.Name(), Isolation: string(runtime.Isolation()), Capacity: capacity})
	hosting := a.layout.vmConfig(runtime, a.Log)
	hosting.RegistryAuthDir = config.RegistryAuthDir
	machines, err := vm.NewHost(hosting)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, machines.Close()) }()
	if err := pinToReserved(capacity); err != nil {
		return err
	}

	if a.enrolment, err = a.enrol(ctx); err != nil {
		return err
	}
	a.Log = a.Log.With().Str("node", a.enrolment.GetName()).Logger()
	if a.uplink, err = a.connect(); err != nil {
		return err
	}
	defer a.uplink.Close()
	a.servers = a.uplink.Sync
	return a.manageUntilReleased(ctx, machines)
}

func (a *agent) address() string {
	if a.Advertise != "" {
		return a.Advertise
	}
	return a.Listener.Addr().String()
}

func (a *agent) manage(ctx context.Context, machines *vm.Host) (err error) {
	closeTrail, err := a.openTrail()
	if err != nil {
		return err
	}
	defer func() { closeTrail(err) }()
	logs, err := spool.Open(a.layout.logs(), spool.DefaultLimits)
	if err != nil {
		return err
	}
	artifacts, err := a.openArtifacts()
	if err != nil {
		return err
	}
	evidence, err := a.openEvidence()
	if err != nil {
		return err
	}
	guard := watchdog.NewClient(a.layout.watchdogSocket())
	defer guard.Close()
	identities := svid.New(a.uplink.Identity)
	if err := a.openEgress(identities); err != nil {
		return err
	}
	var seen *wire.Position
	a.reconciler, seen, err = reconcile.New(ctx, reconcile.Config{
		Dir: a.layout.sessions(), Node: a.shape(), Artifacts: artifacts,
		Host: machines, Logs: logs, Local: a.layout.localHolds(), Watchdog: guard, Keeper: evidence, Audit: a.audit, Log: a.Log,
		Listeners: []reconcile.Listener{a.tripwires, a.egress, workloadapi.Service{Identities: identities}},
	})
	if err != nil {
		return err
	}
	defer a.reconciler.Close()
	a.monitor.agent.Store(a)

	mux := http.NewServeMux()
	mux.Handle(wireconnect.NewArtifactStoreServiceHandler(artifacts, transport.WithoutCompression(), connect.WithReadMaxBytes(maxRequestBytes)))
	mux.Handle(wireconnect.NewBeckonServiceHandler(a.uplink, connect.WithReadMaxBytes(maxRequestBytes)))
	mux.Handle(bulkheadv1connect.NewGuestServiceHandler(&guestapi.Service{Sessions: a.reconciler, Logs: logs},
		transport.WithoutCompression(), connect.WithReadMaxBytes(maxRequestBytes)))
	mux.Handle(bulkheadv1connect.NewEvidenceServiceHandler(capture.Service{Sessions: a.reconciler, Store: evidence},
		transport.WithoutCompression(), connect.WithReadMaxBytes(maxRequestBytes)))

	group, running := errgroup.WithContext(ctx)
	group.Go(func() error { return transport.Serve(running, a.Listener, a.uplink.Listener(), mux, a.Log) })
	group.Go(func() error { return a.uplink.Run(running) })
	background := func(loop func()) { group.Go(func() error { loop(); return nil }) }
	background(func() { a.watchCPUs(running) })
	group.Go(func() error { return evidence.Run(running) })
	background(func() { a.expireArtifacts(running, artifacts.Store) })
	group.Go(func() error { return a.tripwires.Reporter.Run(running, a.servers) })
	teller := &teller{agent: a}
	group.Go(func() error {
		// No lease comes before the offer and a first check, so that nothing is placed here on the
		// word of an earlier life.
		a.checkHealth(running)
		if err := a.retry(running, "register", teller.register); err != nil {
			return err
		}
		group.Go(func() error { return teller.run(running) })
		background(func() { transport.Every(running, healthPeriod, func() { a.checkHealth(running) }) })
		return holdLease(running, lease.Config{Servers: a.servers, Holder: a.reconciler, Describe: a.reconciler.Describe, Learn: a.learn, Seen: seen, Log: a.Log})
	})
	if err = group.Wait(); lease.Revoked(err) {
		a.Log.Error().Msg("this node was revoked; destroying its VMs")
		if a.reconciler.DestroyAll(ctx) == nil {
			_ = a.retry(ctx, "report", teller.report) // The servers refuse this last word once they have nothing to wait for.
		}
	}
	return err
}
