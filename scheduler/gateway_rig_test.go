package scheduler_test

import (
	"bufio"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/gateway" //nolint:depguard // these tests run both daemons
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/tunnel"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
)

// realGateway is a gateway.Run.
type realGateway struct {
	config gateway.Config
	log    *logBook
	// metrics is the address of its metrics listener.
	metrics string
	// signal does what SIGTERM does, and wait returns what Run did.
	signal func()
	wait   func() error
}

func (s *server) gatewayToken(t *testing.T) string {
	t.Helper()
	return get(s.Gateways.CreateGatewayToken(t.Context(), &pb.CreateGatewayTokenRequest{}))(t).GetToken()
}

func (s *server) newGateway(t *testing.T, name string) *realGateway {
	t.Helper()
	g := &realGateway{log: &logBook{}}
	g.config = gateway.Config{
		DataDir: t.TempDir(), Servers: []string{s.addr}, Name: name, JoinToken: s.gatewayToken(t), CACert: s.file(t, "ca.pem"), Log: zerolog.New(g.log),
	}
	return g
}

func (s *server) readyGateway(t *testing.T, name string) *realGateway {
	t.Helper()
	g := s.newGateway(t, name)
	g.run(t)
	s.awaitGateway(t, name, api.NodeReady)
	return g
}

func (g *realGateway) run(t *testing.T) {
	config := g.config
	config.Listener, config.MetricsListener = listen(t), listen(t)
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error, 1)
	go func() { ended <- gateway.Run(ctx, config) }()
	wait := sync.OnceValue(func() error { return <-ended })
	g.metrics, g.signal, g.wait = config.MetricsListener.Addr().String(), cancel, wait
	t.Cleanup(func() {
		cancel()
		_ = wait() // A test that cares has asked.
	})
}

func (s *server) awaitGateway(t *testing.T, name, state string) {
	t.Helper()
	testkit.Eventually(t, func() error {
		list, err := s.Gateways.ListGateways(t.Context(), &pb.ListGatewaysRequest{})
		for _, g := range list.GetGateways() {
			if g.GetName() == name && g.GetState() == state {
				return nil
			}
		}
		return fmt.Errorf("the gateways are %v (%w), want %s %s", list, err, name, state)
	})
}

func (s *server) joinAsGateway(t *testing.T, token, name string) (*tls.Config, error) {
	key, link := get(pki.NewKey())(t), transport.NewClient([]string{s.addr}, pki.NodeToServer(s.root, nil))
	defer link.Close()
	request := &wire.JoinRequest{Token: token, Name: name, Csr: get(pki.NewCSR(key))(t), Gateway: true}
	joined, err := wireconnect.NewSyncServiceClient(link, transport.BaseURL).Join(t.Context(), request)
	return pki.NodeToServer(s.root, &tls.Certificate{Certificate: [][]byte{joined.GetCertificate()}, PrivateKey: key}), err
}

// enrolGateway returns the keys of a gateway that does not run.
func (s *server) enrolGateway(t *testing.T, name string) *tls.Config {
	t.Helper()
	return get(s.joinAsGateway(t, s.gatewayToken(t), name))(t)
}

// origin is an HTTPS server on loopback. /digest answers with a hash of the credential that it was
// shown, /echo with the credential itself, and /stream with whatever the test says.
type origin struct {
	*httptest.Server
	address netip.AddrPort
	last    atomic.Pointer[http.Request]

	mu      sync.Mutex
	streams map[http.ResponseWriter]bool
}

func newOrigin(t *testing.T) *origin {
	o := &origin{streams: map[http.ResponseWriter]bool{}}
	o.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		o.last.Store(r.Clone(context.Background()))
		switch r.URL.Path {
		case "/digest":
			fmt.Fprint(w, digestOf(strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")))
		case "/echo":
			fmt.Fprint(w, "you sent ", r.Header.Get("Authorization"))
		case "/stream":
			o.stream(w, r)
		}
	}))
	o.TLS = &tls.Config{ClientAuth: tls.RequestClientCert}
	o.StartTLS()
	o.address = netip.MustParseAddrPort(o.Listener.Addr().String())
	t.Cleanup(func() {
		o.CloseClientConnections()
		o.Close()
	})
	return o
}

func digestOf(secret string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(secret))) }

func (o *origin) stream(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "text/event-stream")
	o.mu.Lock()
	o.streams[w] = true
	w.(http.Flusher).Flush()
	o.mu.Unlock()
	<-r.Context().Done()
	o.mu.Lock()
	delete(o.streams, w)
	o.mu.Unlock()
}

func (o *origin) say(line string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for w := range o.streams {
		fmt.Fprintln(w, line)
		w.(http.Flusher).Flush()
	}
}

// fleet is a tenantFleet whose destination "tickets" is the origin, with the secret "key".
func (o *origin) fleet(tenant string) *pb.Fleet {
	f := tenantFleet(tenant)
	tickets := f.Destinations[0]
	tickets.Url, tickets.PrivateRanges, tickets.Ca = o.URL, []string{"127.0.0.1/32"}, string(pki.EncodeCertificate(o.Certificate().Raw))
	tickets.Credential, tickets.Tools[0].Path = &pb.Credential{As: "bearer", Secret: "key"}, "/*"
	return f
}

func (s *server) putSecret(t *testing.T, name, session, value string) *pb.Secret {
	t.Helper()
	return get(s.Secrets.PutSecret(t.Context(), &pb.PutSecretRequest{Name: name, Session: session, Value: value}))(t)
}

// guest is a session's way to the origin, as its node would make it. It keeps its SVID through any stop.
type guest struct {
	id      string
	root    *x509.Certificate
	origin  *origin
	gateway *wire.GatewayAddress
	svid    *tls.Certificate
	ca      *tunnel.CA
}

func (n *simulatedNode) gateways(t *testing.T) []*wire.GatewayAddress {
	t.Helper()
	return get(n.sync.Renew(t.Context(), &wire.RenewRequest{}))(t).GetGateways()
}

func (s *server) guestOf(t *testing.T, n *simulatedNode, session string, o *origin) *guest {
	t.Helper()
	key := get(pki.NewKey())(t)
	issued := get(n.identity.IssueX509SVID(t.Context(), &pb.IssueX509SVIDRequest{Session: session, Destination: "tickets", Csr: string(get(pki.NewCSR(key))(t))}))(t)
	g := &guest{id: session, root: s.root, origin: o, svid: &tls.Certificate{PrivateKey: key}, ca: get(tunnel.NewCA(session, time.Now()))(t)}
	for _, link := range get(pki.ParseCertificates([]byte(issued.GetChain())))(t) {
		g.svid.Certificate = append(g.svid.Certificate, link.Raw)
	}
	testkit.Eventually(t, func() error {
		if open := n.gateways(t); len(open) > 0 {
			g.gateway = open[0]
		}
		return check(g.gateway != nil, "the node is told of no gateway")
	})
	return g
}

func (g *guest) dial(ctx context.Context, _, _ string) (net.Conn, error) {
	dialer := tls.Dialer{Config: pki.NodeToGateway(g.root, pki.Gateway{Name: g.gateway.GetName(), Enrolment: g.gateway.GetEnrolment()}, g.svid)}
	host := g.origin.address.Addr().String()
	leaf, err := g.ca.Leaf(host)
	if err != nil {
		return nil, err
	}
	conn, err := dialer.DialContext(ctx, "tcp", g.gateway.GetAddress())
	if err != nil {
		return nil, err
	}
	opened, err := tunnel.Open(ctx, conn.(*tls.Conn), tunnel.Request{Host: host, Port: g.origin.address.Port(), Leaf: leaf})
	if err != nil {
		_ = conn.Close()
	}
	return opened, err
}

// open makes one request, on a connection of its own.
func (g *guest) open(t *testing.T, path string) (io.ReadCloser, error) {
	roots := x509.NewCertPool()
	roots.AddCert(get(x509.ParseCertificate(g.ca.CertificateDER()))(t))
	client := &http.Transport{DialContext: g.dial, TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true}
	response, err := client.RoundTrip(get(http.NewRequestWithContext(bounded(t), http.MethodGet, g.origin.URL+path, nil))(t))
	if err != nil {
		return nil, err
	}
	if response.StatusCode != http.StatusOK {
		defer response.Body.Close()
		reason, _ := io.ReadAll(response.Body)
		return nil, fmt.Errorf("%s: %s", response.Status, reason)
	}
	return response.Body, nil
}

func (g *guest) fetch(t *testing.T, path string) (string, error) {
	body, err := g.open(t, path)
	if err != nil {
		return "", err
	}
	defer body.Close()
	content, err := io.ReadAll(body)
	return string(content), err
}

// awaitCredential waits until the origin is shown this secret.
func (g *guest) awaitCredential(t *testing.T, secret string) {
	t.Helper()
	testkit.Eventually(t, func() error {
		got, err := g.fetch(t, "/digest")
		return check(got == digestOf(secret), "the origin was not shown %q (%v)", secret, err)
	})
}

// stream is an open response, which has carried a line.
type stream struct {
	origin *origin
	body   io.ReadCloser
	lines  *bufio.Reader
}

func (g *guest) stream(t *testing.T) *stream {
	t.Helper()
	body := get(g.open(t, "/stream"))(t)
	t.Cleanup(func() { _ = body.Close() })
	s := &stream{g.origin, body, bufio.NewReader(body)}
	s.wantOpen(t)
	return s
}

func (s *stream) wantOpen(t *testing.T) {
	t.Helper()
	s.origin.say("before")
	equal(t, "a line of the stream", get(s.lines.ReadString('\n'))(t), "before\n")
}

// wantCut has the origin go on, and reads the stream to its end.
func (s *stream) wantCut(t *testing.T) {
	t.Helper()
	s.origin.say("after")
	if rest, err := s.lines.ReadString('\n'); rest != "" || err == nil || strings.Contains(err.Error(), "context") {
		t.Errorf("the stream went on with %q (%v)", rest, err)
	}
}

// partiesOf returns each party's kind and name, and whether it has confirmed.
func partiesOf(receipt *pb.Receipt) map[string]bool {
	parties := map[string]bool{}
	for _, party := range receipt.GetParties() {
		parties[party.GetKind()+" "+party.GetName()] = party.GetConfirmed()
	}
	return parties
}
