package proxy_test

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/http2"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/gateway/internal/proxy"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/origin"
	"github.com/bulkhead-fleet/bulkhead/internal/tunnel"
)

// tunnelOf gives the guest one connection, and returns the node's end of its tunnel.
func (r *rig) tunnelOf(g guest, url string) *tunnel.Conn {
	conn := must(r.open("s-1", "api", url))
	g.DialContext = func(context.Context, string, string) (net.Conn, error) { return conn, nil }
	return conn.(*tunnel.Conn)
}

func awaitIdle(t *testing.T, conn *tunnel.Conn) (answered time.Time) {
	t.Helper()
	testkit.Eventually(t, func() error {
		var idle bool
		if idle, answered = conn.Idle(); !idle {
			return errors.New("the tunnel is not idle")
		}
		return nil
	})
	return answered
}

// wantBusy first lets a notice come through a later tunnel, so that one for conn would have come too.
func (r *rig) wantBusy(conn *tunnel.Conn, url string) {
	r.t.Helper()
	control := r.guest("s-1", "api", h1)
	later := r.tunnelOf(control, url)
	control.get(url + "/control")
	awaitIdle(r.t.(*testing.T), later)
	if idle, _ := conn.Idle(); idle {
		r.t.Error("the tunnel is idle")
	}
}

func TestATunnelIsIdleOnlyBetweenRequests(t *testing.T) {
	for name, options := range map[string][]origin.Option{"https": nil, "http": {origin.Plain}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			bothVersions(t, func(t *testing.T, version string) {
				r, end := newRig(t), make(chan struct{})
				server := r.serve(func(w http.ResponseWriter, request *http.Request) {
					if flush(w, "first\n"); request.URL.Path == "/slow" {
						<-end
					}
				}, options...)
				g := r.guest("s-1", "api", version)
				conn := r.tunnelOf(g, server.URL)
				g.get(server.URL+"/x").want(200, "first\n")
				before := awaitIdle(t, conn)

				stream := g.start("GET", server.URL+"/slow", nil)
				expect(t, stream.Body, "first\n")
				if version == h2 { // The end of one stream is not the end of all.
					g.get(server.URL+"/x").want(200, "first\n")
				}
				r.wantBusy(conn, server.URL)
				close(end)
				stream.finish().want(200, "")
				if after := awaitIdle(t, conn); !after.After(before) {
					t.Errorf("the last reply ended at %v, and the one before at %v", after, before)
				}
			})
		})
	}
}

func TestAPingIsNoRequest(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	server := r.serve(hello)
	conn, config := must(r.open("s-1", "api", server.URL)).(*tunnel.Conn), r.guestTLS(server.Host)
	config.NextProtos = []string{"h2"}
	client := must(new(http2.Transport).NewClientConn(tls.Client(conn, config))) //nolint:staticcheck // That of net/http cannot ping.
	check(t, client.Ping(t.Context()))
	before := awaitIdle(t, conn)
	check(t, client.Ping(t.Context()))
	if after := awaitIdle(t, conn); after != before {
		t.Errorf("a ping counted as a reply that ended at %v", after)
	}
}

func TestATunnelIsBusyFromARequestsFirstByte(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	server := r.serve(hello, origin.Plain)
	conn := must(r.open("s-1", "api", server.URL)).(*tunnel.Conn)
	go func() { _, _ = io.Copy(io.Discard, conn) }()
	r.wantBusy(conn, server.URL)
	send(t, conn, "GET /x HTTP/1.1\r\nHost: "+strings.TrimPrefix(server.URL, "http://")+"\r\n\r\n")
	awaitIdle(t, conn)
	send(t, conn, "G")
	r.wantBusy(conn, server.URL)
}

func TestAQuietWebSocketIsBusy(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	server := r.serve(func(w http.ResponseWriter, request *http.Request) {
		if request.URL.Path == "/chat" {
			hijacked, _, _ := http.NewResponseController(w).Hijack()
			defer hijacked.Close()
			_, _ = io.WriteString(hijacked, switched(webSocketKey))
			<-t.Context().Done()
		}
	}, origin.Plain)
	conn := must(r.open("s-1", "api", server.URL)).(*tunnel.Conn)
	send(t, conn, webSocketRequest(server.URL))
	expect(t, conn, "HTTP/1.1 101")
	go func() { _, _ = io.Copy(io.Discard, conn) }()
	r.wantBusy(conn, server.URL)
}

func TestACallThatWaitsForApprovalIsBusy(t *testing.T) {
	t.Parallel()
	r, server, asked := supervisedRig(t, proxy.Limits{})
	g := r.guest("s-1", "api", h2)
	conn := r.tunnelOf(g, server.URL)
	replied := g.begin(t.Context(), "POST", server.URL+"/x", strings.NewReader("it"))
	question := <-asked
	r.wantBusy(conn, server.URL)
	question.settle(api.ApprovalApproved, "")
	(<-replied).want(200, "got it")
	awaitIdle(t, conn)
}
