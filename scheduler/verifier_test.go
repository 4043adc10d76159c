package scheduler_test

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	stdlog "log"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/identity"
	"github.com/bulkhead-fleet/bulkhead/identity/verifier"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

// relyingParty is destination acme/tickets, on one server for X.509-SVIDs and another for JWT-SVIDs.
type relyingParty struct {
	mtls, bearer *httptest.Server
	token        string
}

// greet names the session. On /stream and /hijack it then keeps the response open.
func greet(w http.ResponseWriter, r *http.Request) {
	id, _ := verifier.FromContext(r.Context())
	if r.URL.Path == "/hijack" {
		conn, _, _ := http.NewResponseController(w).Hijack()
		fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\n\r\n%s\n", id.Session())
		return
	}
	fmt.Fprintln(w, id.Session())
	if r.URL.Path == "/stream" {
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	}
}

func (s *server) relyingParty(t *testing.T, maxStale time.Duration, addrs ...string) *relyingParty {
	t.Helper()
	request := &pb.CreateTokenRequest{Name: "tickets", Role: api.RoleVerifier, Tenant: "acme"}
	p := &relyingParty{token: get(s.Tokens.CreateToken(t.Context(), request))(t).GetSecret()}
	v := get(verifier.New(t.Context(), verifier.Config{Fleet: s.client(t, p.token, addrs...).Identity, Destination: "acme/tickets", MaxStale: maxStale}))(t)

	p.bearer = httptest.NewTLSServer(v.Middleware(http.HandlerFunc(greet)))
	p.mtls = httptest.NewUnstartedServer(p.bearer.Config.Handler)
	p.mtls.Listener, p.mtls.Config.ErrorLog = v.Listener(p.mtls.Listener), stdlog.New(io.Discard, "", 0)
	p.mtls.TLS, p.mtls.EnableHTTP2 = v.TLSConfig(&tls.Config{Certificates: p.bearer.TLS.Certificates}), true
	p.mtls.StartTLS()
	t.Cleanup(func() {
		v.Close()
		p.mtls.Close()
		p.bearer.Close()
	})
	return p
}

// proof is one of a session's SVIDs.
type proof struct {
	jwt  string
	x509 *tls.Certificate
	pem  string
}

func x509Proof(t *testing.T, client *api.Client, session, destination string) (proof, error) {
	key := get(pki.NewKey())(t)
	svid, err := client.Identity.IssueX509SVID(t.Context(), &pb.IssueX509SVIDRequest{Session: session, Destination: destination, Csr: string(get(pki.NewCSR(key))(t))})
	if err != nil {
		return proof{}, err
	}
	pair, err := tls.X509KeyPair([]byte(svid.GetChain()), get(pki.EncodeKey(key))(t))
	return proof{x509: &pair, pem: svid.GetChain()}, err
}

func (s *server) proofs(t *testing.T, session, destination string) []proof {
	t.Helper()
	token := get(s.Identity.IssueJWTSVID(t.Context(), &pb.IssueJWTSVIDRequest{Session: session, Destination: destination}))(t).GetToken()
	return []proof{{jwt: token}, get(x509Proof(t, s.Client, session, destination))(t)}
}

// call makes a connection of its own, and returns the first line. The rest follows in the reader.
func (p *relyingParty) call(t *testing.T, with proof, path string) (line string, rest io.ReadCloser, err error) {
	transport, url := p.bearer.Client().Transport.(*http.Transport).Clone(), p.bearer.URL
	transport.DisableKeepAlives = true
	if with.x509 != nil {
		url, transport.TLSClientConfig.Certificates = p.mtls.URL, []tls.Certificate{*with.x509}
		transport.ForceAttemptHTTP2, transport.TLSClientConfig.NextProtos = path != "/hijack", nil
	}
	request := get(http.NewRequestWithContext(t.Context(), http.MethodGet, url+path, nil))(t)
	if with.jwt != "" {
		request.Header.Set("Authorization", "Bearer "+with.jwt)
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return "", nil, err
	}
	line, err = bufio.NewReader(response.Body).ReadString('\n')
	if response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s", response.Status, line)
	}
	return strings.TrimSpace(line), response.Body, err
}

func (p *relyingParty) refuses(t *testing.T, proofs []proof, status string) {
	t.Helper()
	for _, with := range proofs {
		_, _, err := p.call(t, with, "/")
		if with.jwt != "" {
			wantText(t, err, status)
		} else if err == nil {
			t.Error("an X.509-SVID was accepted")
		}
	}
}

// hold opens a stream and a hijacked connection with each proof, and returns the wait for all to be cut.
func (p *relyingParty) hold(t *testing.T, session string, proofs []proof) (awaitCut func()) {
	t.Helper()
	var open sync.WaitGroup
	for _, with := range proofs {
		for _, path := range []string{"/stream", "/hijack"} {
			testkit.Eventually(t, func() error {
				greeted, rest, err := p.call(t, with, path)
				if err == nil {
					equal(t, "the session", greeted, session)
					open.Go(func() { _, _ = io.Copy(io.Discard, rest) })
				}
				return err
			})
		}
	}
	var cut atomic.Bool
	go func() {
		open.Wait()
		cut.Store(true)
	}()
	return func() {
		t.Helper()
		testkit.Eventually(t, func() error { return check(cut.Load(), "a connection is still open") })
	}
}

func TestARelyingPartySeesRevocation(t *testing.T) {
	t.Parallel()
	s, ctx := startServer(t, scheduler.Config{}), t.Context()
	s.tenant(t, "acme")
	s.tenant(t, "rival")
	both := tenantFleet("acme")
	both.Pools[0].Tools = []string{"tickets/read", "payroll/read"}
	s.apply(t, both)
	p := s.relyingParty(t, time.Hour, s.addr)
	asVerifier := s.client(t, p.token, s.addr)
	wantActive := func(proofs []proof, active bool) {
		t.Helper()
		for _, with := range proofs {
			verdict := get(asVerifier.Identity.Introspect(ctx, &pb.IntrospectRequest{Destination: "acme/tickets", Token: with.jwt, Chain: with.pem}))(t)
			equal(t, "active: "+verdict.GetReason(), verdict.GetActive(), active)
			equal(t, "it names the session", verdict.GetSession() != "", active)
		}
	}
	id, bystander := s.running(t, "acme/main", ""), s.running(t, "acme/main", "")
	own, others := s.proofs(t, id, "tickets"), s.proofs(t, bystander, "tickets")
	wantActive(own, true)

	// The rival's destination has the same name and URL.
	for _, misdirected := range [][]proof{s.proofs(t, id, "payroll"), s.proofs(t, s.running(t, "rival/main", ""), "tickets")} {
		p.refuses(t, misdirected, "401")
		wantActive(misdirected, false)
	}
	wantCode(t, failure(asVerifier.Identity.Introspect(ctx, &pb.IntrospectRequest{Destination: "rival/tickets", Token: own[0].jwt})), connect.CodePermissionDenied, "")
	wantText(t, failure(verifier.New(ctx, verifier.Config{Fleet: asVerifier.Identity, Destination: "acme/nope"})), "no destination")

	cut := p.hold(t, id, own)
	get(s.Stops.Pause(ctx, stopOf(api.ScopeSession, id)))(t)
	wantActive(own, false)
	cut()
	p.refuses(t, own, "403")
	bystanderCut := p.hold(t, bystander, others)

	get(s.Stops.Resume(ctx, stopOf(api.ScopeSession, id)))(t)
	cut = p.hold(t, id, own)
	get(s.Stops.Revoke(ctx, stopOf(api.ScopeSession, id)))(t)
	cut()
	wantActive(own, false)
	wantActive(others, true)

	both.Pools[0].Tools = []string{"payroll/read"}
	s.apply(t, both)
	bystanderCut()
	wantActive(others, false)
}

func TestARelyingPartySeesItsDestinationExpire(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	s.tenant(t, "acme")
	p := s.relyingParty(t, time.Hour, s.addr)
	id := s.running(t, "acme/main", "")
	own := s.proofs(t, id, "tickets")
	cut := p.hold(t, id, own)

	expiring := tenantFleet("acme")
	expiring.Destinations[0].Expires = timestamppb.New(time.Now().Add(2 * time.Second).Truncate(time.Second))
	s.apply(t, expiring)
	cut()
	verdict := get(s.Identity.Introspect(t.Context(), &pb.IntrospectRequest{Destination: "acme/tickets", Token: own[0].jwt}))(t)
	equal(t, "active", verdict.GetActive(), false)

	s.apply(t, tenantFleet("acme"))
	p.hold(t, id, own)
}

func TestARelyingPartyThatIsOutOfTouchFailsClosed(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	s.tenant(t, "acme")
	cable := testkit.NewCable(t, s.addr)
	p := s.relyingParty(t, 3*time.Second, cable.Addr)
	id := s.running(t, "acme/main", "")
	own := s.proofs(t, id, "tickets")

	cut := p.hold(t, id, own)
	heal := cable.Hang()
	cut()
	testkit.Eventually(t, func() error {
		_, _, err := p.call(t, own[0], "/")
		return check(err != nil && strings.Contains(err.Error(), "503"), "it answered %v", err)
	})
	heal()
	p.hold(t, id, own)
}

func TestMutualTLSRunsThroughThreeRotationsAndAFailover(t *testing.T) {
	t.Parallel()
	all := startServers(t, 3, scheduler.Config{Signing: scheduler.Signing{RefreshHint: time.Second}})
	leader := all.leader(t)
	s, fleet := all.without(leader)[0], all.client(t)
	s.tenant(t, "acme")
	id := s.running(t, "acme/main", "")
	p := s.relyingParty(t, time.Hour, all.addrs()...)
	first := s.proofs(t, id, "tickets")
	p.hold(t, id, first)

	signers := map[string]bool{}
	for rotation := 1; rotation <= 3; rotation++ {
		get(fleet.Identity.RotateKeys(t.Context(), &pb.RotateKeysRequest{}))(t)
		// As a party that only polls would have it. The second time, the leader goes with the key still waiting.
		polled := s.bundle(t)
		if rotation == 2 {
			leader.stop()
			leader.vacate()
		}
		testkit.Eventually(t, func() error {
			with := get(x509Proof(t, fleet, id, "tickets"))(t)
			_, _, err := p.call(t, with, "/")
			must(t, err)
			get(identity.VerifyX509(get(pki.ParseCertificates([]byte(with.pem)))(t), polled, "acme", "tickets"))(t)
			signers[string(with.x509.Leaf.AuthorityKeyId)] = true
			return check(len(signers) > rotation, "the old key still signs")
		})
	}
	for _, with := range first {
		_, _, err := p.call(t, with, "/")
		must(t, err)
	}

	get(fleet.Identity.RotateKeys(t.Context(), &pb.RotateKeysRequest{Compromised: true}))(t)
	equal(t, "roots", len(s.bundle(t).X509Authorities()), 1)
	testkit.Eventually(t, func() error {
		_, _, err := p.call(t, first[0], "/")
		return check(err != nil, "a withdrawn key's token is still accepted")
	})
}
