package proxy_test

import (
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

func echoBody(w http.ResponseWriter, request *http.Request) {
	_, _ = w.Write(must(io.ReadAll(request.Body)))
}

func TestFirstRequestsWithBodiesShareAnHTTP2Origin(t *testing.T) {
	bothVersions(t, func(t *testing.T, proto string) {
		r := newRig(t)
		server := r.serve(echoBody)
		for range 3 {
			r.grant() // The next link has no connection yet.
			r.grant(anything("api", server))
			g := r.guest("s-1", "api", proto)
			var posts sync.WaitGroup
			for i := range 16 {
				posts.Go(func() {
					g.start("POST", server.URL, strings.NewReader(fmt.Sprint(i))).finish().want(200, fmt.Sprint(i))
				})
			}
			posts.Wait()
		}
	})
}

func TestRequestsWithAndWithoutBodiesShareTheFirstHTTP2Connection(t *testing.T) {
	r := newRig(t)
	var conns atomic.Int64
	server := r.serve(echoBody, func(s *httptest.Server) {
		s.Config.ConnState = func(_ net.Conn, state http.ConnState) {
			if state == http.StateNew {
				conns.Add(1)
			}
		}
	})
	g := r.guest("s-1", "api", h1)
	g.get(server.URL).want(200, "")
	g.start("POST", server.URL, strings.NewReader("body")).finish().want(200, "body")
	if g.get(server.URL).want(200, ""); conns.Load() != 1 {
		t.Errorf("there were %d connections", conns.Load())
	}
}

func TestABodyEndsItsConnectionOnceAnOriginDropsToHTTP1(t *testing.T) {
	r := newRig(t)
	var dropped atomic.Bool
	server := r.serve(func(w http.ResponseWriter, request *http.Request) {
		if request.URL.Path == "/drop" {
			dropped.Store(true)
			w.Header().Set("Connection", "close")
		}
		fmt.Fprint(w, request.Proto, " ", request.Close)
	}, func(s *httptest.Server) {
		s.TLS.GetConfigForClient = func(*tls.ClientHelloInfo) (*tls.Config, error) {
			config := s.TLS.Clone()
			if dropped.Load() {
				config.NextProtos = []string{"http/1.1"}
			}
			return config, nil
		}
	})
	post := func(path string) reply {
		return r.guest("s-1", "api", h1).start("POST", server.URL+path, strings.NewReader("body")).finish()
	}
	post("/").want(200, "HTTP/2.0 false")
	post("/drop").want(200, "HTTP/2.0 false")
	if seen := server.Seen(); seen[0].From != seen[1].From {
		t.Errorf("a body ended an HTTP/2 connection: %+v", seen)
	}
	r.awaitOrigins(0)
	post("/").want(200, "HTTP/1.1 true")
}

func (r *rig) awaitOrigins(want int) {
	r.t.Helper()
	testkit.Eventually(r.t, func() error {
		if open := r.Stats().Origins; open != want {
			return fmt.Errorf("%d connections to origins are open; want %d", open, want)
		}
		return nil
	})
}
