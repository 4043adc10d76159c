package egress

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/tunnel"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/gate"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/reconcile"
)

// patience only ends a test that would otherwise hang.
const patience = time.Minute

var (
	tickets  = &wire.Grant{Destination: "tickets", Scheme: "https", Host: "tickets.test", Port: 443}
	buckets  = &wire.Grant{Destination: "buckets", Scheme: "http", Host: "*.store.test", Port: 80}
	special  = &wire.Grant{Destination: "special", Scheme: "http", Host: "special.store.test", Port: 80}
	database = &wire.Grant{Destination: "database", Scheme: "tcp", Host: "192.0.2.5", Port: 5432}
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// node serves one real gate, whose guest is a network namespace. The test plays the reconciler.
type node struct {
	*Service
	t        *testing.T
	ca       *pki.CA
	bound    reconcile.Bound
	follower reconcile.Follower
	gatePath string
	guest    string
	listed   wire.RenewResponse

	mu       sync.Mutex
	recorded []Refusal
}

func newNode(t *testing.T, granted ...*wire.Grant) *node {
	testkit.NeedRoot(t)
	n := &node{t: t, gatePath: filepath.Join(t.TempDir(), "gate")}
	certificate, key, err := pki.NewCA(spiffeid.RequireTrustDomainFromString("fleet.test"), time.Now())
	must(t, err)
	n.ca, err = pki.LoadCA(certificate, key)
	must(t, err)
	link, err := gate.Create(n.gatePath)
	must(t, err)
	t.Cleanup(func() { must(t, gate.Destroy(n.gatePath)) })
	n.guest, err = link.Veth()
	must(t, err)
	n.bound = reconcile.Bound{Run: &wire.Run{Assignment: &wire.Assignment{Session: "s-1", Grants: granted}}, Gate: link, Dir: t.TempDir()}
	n.startAgent()
	t.Cleanup(n.stopAgent)
	return n
}

func (n *node) startAgent() {
	n.Service = New(Config{Root: n.ca.Certificate(), Identities: n, Record: func(r Refusal) {
		n.mu.Lock()
		defer n.mu.Unlock()
		n.recorded = append(n.recorded, r)
	}})
	n.Learn(&n.listed)
	var err error
	n.follower, err = n.Bind(n.bound)
	must(n.t, err)
	n.setOpen(true)
}

func (n *node) stopAgent() {
	if n.follower != nil {
		n.setOpen(false)
		n.follower.End()
		n.follower = nil
	}
}

func (n *node) setOpen(open bool) { n.follower.Change(n.bound.Run.GetAssignment(), open)() }

func (n *node) grant(granted ...*wire.Grant) {
	n.bound.Run.Assignment = &wire.Assignment{Session: "s-1", Grants: granted}
	n.setOpen(true)
}

// X509 stands in for the servers, with a certificate that has the session and destination as its name.
func (n *node) X509(_ context.Context, session, destination string) (*tls.Certificate, error) {
	certificate, err := n.ca.IssueServer([]string{destination + "." + session}, time.Now())
	return &certificate, err
}

func (n *node) Forget(string) {}

// fakeGateway speaks the real protocol. It says what it was asked for, then echoes, and says "bye" at the end.
type fakeGateway struct {
	net.Listener
	refusal atomic.Pointer[tunnel.Refusal]
	asked   atomic.Int64
	open    atomic.Int64
	// handOver, if set, is given each tunnel instead, before it is admitted.
	handOver atomic.Pointer[chan *tunnel.Conn]
}

func (n *node) addGateway() *fakeGateway {
	who := pki.Gateway{Name: fmt.Sprint("gateway-", len(n.listed.Gateways)), Enrolment: "e1"}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must(n.t, err)
	certificate, err := n.ca.IssueGateway(who, key.Public(), time.Now(), time.Hour)
	must(n.t, err)
	g := &fakeGateway{}
	g.Listener, err = tls.Listen("tcp", "127.0.0.1:0", &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: key}}, ClientAuth: tls.RequireAnyClientCert,
	})
	must(n.t, err)
	n.t.Cleanup(func() { _ = g.Close() })
	go func() {
		for conn, err := g.Accept(); err == nil; conn, err = g.Accept() {
			go g.serve(n.t.Context(), conn.(*tls.Conn))
		}
	}()
	n.listed.Gateways = append(n.listed.Gateways, &wire.GatewayAddress{Name: who.Name, Enrolment: who.Enrolment, Address: g.Addr().String()})
	n.Learn(&n.listed)
	return g
}

func (g *fakeGateway) serve(ctx context.Context, raw *tls.Conn) {
	defer raw.Close()
	conn, request, err := tunnel.Accept(raw)
	if err != nil {
		return
	}
	g.asked.Add(1)
	if handOver := g.handOver.Load(); handOver != nil {
		*handOver <- conn
		<-ctx.Done()
		return
	}
	if refusal := g.refusal.Load(); refusal != nil {
		_ = conn.Refuse(refusal)
		fmt.Fprint(conn, "explained")
		return
	}
	g.open.Add(1)
	defer g.open.Add(-1)
	_ = conn.Admit()
	var leaf []string
	if request.Leaf != nil {
		leaf = request.Leaf.Leaf.DNSNames
	}
	as := raw.ConnectionState().PeerCertificates[0].DNSNames
	fmt.Fprintf(conn, "%s:%d as %s with %s\n", request.Host, request.Port, as[len(as)-1], leaf)
	if _, err := io.Copy(conn, conn); err == nil {
		fmt.Fprint(conn, "bye")
	}
}

// dial connects as the guest does.
func (n *node) dial(network string, to netip.AddrPort) (conn net.Conn, err error) {
	var done sync.WaitGroup
	done.Go(func() {
		runtime.LockOSThread()
		home, homeErr := netns.Get()
		guest, guestErr := netns.GetFromPath(n.guest)
		if err = errors.Join(homeErr, guestErr, netns.Set(guest)); err == nil {
			conn, err = net.DialTimeout(network+"4", to.String(), patience)
		}
		if netns.Set(home) == nil {
			runtime.UnlockOSThread()
		}
		_, _ = home.Close(), guest.Close()
	})
	done.Wait()
	if err != nil {
		return nil, err
	}
	n.t.Cleanup(func() { _ = conn.Close() })
	return conn, conn.SetDeadline(time.Now().Add(patience))
}

func (n *node) query(network, name string, kind uint16) *dns.Msg {
	n.t.Helper()
	conn, err := n.dial(network, gate.DNSAddr)
	must(n.t, err)
	defer conn.Close()
	reply, _, err := (&dns.Client{Timeout: patience}).ExchangeWithConn(new(dns.Msg).SetQuestion(dns.Fqdn(name), kind), &dns.Conn{Conn: conn})
	must(n.t, err)
	return reply
}

func (n *node) resolve(name string, port uint16) netip.AddrPort {
	n.t.Helper()
	reply := n.query("udp", name, dns.TypeA)
	if len(reply.Answer) != 1 {
		n.t.Fatalf("%s: got %v", name, reply)
	}
	return netip.AddrPortFrom(netip.MustParseAddr(reply.Answer[0].(*dns.A).A.String()), port)
}

// greet connects, and returns the gateway's first line.
func (n *node) greet(to netip.AddrPort) (conn net.Conn, line string, err error) {
	conn, err = n.dial("tcp", to)
	for next := make([]byte, 1); err == nil; line += string(next) {
		if _, err = conn.Read(next); next[0] == '\n' {
			break
		}
	}
	return conn, line, err
}

func (n *node) connect(to netip.AddrPort) net.Conn {
	n.t.Helper()
	conn, _, err := n.greet(to)
	must(n.t, err)
	return conn
}

func (n *node) wantRefused(to netip.AddrPort) {
	n.t.Helper()
	if _, line, err := n.greet(to); !errors.Is(err, unix.ECONNREFUSED) && !errors.Is(err, unix.ECONNRESET) {
		n.t.Fatalf("%s: got %q and %v, want it refused", to, line, err)
	}
}

// wantRecord waits for a refusal, whatever its message.
func (n *node) wantRecord(want Refusal) {
	n.t.Helper()
	want.Session = "s-1"
	testkit.Eventually(n.t, func() error {
		n.mu.Lock()
		defer n.mu.Unlock()
		if !slices.ContainsFunc(n.recorded, func(r Refusal) bool { r.Message = ""; return r == want }) {
			return fmt.Errorf("%+v is not among %+v", want, n.recorded)
		}
		return nil
	})
}

func (n *node) until(what string, holds func() bool) {
	n.t.Helper()
	testkit.Eventually(n.t, func() error {
		if !holds() {
			return errors.New("it is not so that " + what)
		}
		return nil
	})
}

func wantEcho(t *testing.T, conn net.Conn) {
	t.Helper()
	got := make([]byte, 4)
	fmt.Fprint(conn, "ping")
	if _, err := io.ReadFull(conn, got); string(got) != "ping" {
		t.Fatalf("got %q (%v), want an echo", got, err)
	}
}

func wantCut(t *testing.T, conn net.Conn) {
	t.Helper()
	fmt.Fprint(conn, "ping")
	if got, err := io.ReadAll(conn); len(got) > 0 || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("got %q (%v), want the connection cut", got, err)
	}
}
