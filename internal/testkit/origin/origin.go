// Package origin has the servers that tests let a session reach: any handler behind TLS, a git
// host, a Python package index and an npm registry. All listen on loopback.
package origin

import (
	"crypto/tls"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"
	"time"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/tunnel"
)

// Server is a running origin on 127.0.0.1. It speaks HTTP/1.1 and HTTP/2, over TLS with a CA of its own.
type Server struct {
	// URL is the origin as a destination names it: https://HOST:PORT.
	URL  string
	Host string
	Port uint16
	// CA is PEM, and empty for a plain server.
	CA string

	mu   sync.Mutex
	seen []Request
}

// Request is what an origin was sent.
type Request struct {
	Proto, Method, Host, Target string
	Header                      http.Header
	// From tells connections apart.
	From string
}

// An Option changes a server before it starts.
type Option func(*httptest.Server)

// HTTP1Only leaves out HTTP/2.
func HTTP1Only(s *httptest.Server) { s.EnableHTTP2, s.TLS.NextProtos = false, []string{"http/1.1"} }

// Plain leaves out TLS. HTTP/2 then needs prior knowledge.
func Plain(s *httptest.Server) {
	s.TLS, s.Config.Protocols = nil, &http.Protocols{}
	s.Config.Protocols.SetHTTP1(true)
	s.Config.Protocols.SetUnencryptedHTTP2(true)
}

// WantClientCertificate demands one, and leaves checking it to the handler.
func WantClientCertificate(s *httptest.Server) { s.TLS.ClientAuth = tls.RequireAnyClientCert }

// Start serves handler as host until the test ends. To a client that names another host, it is that host.
func Start(t testing.TB, host string, handler http.Handler, options ...Option) *Server {
	t.Helper()
	ca, err := tunnel.NewCA("of "+host, time.Now())
	check(t, err)
	leaf, err := ca.Leaf(host)
	check(t, err)

	s := &Server{Host: host}
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		s.mu.Lock()
		s.seen = append(s.seen, Request{r.Proto, r.Method, r.Host, r.RequestURI, r.Header.Clone(), r.RemoteAddr})
		s.mu.Unlock()
		handler.ServeHTTP(w, r)
	}))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.EnableHTTP2 = true
	server.TLS = &tls.Config{
		Certificates:   []tls.Certificate{*leaf},
		GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) { return ca.Leaf(hello.ServerName) },
		NextProtos:     []string{"h2", "http/1.1"},
	}
	for _, option := range options {
		option(server)
	}
	scheme := "http"
	if server.TLS == nil {
		server.Start()
	} else {
		server.StartTLS()
		scheme, s.CA = "https", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: ca.CertificateDER()}))
	}
	t.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	s.Port = uint16(server.Listener.Addr().(*net.TCPAddr).Port)
	s.URL = fmt.Sprintf("%s://%s:%d", scheme, host, s.Port)
	return s
}

// Seen returns every request so far.
func (s *Server) Seen() []Request {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.seen)
}

// Destination describes the server. It needs tools or a preset, and a gateway that resolves Host to 127.0.0.1.
func (s *Server) Destination(tenant, name string) *pb.Destination {
	return &pb.Destination{
		Tenant: tenant, Name: name, Url: s.URL, Owner: "tests", Purpose: "A server that the test started",
		PrivateRanges: []string{"127.0.0.1/32"}, Ca: s.CA, PlainHttp: s.CA == "",
	}
}

// Require answers 401 unless a request has exactly this value, once, in the header.
func Require(header, value string, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !slices.Equal(r.Header.Values(header), []string{value}) {
			http.Error(w, "the credential is missing or wrong", http.StatusUnauthorized)
			return
		}
		next.ServeHTTP(w, r)
	})
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
