// Package nodeagent runs one host's sessions. VMs outlive the agent: stopping it leaves them to the
// watchdog, which freezes them when the lease ends, and the next agent adopts them.
package nodeagent

import (
	"context"
	"errors"
	"net"
	"net/http"
	"time"

	"connectrpc.com/connect"
	"github.com/rs/zerolog"
	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/durable"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/lease"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestapi"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/microvm"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/reconcile"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/spool"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/watchdog"
)

const (
	maxRequestBytes = 1 << 20
	// callTimeout bounds one attempt to join, register or report.
	callTimeout = 10 * time.Second
	// reregisterPeriod is how often an offer that the servers did not accept is made again.
	reregisterPeriod = 10 * time.Second
)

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

	// CPUs are the node's share of the host: all that the process may use, if nil. They must be whole cores.
	CPUs []int
	// ReservedCPUs are for the host and for the agent itself: the first core if nil, and none if
	// empty. A reserved thread withholds its whole core.
	ReservedCPUs []int
	// MemoryMiB is what sessions may use: if zero, the host's memory less a tenth, and at least 512 MiB less.
	MemoryMiB int
	// Accel is "kvm", "tcg" for software emulation, or "auto", the default, which tries KVM first.
	Accel string

	Log zerolog.Logger
}

type agent struct {
	Config
	layout     layout
	enrolment  *enrolment
	offer      *wire.RegisterRequest
	servers    wireconnect.SyncServiceClient
	reconciler *reconcile.Reconciler
}

// Run runs the node until ctx ends, and then returns nil. It needs root, and RunWatchdog in another
// process. If the node is revoked, it destroys its VMs and returns an error.
func Run(ctx context.Context, config Config) error {
	defer config.Listener.Close()
	if err := run(ctx, config); ctx.Err() == nil {
		return err
	}
	return nil
}

func run(ctx context.Context, config Config) (err error) {
	a := &agent{Config: config}
	if a.Servers, err = transport.ParseAddrs(config.Servers); err != nil {
		return err
	}
	if a.layout, err = newLayout(config.DataDir); err != nil {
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
	runtime, err := microvm.New(ctx, microvm.Config{StateDir: a.layout.data, Accel: config.Accel, Log: a.Log})
	if err != nil {
		return err
	}
	capacity.OverheadMib = uint32(runtime.OverheadMiB())
	a.offer = &wire.RegisterRequest{Address: a.address(), Runtime: runtime.Name(), Isolation: string(runtime.Isolation()), Capacity: capacity}
	machines, err := vm.NewHost(a.layout.vmConfig(runtime, a.Log))
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, machines.Close()) }()
	if reserved := wire.Convert[int](capacity.GetReserved()); len(reserved) > 0 {
		if err := host.PinProcess(reserved); err != nil {
			return err
		}
	}

	if a.enrolment, err = a.enrol(ctx); err != nil {
		return err
	}
	a.Log = a.Log.With().Str("node", a.enrolment.GetName()).Logger()
	return a.manage(ctx, machines)
}

func (a *agent) address() string {
	if a.Advertise != "" {
		return a.Advertise
	}
	return a.Listener.Addr().String()
}

func (a *agent) manage(ctx context.Context, machines *vm.Host) error {
	logs, err := spool.Open(a.layout.logs(), spool.DefaultLimits)
	if err != nil {
		return err
	}
	guard := watchdog.NewClient(a.layout.watchdogSocket())
	defer guard.Close()
	var seen *wire.Position
	a.reconciler, seen, err = reconcile.New(ctx, reconcile.Config{
		Dir: a.layout.sessions(), Node: a.offer.GetCapacity().Decode(a.enrolment.GetName(), a.enrolment.GetPartition(), ""),
		Host: machines, Logs: logs, Watchdog: guard, Log: a.Log,
	})
	if err != nil {
		return err
	}
	defer a.reconciler.Close()

	link := transport.NewClient(a.Servers, pki.NodeToServer(a.enrolment.root, &a.enrolment.own))
	defer link.Close()
	a.servers = wireconnect.NewSyncServiceClient(link, transport.BaseURL)
	mux := http.NewServeMux()
	mux.Handle(bulkheadv1connect.NewGuestServiceHandler(&guestapi.Service{Sessions: a.reconciler, Logs: logs},
		transport.WithoutCompression(), connect.WithReadMaxBytes(maxRequestBytes)))

	group, running := errgroup.WithContext(ctx)
	group.Go(func() error {
		return transport.Serve(running, a.Listener, pki.NodeListener(a.enrolment.root, a.enrolment.own), mux, a.Log)
	})
	group.Go(func() error { return a.keepReporting(running) })
	group.Go(func() error {
		// No lease comes before the offer, so that nothing is placed by the one of an earlier life.
		if err := a.register(running, group); err != nil {
			return err
		}
		return lease.Run(running, lease.Config{Servers: a.servers, Holder: a.reconciler, Seen: seen, Log: a.Log})
	})
	if err = group.Wait(); lease.Revoked(err) {
		a.Log.Error().Msg("this node was revoked; destroying its VMs")
		if a.reconciler.DestroyAll(ctx) == nil {
			_ = a.report(ctx) // The servers refuse this last word once they have nothing to wait for.
		}
	}
	return err
}

// register returns after the servers' first answer, and keeps offering in group until they accept.
func (a *agent) register(ctx context.Context, group *errgroup.Group) error {
	var problem string
	err := a.retry(ctx, "register", func(ctx context.Context) error {
		response, err := a.servers.Register(ctx, a.offer)
		problem = response.GetProblem()
		return err
	})
	if err != nil || problem == "" {
		return err
	}
	a.Log.Error().Str("problem", problem).Msg("the servers did not accept this node's capacity")
	group.Go(func() error {
		select {
		case <-time.After(reregisterPeriod):
			return a.register(ctx, group)
		case <-ctx.Done():
			return nil
		}
	})
	return nil
}

func (a *agent) keepReporting(ctx context.Context) error {
	for {
		select {
		case <-a.reconciler.News():
			if err := a.report(ctx); err != nil {
				return err
			}
		case <-ctx.Done():
			return nil
		}
	}
}

func (a *agent) report(ctx context.Context) error {
	return a.retry(ctx, "report", func(ctx context.Context) error {
		_, err := a.servers.Report(ctx, a.reconciler.Report())
		return err
	})
}

func (a *agent) retry(ctx context.Context, action string, attempt func(context.Context) error) error {
	return lease.Retry(ctx, a.Log, action, func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, callTimeout)
		defer cancel()
		return attempt(ctx)
	})
}
