package simnode_test

import (
	"context"
	"crypto/x509"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/simnode"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

const pool = "acme/main"

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// background runs work until the returned function is called, or the test ends.
func background(t *testing.T, work func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error, 1)
	go func() { ended <- work(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-ended; err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(stop)
	return stop
}

// rig is a real server with one pool, and one simulated node.
type rig struct {
	*api.Client
	t         *testing.T
	config    simnode.Config
	node      *simnode.Node
	stopAgent func()

	mu      sync.Mutex
	stories map[string][]string
}

func start(t *testing.T, lease time.Duration) *rig {
	t.Parallel()
	dir, listener := t.TempDir(), must(net.Listen("tcp", "127.0.0.1:0"))
	background(t, func(ctx context.Context) error {
		return scheduler.Run(ctx, scheduler.Config{DataDir: dir, Listener: listener, Lease: lease})
	})
	read := func(name string) (content []byte) {
		testkit.Eventually(t, func() (err error) {
			content, err = os.ReadFile(filepath.Join(dir, name))
			return err
		})
		return content
	}
	root, roots, addrs := must(pki.ParseCertificates(read("ca.pem")))[0], x509.NewCertPool(), []string{listener.Addr().String()}
	roots.AddCert(root)
	r := &rig{t: t, stories: map[string][]string{}}
	r.Client = must(api.NewClient(api.Config{Addrs: addrs, Token: string(read("operator.token")), RootCAs: roots, RetryFor: time.Minute}))
	t.Cleanup(r.Close)

	must(r.Fleet.GetFleet(t.Context(), &pb.GetFleetRequest{}))
	must(r.Fleet.Apply(t.Context(), &pb.ApplyRequest{Fleet: &pb.Fleet{
		Tenants: []*pb.Tenant{{Name: "acme"}},
		Pools:   []*pb.Pool{{Tenant: "acme", Name: "main", Sensitivity: "internal", Image: "builtin:busybox", Vcpus: 2, Memory: "128MiB"}},
	}}))
	token := must(r.Nodes.CreateJoinToken(t.Context(), &pb.CreateJoinTokenRequest{Partition: &pb.Partition{Sensitivity: "internal", Tenancy: "acme"}}))
	r.config = simnode.Config{
		Name: "sim", Servers: addrs, Root: root, JoinToken: token.GetToken(), Topology: simnode.Topology{ThreadsPerCore: 2}, Observe: r.observe,
	}
	r.node = must(simnode.Join(t.Context(), r.config))
	r.startAgent()
	return r
}

func (r *rig) startAgent() {
	r.stopAgent = background(r.t, func(ctx context.Context) error { return r.node.Run(ctx) })
}

func (r *rig) observe(event simnode.Event) {
	if event.Kind == simnode.Leased {
		return
	}
	if cpus := event.CPUs; len(cpus) != 2 || r.config.Topology.CoreOf(cpus[0]) != r.config.Topology.CoreOf(cpus[1]) || event.Pool != pool {
		r.t.Errorf("%+v is not of pool %s on one whole core", event, pool)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stories[event.Session] = append(r.stories[event.Session], strings.TrimSpace(string(event.Kind)+" "+string(event.Cause)))
}

func (r *rig) running() string {
	id := must(r.Sessions.CreateSessions(r.t.Context(), &pb.CreateSessionsRequest{Sessions: []*pb.SessionSpec{{Pool: pool}}})).GetSessions()[0].GetId()
	r.await(id, api.SessionRunning)
	return id
}

// await waits for a session's state on the server, and for the last events of its story on the node.
func (r *rig) await(id, state string, events ...string) {
	r.t.Helper()
	testkit.Eventually(r.t, func() error {
		got := must(r.Sessions.GetSession(r.t.Context(), &pb.GetSessionRequest{Id: id})).GetState()
		r.mu.Lock()
		defer r.mu.Unlock()
		if story := r.stories[id]; got != state || !slices.Equal(story[max(0, len(story)-len(events)):], events) {
			return fmt.Errorf("the session is %s after %q; want %s after %q", got, story, state, events)
		}
		return nil
	})
}

func TestItCarriesOutAndConfirmsEveryOrder(t *testing.T) {
	r := start(t, 10*time.Minute)
	exits, stops, revoked := r.running(), r.running(), r.running()
	confirm := func(stop func(context.Context, *pb.StopRequest) (*pb.Receipt, error), wantRunning, wantFrozen int) {
		t.Helper()
		receipt := must(stop(t.Context(), &pb.StopRequest{Scope: &pb.Scope{Kind: api.ScopePool, Name: pool}}))
		if running, frozen := r.node.Count(); !receipt.GetConfirmed() || running != wantRunning || frozen != wantFrozen {
			t.Errorf("%d sessions run and %d are frozen after %v", running, frozen, receipt)
		}
	}
	confirm(r.Stops.Pause, 0, 3)
	if r.node.Exit(exits, 0) {
		t.Error("a frozen session exited")
	}
	confirm(r.Stops.Resume, 3, 0)

	r.node.Exit(exits, 0)
	r.await(exits, api.SessionExited, "started", "frozen held", "thawed", "ended exited")
	must(r.Sessions.StopSession(t.Context(), &pb.StopSessionRequest{Id: stops}))
	r.await(stops, api.SessionExited, "thawed", "ended stopped")
	confirm(r.Stops.Revoke, 0, 0)
	r.await(revoked, api.SessionRevoked, "thawed", "ended revoked")

	r.config.Name = "second"
	if _, err := simnode.Join(t.Context(), r.config); err == nil {
		t.Error("a second node joined with a token for one")
	}
}

func TestSessionsFreezeWithoutALeaseAndThawWithOne(t *testing.T) {
	r := start(t, 2*time.Second)
	id := r.running()
	r.stopAgent()
	r.await(id, api.SessionRunning, "frozen lease ended")
	r.startAgent()
	r.await(id, api.SessionRunning, "frozen lease ended", "thawed")
}
