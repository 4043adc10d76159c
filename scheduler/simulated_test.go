package scheduler_test

import (
	"cmp"
	"context"
	"crypto"
	"crypto/tls"
	"sync"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/lease"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
)

// nodeSpec describes a simulated node. By default it is internal, and has four cores and KVM.
type nodeSpec struct {
	name, tenancy, sensitivity, isolation string
	cores                                 uint32
	// problem is why it cannot take up a lease.
	problem error
}

// simulatedNode speaks the real protocol, but runs no VM: it does whatever it is told at once.
type simulatedNode struct {
	nodeSpec
	tls      *tls.Config
	offer    *wire.RegisterRequest
	sync     wireconnect.SyncServiceClient
	identity bulkheadv1connect.IdentityServiceClient
	// stop makes the node fall silent.
	stop func()

	news     chan struct{}
	mu       sync.Mutex
	position *wire.Position
	released bool
	sessions map[string]*wire.Assignment
}

func (s *server) joinToken(t *testing.T, request *pb.CreateJoinTokenRequest) string {
	t.Helper()
	return get(s.Nodes.CreateJoinToken(t.Context(), request))(t).GetToken()
}

func (s *server) join(t *testing.T, token, name string, key crypto.Signer) (*wire.JoinResponse, error) {
	link := transport.NewClient([]string{s.addr}, pki.NodeToServer(s.root, nil))
	defer link.Close()
	request := &wire.JoinRequest{Token: token, Name: name, Csr: get(pki.NewCSR(key))(t)}
	return wireconnect.NewSyncServiceClient(link, transport.BaseURL).Join(t.Context(), request)
}

// enrol joins with a token, and goes no further.
func (s *server) enrol(t *testing.T, token string, spec nodeSpec) *simulatedNode {
	t.Helper()
	key := get(pki.NewKey())(t)
	own := &tls.Certificate{Certificate: [][]byte{get(s.join(t, token, spec.name, key))(t).GetCertificate()}, PrivateKey: key}
	n := &simulatedNode{nodeSpec: spec, tls: pki.NodeToServer(s.root, own), news: make(chan struct{}, 1)}
	link := transport.NewClient([]string{s.addr}, n.tls)
	t.Cleanup(link.Close)
	n.sync, n.identity = wireconnect.NewSyncServiceClient(link, transport.BaseURL), bulkheadv1connect.NewIdentityServiceClient(link, transport.BaseURL)
	n.offer = &wire.RegisterRequest{
		Address: listen(t).Addr().String(), Runtime: "simulated", Isolation: cmp.Or(spec.isolation, api.IsolationKVM),
		Capacity: &wire.Capacity{Memory: []*wire.Memory{{Mib: 4096}}},
	}
	for id := range cmp.Or(spec.cores, 4) {
		n.offer.Capacity.Cpus = append(n.offer.Capacity.Cpus, &wire.CPU{Id: id, Core: id})
	}
	return n
}

// registered returns a node that has made its offer, but holds no lease.
func (s *server) registered(t *testing.T, spec nodeSpec) *simulatedNode {
	t.Helper()
	partition := &pb.Partition{Sensitivity: cmp.Or(spec.sensitivity, "internal"), Tenancy: spec.tenancy}
	n := s.enrol(t, s.joinToken(t, &pb.CreateJoinTokenRequest{Partition: partition}), spec)
	equal(t, "the offer's problem", get(n.sync.Register(t.Context(), n.offer))(t).GetProblem(), "")
	return n
}

func (s *server) readyNode(t *testing.T, spec nodeSpec) *simulatedNode {
	t.Helper()
	n := s.registered(t, spec)
	n.start(t)
	s.awaitNode(t, spec.name, api.NodeReady, "")
	return n
}

// tenant adds a tenantFleet, and a node of its own that has the same name.
func (s *server) tenant(t *testing.T, name string) *simulatedNode {
	t.Helper()
	s.apply(t, tenantFleet(name))
	return s.readyNode(t, nodeSpec{name: name, tenancy: name})
}

func (n *simulatedNode) start(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	n.stop = func() {
		cancel()
		running.Wait()
	}
	t.Cleanup(n.stop)
	// Both end in an error, when the node is stopped or revoked.
	running.Go(func() { _ = lease.Run(ctx, lease.Config{Servers: n.sync, Holder: n}) })
	running.Go(func() {
		for {
			select {
			case <-n.news:
				_ = lease.Retry(ctx, zerolog.Nop(), "report", n.report)
			case <-ctx.Done():
				return
			}
		}
	})
}

func (n *simulatedNode) Extend(context.Context, time.Duration) error { return n.problem }

func (n *simulatedNode) Apply(update *wire.FollowResponse) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.position = update.GetPosition(); update.GetSnapshot() {
		n.sessions = map[string]*wire.Assignment{}
	}
	n.released = update.GetReleased()
	for _, assignment := range update.GetAssignments() {
		n.sessions[assignment.GetSession()] = assignment
	}
	for _, id := range update.GetRemovedSessions() {
		delete(n.sessions, id)
	}
	select {
	case n.news <- struct{}{}:
	default:
	}
}

func (n *simulatedNode) report(ctx context.Context) error {
	n.mu.Lock()
	released := n.released
	report := &wire.ReportRequest{Progress: &wire.Progress{Frozen: n.position, Destroyed: n.position, Thawed: n.position}}
	for id, assignment := range n.sessions {
		status := &wire.SessionStatus{Session: id, Started: true, Isolation: n.offer.GetIsolation()}
		if assignment.GetTermination() != nil {
			status.Outcome = &wire.Outcome{Failure: "it was stopped"}
		}
		report.Sessions = append(report.Sessions, status)
	}
	n.mu.Unlock()
	if released {
		return failure(n.sync.ConfirmErasure(ctx, &wire.ConfirmErasureRequest{}))
	}
	return failure(n.sync.Report(ctx, report))
}

// exit reports that a session's command has finished.
func (n *simulatedNode) exit(ctx context.Context, session string, code int32) error {
	status := &wire.SessionStatus{Session: session, Outcome: &wire.Outcome{ExitCode: &code}}
	return failure(n.sync.Report(ctx, &wire.ReportRequest{Sessions: []*wire.SessionStatus{status}}))
}
