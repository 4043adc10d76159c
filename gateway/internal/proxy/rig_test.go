package proxy_test

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rs/zerolog"
	"github.com/spiffe/go-spiffe/v2/spiffeid"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/gateway/internal/proxy"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/pki/authority"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/origin"
	"github.com/bulkhead-fleet/bulkhead/internal/tunnel"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

const (
	// apiKey has bytes that each kind of escaping changes.
	apiKey = "sk-Zq8/Lw+3xT=v&Ke7Rn2Yb"
	h1, h2 = "HTTP/1.1", "HTTP/2.0"
)

var domain = spiffeid.RequireTrustDomainFromString("fleet.test")

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A rig is a proxy with stand-ins for the servers, which feed it, and for the gate, which opens tunnels.
type rig struct {
	*proxy.Proxy
	t       testing.TB
	address string
	svids   *authority.Authority
	cluster *pki.CA
	// ca is the one that guests trust.
	ca       *tunnel.CA
	sessions []*wire.EgressSession
	policy   *wire.EgressPolicy

	mu     sync.Mutex
	events []proxy.Event
	log    strings.Builder
	tokens []string
	// hosts has the names that do not resolve to 127.0.0.1.
	hosts map[string][]netip.Addr
}

var gateway = pki.Gateway{Name: "g1", Enrolment: "first"}

func newAuthority() *authority.Authority {
	certDER, keyDER, err := authority.NewRoot(domain, "SVIDs", time.Now())
	return must(authority.Load(must(certDER, err), keyDER))
}

func newRig(t testing.TB, options ...func(*proxy.Config)) *rig {
	certDER, keyDER, err := pki.NewCA(domain, time.Now())
	check(t, err)
	r := &rig{
		t: t, svids: newAuthority(), cluster: must(pki.LoadCA(certDER, keyDER)), ca: must(tunnel.NewCA("s-1", time.Now())),
		hosts: map[string][]netip.Addr{},
		sessions: []*wire.EgressSession{
			{Id: "s-1", Pool: "acme/agents", Node: "n1", User: "ada", Params: map[string]string{"ticket": "41"}},
			{Id: "s-2", Pool: "acme/agents", Node: "n2"},
			{Id: "s-3", Pool: "globex/agents", Node: "n2"},
		},
	}
	config := proxy.Config{
		Identities: r, Resolver: r, Log: zerolog.New(r), Observe: r.observe,
		Limits: proxy.Limits{CatchUp: time.Millisecond, Handshake: time.Minute},
	}
	for _, option := range options {
		option(&config)
	}
	r.Proxy = proxy.New(config)
	r.Apply(r.snapshot(), nil, true)
	r.Extend(host.Uptime() + time.Hour)

	key := must(pki.NewKey())
	own := &tls.Certificate{Certificate: [][]byte{must(r.cluster.IssueGateway(gateway, key.Public(), time.Now(), time.Hour))}, PrivateKey: key}
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	r.address = listener.Addr().String()
	served := make(chan error)
	go func() { served <- r.Serve(t.Context(), listener, func() *tls.Certificate { return own }) }()
	t.Cleanup(func() {
		check(t, <-served)
		testkit.Eventually(t, func() error {
			if stats := r.Stats(); stats.Tunnels+stats.Requests+stats.Origins != 0 {
				return fmt.Errorf("something is still open: %+v", stats)
			}
			return nil
		})
		if log := r.logged(); strings.Contains(log, apiKey[:12]) || strings.Contains(log, "panic") {
			t.Errorf("the log has a secret or a panic:\n%s", log)
		}
	})
	return r
}

func (r *rig) snapshot() *wire.EgressUpdate {
	return &wire.EgressUpdate{
		TrustDomain: domain.Name(), X509Roots: [][]byte{r.svids.Root().Raw}, Policy: r.policy, Sessions: r.sessions,
		Secrets: []*wire.EgressSecret{{Tenant: "acme", Name: "key", Value: []byte(apiKey)}},
	}
}

// policyOf grants every tool to its tenant's pool.
func policyOf(destinations ...*pb.Destination) *wire.EgressPolicy {
	pools := map[string]*wire.EgressPool{"acme": {Name: "acme/agents"}, "globex": {Name: "globex/agents"}}
	for _, d := range destinations {
		for _, tool := range d.Tools {
			pools[d.Tenant].Tools = append(pools[d.Tenant].Tools, d.Name+"/"+tool.Name)
		}
	}
	return &wire.EgressPolicy{Destinations: destinations, Pools: []*wire.EgressPool{pools["acme"], pools["globex"]}}
}

func (r *rig) grant(destinations ...*pb.Destination) {
	r.policy = policyOf(destinations...)
	r.Apply(&wire.EgressUpdate{Policy: r.policy}, nil, false)
}

func (r *rig) putSecret(session, value string) {
	r.Apply(&wire.EgressUpdate{Secrets: []*wire.EgressSecret{{Tenant: "acme", Session: session, Name: "key", Value: []byte(value)}}}, nil, false)
}

// anything is acme's destination for a server, with a bearer token and tools for every path.
func anything(name string, server *origin.Server) *pb.Destination {
	d := server.Destination("acme", name)
	d.Credential = &pb.Credential{As: "bearer", Secret: "key"}
	d.Tools = []*pb.Tool{
		{Name: "get", Method: "GET", Path: "/**", Websocket: true},
		{Name: "head", Method: "HEAD", Path: "/**"},
		{Name: "post", Method: "POST", Path: "/**"},
	}
	return d
}

// serve starts an origin, and grants anything on it as the destination "api".
func (r *rig) serve(handler http.HandlerFunc, options ...origin.Option) *origin.Server {
	server := origin.Start(r.t, "api.test", handler, options...)
	r.grant(anything("api", server))
	return server
}

func hello(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "hello") }

func flush(w http.ResponseWriter, text string) {
	fmt.Fprint(w, text)
	_ = http.NewResponseController(w).Flush()
}

func (r *rig) LookupNetIP(_ context.Context, _, name string) ([]netip.Addr, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if addresses, special := r.hosts[name]; special {
		return addresses, nil
	}
	return []netip.Addr{netip.MustParseAddr("127.0.0.1")}, nil
}

func (r *rig) resolve(name string, addresses ...string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.hosts[name] = nil
	for _, address := range addresses {
		r.hosts[name] = append(r.hosts[name], netip.MustParseAddr(address))
	}
}

// JWT makes a new token each time. It has only a JWT's shape, which is all that the proxy knows of one.
func (r *rig) JWT(_ context.Context, session, destination string) (string, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.tokens = append(r.tokens, session+"."+destination+"."+rand.Text())
	return r.tokens[len(r.tokens)-1], nil
}

func (r *rig) X509(_ context.Context, session, destination string) (*tls.Certificate, error) {
	tenant := "acme"
	if session == "s-3" {
		tenant = "globex"
	}
	return signSVID(r.svids, "/tenant/"+tenant+"/pool/agents/session/"+session+"/dest/"+destination, time.Now().Add(time.Hour)), nil
}

func signSVID(ca *authority.Authority, path string, expires time.Time) *tls.Certificate {
	key := must(pki.NewKey())
	leaf := must(ca.Sign(authority.Leaf{
		ID: spiffeid.RequireFromPath(domain, path), PublicKey: key.Public(), NotBefore: time.Now().Add(-time.Hour), NotAfter: expires,
	}, time.Now()))
	return &tls.Certificate{Certificate: [][]byte{leaf.Raw}, PrivateKey: key}
}

func (r *rig) Write(line []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.log.Write(line)
}

func (r *rig) logged() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.log.String()
}

func (r *rig) observe(event proxy.Event) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.events = append(r.events, event)
}

// event waits for one that matches.
func (r *rig) event(matches func(proxy.Event) bool) (found proxy.Event) {
	r.t.Helper()
	testkit.Eventually(r.t, func() error {
		r.mu.Lock()
		defer r.mu.Unlock()
		i := slices.IndexFunc(r.events, matches)
		if i < 0 {
			return fmt.Errorf("no such event among %+v", r.events)
		}
		found = r.events[i]
		return nil
	})
	return found
}

func (r *rig) refusal(rule string) proxy.Event {
	r.t.Helper()
	return r.event(func(e proxy.Event) bool { return e.Kind == proxy.KindRefusal && e.Rule == rule })
}

// openAs asks for a tunnel to a URL's host and port.
func (r *rig) openAs(svid *tls.Certificate, url string) (net.Conn, error) {
	scheme, address, _ := strings.Cut(url, "://")
	name, port, _ := net.SplitHostPort(address)
	request := tunnel.Request{Host: name, Port: uint16(must(strconv.Atoi(port)))}
	if scheme == "https" {
		request.Leaf = must(r.ca.Leaf(name))
	}
	conn, err := tls.Dial("tcp", r.address, pki.NodeToGateway(r.cluster.Certificate(), gateway, svid))
	if err != nil {
		return nil, err
	}
	context.AfterFunc(r.t.Context(), func() { _ = conn.NetConn().Close() })
	return tunnel.Open(r.t.Context(), conn, request)
}

func (r *rig) open(session, destination, url string) (net.Conn, error) {
	return r.openAs(must(r.X509(r.t.Context(), session, destination)), url)
}

// dial does as the gate does: it joins the guest even to a refused tunnel, if that explains itself.
func (r *rig) dial(session, destination, url string) (net.Conn, error) {
	conn, err := r.open(session, destination, url)
	if refusal, ok := errors.AsType[*tunnel.Refusal](err); ok && refusal.Explainer != nil {
		return refusal.Explainer, nil
	}
	return conn, err
}

func (r *rig) guestTLS(serverName string) *tls.Config {
	roots := x509.NewCertPool()
	roots.AddCert(must(x509.ParseCertificate(r.ca.CertificateDER())))
	return &tls.Config{RootCAs: roots, ServerName: serverName}
}

// secure is s-1's HTTP/1.1 connection to a server, for tests that write the bytes themselves.
func (r *rig) secure(destination string, server *origin.Server) net.Conn {
	return tls.Client(must(r.dial("s-1", destination, server.URL)), r.guestTLS(server.Host))
}

// A guest is an HTTP client that speaks one version only, and follows no redirect.
type guest struct {
	t testing.TB
	*http.Transport
}

func (r *rig) guest(session, destination, proto string) guest {
	dialer := func(scheme string) func(context.Context, string, string) (net.Conn, error) {
		return func(_ context.Context, _, address string) (net.Conn, error) {
			return r.dial(session, destination, scheme+"://"+address)
		}
	}
	transport := &http.Transport{DialContext: dialer("https"), TLSClientConfig: r.guestTLS(""), Protocols: &http.Protocols{}, DisableCompression: true}
	transport.Protocols.SetHTTP1(proto == h1)
	transport.Protocols.SetHTTP2(proto == h2)
	transport.Protocols.SetUnencryptedHTTP2(proto == h2)
	for _, d := range r.policy.GetDestinations() {
		if d.Name == destination && d.PlainHttp {
			transport.DialContext = dialer("http")
		}
	}
	return guest{r.t, transport}
}

// start returns as soon as the head of the reply has come. Headers are given as name and value.
func (g guest) start(method, url string, body io.Reader, headers ...string) reply {
	g.t.Helper()
	request := must(http.NewRequestWithContext(g.t.Context(), method, url, body))
	for pair := range slices.Chunk(headers, 2) {
		if pair[0] == "Host" {
			request.Host = pair[1]
		}
		request.Header[pair[0]] = append(request.Header[pair[0]], pair[1])
	}
	response, err := g.RoundTrip(request) //nolint:bodyclose // It ends with the test's context.
	check(g.t, err)
	return reply{t: g.t, Response: response}
}

func (g guest) get(url string, headers ...string) reply {
	g.t.Helper()
	return g.start("GET", url, nil, headers...).finish()
}

type reply struct {
	t testing.TB
	*http.Response
	text string
	// err is what cut the body short.
	err error
}

func (r reply) finish() reply {
	body, err := io.ReadAll(r.Body)
	r.text, r.err = string(body), err
	return r
}

func (r reply) want(status int, text string) {
	r.t.Helper()
	if r.StatusCode != status || r.text != text || r.err != nil {
		r.t.Errorf("got %d %.300q, %v; want %d %.300q", r.StatusCode, r.text, r.err, status, text)
	}
}

func (r reply) wantRefused(status int, rule, part string) {
	r.t.Helper()
	if r.StatusCode != status || r.Header.Get("Bulkhead-Rule") != rule || r.Header.Get("Bulkhead-Message") == "" ||
		!strings.Contains(r.text, "rule "+rule) || !strings.Contains(r.text, part) {
		r.t.Errorf("got %d %q with %v; want %d by rule %s with %q", r.StatusCode, r.text, r.Header, status, rule, part)
	}
}

func wantTunnelRefused(t testing.TB, err error, rule string, tryAnother bool) {
	t.Helper()
	if refusal, ok := errors.AsType[*tunnel.Refusal](err); !ok || refusal.Rule != rule || refusal.TryAnother != tryAnother {
		t.Errorf("got %#v; want a refusal by rule %s, with TryAnother %v", err, rule, tryAnother)
	}
}

func expect(t testing.TB, src io.Reader, text string) {
	t.Helper()
	got := make([]byte, len(text))
	if n, err := io.ReadFull(src, got); string(got) != text {
		t.Fatalf("read %q, %v; want %q", got[:n], err, text)
	}
}

func send(t testing.TB, dst io.Writer, text string) {
	t.Helper()
	_, err := io.WriteString(dst, text)
	check(t, err)
}

func bothVersions(t *testing.T, test func(t *testing.T, proto string)) {
	t.Run("h1", func(t *testing.T) { test(t, h1) })
	t.Run("h2", func(t *testing.T) { test(t, h2) })
}

// listenTCP is an origin that is not Go's HTTP server. It returns the destination "db", which is uninspected.
func listenTCP(t testing.TB, serve func(*net.TCPConn)) *pb.Destination {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	context.AfterFunc(t.Context(), func() { _ = listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			context.AfterFunc(t.Context(), func() { _ = conn.Close() })
			go serve(conn.(*net.TCPConn))
		}
	}()
	return &pb.Destination{
		Tenant: "acme", Name: "db", Url: fmt.Sprintf("tcp://db.test:%d", listener.Addr().(*net.TCPAddr).Port), Uninspected: true,
		PrivateRanges: []string{"127.0.0.1/32"}, Tools: []*pb.Tool{{Name: "connect"}},
	}
}

// serveRaw grants anything, as "api", on a plain HTTP origin that writes its own bytes.
func (r *rig) serveRaw(serve func(*net.TCPConn)) (url string) {
	url = strings.Replace(listenTCP(r.t, serve).Url, "tcp://db.", "http://api.", 1)
	r.grant(anything("api", &origin.Server{URL: url}))
	return url
}
