package proxy_test

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/bulkhead-fleet/bulkhead/gateway/internal/proxy"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/origin"
)

func TestTunnelsAreLimited(t *testing.T) {
	for name, limit := range map[string]proxy.Limit{"for a node": {Session: 2, Node: 3}, "in all": {Session: 2, All: 3}} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, func(c *proxy.Config) { c.Limits.Tunnels = limit })
			server := r.serve(hello)
			first := must(r.open("s-1", "api", server.URL))
			must(r.open("s-1", "api", server.URL))
			_, err := r.open("s-1", "api", server.URL)
			wantTunnelRefused(t, err, "limit", false)

			must(r.open("s-2", "api", server.URL))
			_, err = r.open("s-2", "api", server.URL)
			wantTunnelRefused(t, err, "busy", true)

			check(t, first.Close())
			r.waitForTunnels(2)
			must(r.open("s-1", "api", server.URL))
		})
	}
}

func TestRequestsAndOriginConnectionsAreLimited(t *testing.T) {
	for what, limits := range map[string]proxy.Limits{
		"1 requests": {Requests: proxy.Limit{Session: 1}}, "1 connections to origins": {Origins: proxy.Limit{Session: 1}},
	} {
		r := newRig(t, func(c *proxy.Config) { c.Limits = limits })
		server := r.serve(func(w http.ResponseWriter, request *http.Request) {
			if flush(w, "hello"); request.URL.Path == "/slow" {
				<-request.Context().Done()
			}
		}, origin.HTTP1Only)
		r.guest("s-1", "api", h1).start("GET", server.URL+"/slow", nil)
		r.guest("s-1", "api", h1).get(server.URL+"/x").wantRefused(429, "limit", what)
		r.guest("s-2", "api", h1).get(server.URL+"/x").want(200, "hello")
	}
}

func TestHandshakesAreLimited(t *testing.T) {
	r := newRig(t, func(c *proxy.Config) { c.Limits.Handshakes.Node = 1 })
	server := r.serve(hello)
	silent := must(tls.Dial("tcp", r.address, pki.NodeToGateway(r.cluster.Certificate(), gateway, must(r.X509(t.Context(), "s-1", "api")))))
	defer silent.Close()
	if _, err := r.open("s-1", "api", server.URL); err == nil {
		t.Error("a second handshake was served")
	}
	r.refusal("busy")
}

func TestHeadsAreLimited(t *testing.T) {
	r := newRig(t)
	large := strings.Repeat("x", 80<<10)
	url := r.serveRaw(func(conn *net.TCPConn) {
		must(http.ReadRequest(bufio.NewReader(conn)))
		fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\nLarge: %s\r\n\r\n", large)
	})
	g := r.guest("s-1", "api", h1)
	g.get(url+"/x").wantRefused(502, "origin", "")
	if got := g.get(url+"/x", "Large", large); got.StatusCode != http.StatusRequestHeaderFieldsTooLarge {
		t.Errorf("got %d", got.StatusCode)
	}
}

func TestEventsSayWhoDidWhat(t *testing.T) {
	r := newRig(t)
	server := r.serve(func(w http.ResponseWriter, request *http.Request) {
		must(io.ReadAll(request.Body))
		hello(w, request)
	})
	g := r.guest("s-1", "api", h2)
	g.start("POST", server.URL+"/notes", strings.NewReader("hi")).finish().want(200, "hello")
	got := r.event(func(e proxy.Event) bool { return e.Kind == proxy.KindRequest })
	want := proxy.Event{
		Kind: proxy.KindRequest, Peer: "127.0.0.1", Session: "s-1", Pool: "acme/agents", User: "ada", Node: "n1",
		Destination: "api", Host: "api.test", Port: server.Port, Method: "POST", Path: "/notes", Tool: "post",
		Status: 200, BytesSent: 2, BytesReceived: 5, Duration: got.Duration,
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
	g.get(server.URL+"/notes?password=hush").wantRefused(403, "query", "")
	if log := r.logged(); !strings.Contains(log, `"event":"refusal"`) || !strings.Contains(log, `"rule":"query"`) || strings.Contains(log, "hush") {
		t.Errorf("the log is %s", log)
	}
}

func TestOneSessionCannotFloodTheLog(t *testing.T) {
	var r *rig
	t.Cleanup(func() { // This runs once the proxy has stopped.
		if !strings.Contains(r.logged(), `"dropped":`) {
			t.Error("the log does not say that events were dropped")
		}
	})
	r = newRig(t)
	server := r.serve(hello)
	g := r.guest("s-1", "api", h2)
	var sent uint64
	for ; r.Stats().DroppedEvents == 0 && sent < 5000; sent++ {
		g.get(server.URL + "/x?flood")
	}
	r.guest("s-2", "api", h2).get(server.URL + "/x?other")
	if stats := r.Stats(); stats.Refusals["query"] != sent+1 || !strings.Contains(r.logged(), `"session":"s-2"`) {
		t.Errorf("after %d refusals: %+v", sent+1, stats)
	}
}
