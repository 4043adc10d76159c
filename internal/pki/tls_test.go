package pki_test

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/identity"
	"github.com/bulkhead-fleet/bulkhead/internal/issuer"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

// handshake connects two configurations over loopback, and returns what the listener saw.
func handshake(dialer, listener *tls.Config) (tls.ConnectionState, error) {
	socket := must(net.Listen("tcp", "127.0.0.1:0"))
	defer socket.Close()
	client := tls.Client(must(net.Dial("tcp", socket.Addr().String())), dialer)
	defer client.Close()
	server := tls.Server(must(socket.Accept()), listener)
	defer server.Close()

	dialed := make(chan error)
	go func() { dialed <- client.Handshake() }()
	err := errors.Join(server.Handshake(), <-dialed)
	return server.ConnectionState(), err
}

func serving(root *x509.Certificate, own tls.Certificate) *tls.Config {
	return pki.ServerListener(root, func() *tls.Certificate { return &own })
}

func listening(root *x509.Certificate, own tls.Certificate) *tls.Config {
	return pki.NodeListener(root, func() *tls.Certificate { return &own })
}

// insisting presents a certificate even to a listener that asks for another CA's.
func insisting(config *tls.Config, own tls.Certificate) *tls.Config {
	config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &own, nil }
	return config
}

func newSession(now time.Time) tls.Certificate {
	svids := must(issuer.New(domain, must(issuer.NewX509Key(domain, now)), must(issuer.NewJWTKey())))
	key := must(pki.NewKey())
	id := must(identity.ParseID("spiffe://fleet.example.test/tenant/t/pool/p/session/s/dest/d"))
	return tls.Certificate{Certificate: [][]byte{must(svids.SignX509(id, key.Public(), now)).Raw}, PrivateKey: key}
}

func TestWhoMayTalkToWhom(t *testing.T) {
	now := time.Now()
	longAgo := now.AddDate(-2, 0, 0)
	ca, otherCA := must(pki.LoadCA(newRoot(t, longAgo))), must(pki.LoadCA(newRoot(t, now)))
	root := ca.Certificate()
	server, otherServer := must(ca.IssueServer(nil, now)), must(otherCA.IssueServer(nil, now))
	a, b, session := newNode(ca, "a", now), newNode(ca, "b", now), newSession(now)

	for name, c := range map[string]struct {
		dialer, listener *tls.Config
		// caller is the node that the listener verified, if any.
		caller, refusal string
	}{
		"node to server":    {pki.NodeToServer(root, &a), serving(root, server), "a", ""},
		"joining to server": {pki.NodeToServer(root, nil), serving(root, server), "", ""},
		"server to node":    {pki.ServerToNode(root, server, node("a")), listening(root, a), "", ""},

		"node posing as a server":        {pki.NodeToServer(root, &a), serving(root, b), "", "unexpected ID"},
		"node posing as another":         {pki.ServerToNode(root, server, node("a")), listening(root, b), "", "unexpected ID"},
		"an earlier node of the name":    {pki.ServerToNode(root, server, pki.Node{Name: "a", Enrolment: "later"}), listening(root, a), "", "earlier node"},
		"node to node":                   {pki.ServerToNode(root, b, node("a")), listening(root, a), "", "unexpected ID"},
		"nobody to node":                 {pki.ServerToNode(root, tls.Certificate{}, node("a")), listening(root, a), "", "didn't provide a certificate"},
		"expired node to server":         {pki.NodeToServer(root, new(newNode(ca, "a", longAgo))), serving(root, server), "", "expired"},
		"node to another fleet's server": {pki.NodeToServer(root, &a), serving(root, otherServer), "", "unknown authority"},
		"another fleet's server to node": {pki.ServerToNode(root, otherServer, node("a")), listening(root, a), "", "unknown authority"},
		"another fleet's node to server": {insisting(pki.NodeToServer(root, nil), newNode(otherCA, "a", now)), serving(root, server), "", "unknown authority"},
		"session to server":              {insisting(pki.NodeToServer(root, nil), session), serving(root, server), "", "unknown authority"},
		"session to node":                {pki.ServerToNode(root, session, node("a")), listening(root, a), "", "unknown authority"},
		"a leaf given as the root":       {pki.NodeToServer(server.Leaf, nil), serving(root, server), "", "not a CA's"},
		"a malformed node name":          {pki.ServerToNode(root, server, node("../server")), listening(root, server), "", "path segment"},
		"a server without a certificate": {pki.NodeToServer(root, nil), pki.ServerListener(root, func() *tls.Certificate { return nil }), "", "no certificate yet"},
	} {
		t.Run(name, func(t *testing.T) {
			state, err := handshake(c.dialer, c.listener)
			if c.refusal != "" {
				wantError(t, err, c.refusal)
				return
			}
			if err != nil || state.Version != tls.VersionTLS13 || state.NegotiatedProtocol != "h2" {
				t.Fatalf("got %s and %q, %v", tls.VersionName(state.Version), state.NegotiatedProtocol, err)
			}
			var caller pki.Node
			if len(state.VerifiedChains) > 0 {
				caller, _ = pki.NodeOf(state.VerifiedChains[0][0])
			}
			if caller.Name != c.caller {
				t.Errorf("the listener verified node %q, want %q", caller, c.caller)
			}
		})
	}
}

const strictPython = `
import ssl, sys, urllib.request as request
context = ssl.create_default_context(cafile=sys.argv[1])
context.verify_flags |= ssl.VERIFY_X509_STRICT
opener = request.build_opener(request.ProxyHandler({}), request.HTTPSHandler(context=context))
print(opener.open(sys.argv[2]).read().decode(), end="")
`

func TestOrdinaryClientsAcceptServersAndNoNode(t *testing.T) {
	ca := must(pki.LoadCA(newRoot(t, time.Now())))
	rootFile := filepath.Join(t.TempDir(), "ca.pem")
	if err := os.WriteFile(rootFile, pki.EncodeCertificate(ca.Certificate().Raw), 0o600); err != nil {
		t.Fatal(err)
	}
	var own atomic.Pointer[tls.Certificate]
	socket := must(net.Listen("tcp", "127.0.0.1:0"))
	server := &http.Server{
		Handler:   http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "hello") }),
		TLSConfig: pki.ServerListener(ca.Certificate(), own.Load),
		ErrorLog:  log.New(io.Discard, "", 0),
	}
	go func() { _ = server.ServeTLS(socket, "", "") }()
	defer server.Close()
	_, port, _ := net.SplitHostPort(socket.Addr().String())

	for client, arguments := range map[string][]string{
		"curl":    {"-q", "--silent", "--show-error", "--ipv4", "--noproxy", "*", "--cacert"},
		"python3": {"-c", strictPython},
	} {
		for _, host := range []string{"localhost", "127.0.0.1"} {
			t.Run(client+"/"+host, func(t *testing.T) {
				get := func() (string, error) {
					out, err := exec.Command(testkit.NeedCommand(t, client), append(arguments, rootFile, "https://"+host+":"+port)...).CombinedOutput()
					return string(out), err
				}
				own.Store(new(must(ca.IssueServer([]string{host}, time.Now()))))
				if out, err := get(); out != "hello" {
					t.Errorf("refused the server: %v\n%s", err, out)
				}
				own.Store(new(newNode(ca, host, time.Now())))
				if out, err := get(); err == nil || !strings.Contains(out, "certificate") {
					t.Errorf("did not refuse a node named %s for its certificate: %v\n%s", host, err, out)
				}
			})
		}
	}
}
