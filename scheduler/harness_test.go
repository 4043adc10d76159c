package scheduler_test

import (
	"context"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/rs/zerolog"
	"google.golang.org/protobuf/testing/protocmp"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

// longLease keeps a node ready however busy the machine is.
const longLease = 10 * time.Minute

// server is a real scheduler.Run, and the operator's client of it.
type server struct {
	*api.Client
	config scheduler.Config
	// socket keeps the port through restarts.
	socket *os.File
	addr   string
	token  string
	root   *x509.Certificate
	log    *logBook
	stop   func()
}

// startServer sets up a new fleet. Subtests that share it each use a tenant of their own.
func startServer(t *testing.T, config scheduler.Config) *server {
	t.Helper()
	listener := listen(t)
	s := &server{config: config, socket: get(listener.File())(t), addr: listener.Addr().String(), log: &logBook{}}
	must(t, listener.Close())
	t.Cleanup(func() { _ = s.socket.Close() })
	s.config.DataDir, s.config.Log = t.TempDir(), zerolog.New(s.log)
	if s.config.Lease == 0 {
		s.config.Lease = longLease
	}
	s.run(t)
	s.token = strings.TrimSpace(string(s.file(t, "operator.token")))
	s.root = get(pki.ParseCertificates(s.file(t, "ca.pem")))(t)[0]
	s.Client = s.client(t, s.token, s.addr)
	return s
}

func (s *server) run(t *testing.T) {
	t.Helper()
	config, starts := s.config, len(s.log.find(logLine{Message: "serving"}))
	config.Listener = get(net.FileListener(s.socket))(t)
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error, 1)
	go func() { ended <- scheduler.Run(ctx, config) }()
	s.stop = sync.OnceFunc(func() {
		cancel()
		if err := <-ended; err != nil {
			t.Errorf("the server failed: %v", err)
		}
		if s.Client != nil {
			s.Close()
		}
	})
	t.Cleanup(s.stop)
	testkit.Eventually(t, func() error {
		if len(ended) > 0 {
			t.Fatal("the server did not start")
		}
		return check(len(s.log.find(logLine{Message: "serving"})) > starts, "the server is not serving")
	})
}

func (s *server) path(name string) string { return filepath.Join(s.config.DataDir, name) }

func (s *server) file(t *testing.T, name string) []byte { return get(os.ReadFile(s.path(name)))(t) }

func (s *server) roots() *x509.CertPool {
	roots := x509.NewCertPool()
	roots.AddCert(s.root)
	return roots
}

func (s *server) client(t *testing.T, token string, addrs ...string) *api.Client {
	client := get(api.NewClient(api.Config{Addrs: addrs, Token: token, RootCAs: s.roots()}))(t)
	t.Cleanup(client.Close)
	return client
}

func listen(t *testing.T) *net.TCPListener {
	listener := get(net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}))(t)
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func newPool(tenant, name string, tools ...string) *pb.Pool {
	return &pb.Pool{Tenant: tenant, Name: name, Sensitivity: "internal", Image: "builtin:busybox", Vcpus: 1, Memory: "128MiB", Tools: tools}
}

// tenantFleet has pools "main", which is granted destination "tickets" but not "payroll", and "other".
func tenantFleet(tenant string) *pb.Fleet {
	destination := func(name string) *pb.Destination {
		return &pb.Destination{
			Tenant: tenant, Name: name, Url: "https://" + name + ".example.test", Owner: "ops", Purpose: "tests",
			Tools: []*pb.Tool{{Name: "read", Method: "GET", Path: "/items"}},
		}
	}
	return &pb.Fleet{
		Tenants:      []*pb.Tenant{{Name: tenant}},
		Destinations: []*pb.Destination{destination("tickets"), destination("payroll")},
		Pools:        []*pb.Pool{newPool(tenant, "main", "tickets/read"), newPool(tenant, "other")},
	}
}

func (s *server) apply(t *testing.T, fleet *pb.Fleet) {
	t.Helper()
	get(s.Fleet.Apply(t.Context(), &pb.ApplyRequest{Fleet: fleet}))(t)
}

func (s *server) create(t *testing.T, specs ...*pb.SessionSpec) []string {
	t.Helper()
	return idsOf(get(s.Sessions.CreateSessions(t.Context(), &pb.CreateSessionsRequest{Sessions: specs}))(t).GetSessions())
}

// running creates a session, and waits until a node has started it.
func (s *server) running(t *testing.T, pool, node string) string {
	t.Helper()
	return s.awaitSession(t, s.create(t, &pb.SessionSpec{Pool: pool, Node: node})[0], api.SessionRunning).GetId()
}

func (s *server) session(t *testing.T, id string) *pb.Session {
	t.Helper()
	return get(s.Sessions.GetSession(t.Context(), &pb.GetSessionRequest{Id: id}))(t)
}

func (s *server) list(t *testing.T, filter *pb.SessionFilter) []string {
	t.Helper()
	return idsOf(get(s.Sessions.ListSessions(t.Context(), &pb.ListSessionsRequest{Filter: filter}))(t).GetSessions())
}

func (s *server) awaitSession(t *testing.T, id, state string) (session *pb.Session) {
	t.Helper()
	testkit.Eventually(t, func() error {
		session = s.session(t, id)
		return check(session.GetState() == state, "session is %s, want %s", session.GetState(), state)
	})
	return session
}

func (s *server) awaitNode(t *testing.T, name, state, problem string) (node *pb.Node) {
	t.Helper()
	testkit.Eventually(t, func() error {
		node = get(s.Nodes.GetNode(t.Context(), &pb.GetNodeRequest{Name: name}))(t)
		return check(node.GetState() == state && strings.Contains(node.GetProblem(), problem), "node is %v, want %s (%s)", node, state, problem)
	})
	return node
}

func stopOf(kind, name string) *pb.StopRequest {
	return &pb.StopRequest{Scope: &pb.Scope{Kind: kind, Name: name}}
}

func idsOf(sessions []*pb.Session) (ids []string) {
	for _, session := range sessions {
		ids = append(ids, session.GetId())
	}
	return ids
}

// logBook keeps what a server logs.
type logBook struct {
	mu    sync.Mutex
	text  []byte
	lines []logLine
}

type logLine struct{ Level, Message, Procedure, Role, Caller, Peer, Subject, Outcome string }

func (b *logBook) Write(text []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	var line logLine
	err := json.Unmarshal(text, &line)
	b.text, b.lines = append(b.text, text...), append(b.lines, line)
	return len(text), err
}

// find returns the lines that match each field that is set.
func (b *logBook) find(want logLine) []logLine {
	b.mu.Lock()
	defer b.mu.Unlock()
	differs := func(want, got string) bool { return want != "" && want != got }
	return slices.DeleteFunc(slices.Clone(b.lines), func(l logLine) bool {
		return differs(want.Level, l.Level) || differs(want.Message, l.Message) || differs(want.Procedure, l.Procedure) ||
			differs(want.Role, l.Role) || differs(want.Caller, l.Caller) || differs(want.Subject, l.Subject) || differs(want.Outcome, l.Outcome)
	})
}

// peers returns the addresses that a caller has called from.
func (b *logBook) peers(caller string) map[string]bool {
	peers := map[string]bool{}
	for _, line := range b.find(logLine{Caller: caller}) {
		peers[line.Peer] = true
	}
	return peers
}

func (b *logBook) contents() []byte {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(b.text)
}

func (b *logBook) await(t *testing.T, want logLine, count int) {
	t.Helper()
	testkit.Eventually(t, func() error {
		return check(len(b.find(want)) >= count, "fewer than %d log lines match %+v", count, want)
	})
}

func check(ok bool, format string, args ...any) error {
	if ok {
		return nil
	}
	return fmt.Errorf(format, args...)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// get unwraps the results of a call that must succeed: get(call())(t).
func get[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		must(t, err)
		return value
	}
}

// failure keeps only the error of a call.
func failure[T any](_ T, err error) error { return err }

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got, protocmp.Transform(), cmpopts.EquateEmpty()); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func wantText(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got error %v, want one with %q", err, text)
	}
}

func wantCode(t *testing.T, err error, code connect.Code, text string) {
	t.Helper()
	if err == nil || connect.CodeOf(err) != code || !strings.Contains(err.Error(), text) {
		t.Errorf("got error %v, want %s with %q", err, code, text)
	}
}

func wantRefusal(t *testing.T, err error, reason string) {
	t.Helper()
	if got := api.RefusalOf(err).GetReason(); got != reason {
		t.Errorf("got refusal %q (%v), want %q", got, err, reason)
	}
}
