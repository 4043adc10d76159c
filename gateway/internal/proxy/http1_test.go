package proxy_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit/origin"
)

const okReply = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"

// serveScript answers each request with the bytes that script returns, or hangs up if there are none.
// It counts connections, and each one's requests, from one.
func (r *rig) serveScript(script func(conn, request int) string) (url string, conns *atomic.Int64) {
	conns = &atomic.Int64{}
	return r.serveRaw(func(conn *net.TCPConn) {
		defer conn.Close()
		number, reader := int(conns.Add(1)), bufio.NewReader(conn)
		for request := 1; ; request++ {
			if _, err := http.ReadRequest(reader); err != nil {
				return
			}
			answer := script(number, request)
			if answer == "" {
				return
			}
			fmt.Fprint(conn, answer)
		}
	}), conns
}

func TestAnHTTP1ConnectionIsKeptOnlyAfterAWholeReplyAndNothingMore(t *testing.T) {
	for name, c := range map[string]struct {
		method, first string
		status        int
		conns         int64
	}{
		"a length":           {"GET", okReply, 200, 1},
		"chunks":             {"GET", "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\nSum: 1\r\n\r\n", 200, 1},
		"no content":         {"GET", "HTTP/1.1 204 No Content\r\n\r\n", 204, 1},
		"early hints":        {"GET", "HTTP/1.1 103 Early Hints\r\n\r\n" + okReply, 200, 1},
		"a head":             {"HEAD", strings.TrimSuffix(okReply, "ok"), 200, 1},
		"a head with a body": {"HEAD", okReply, 200, 2},
		"a second reply":     {"GET", okReply + "HTTP/1.1 410 Gone\r\nContent-Length: 0\r\n\r\n", 200, 2},
		"a wish to close":    {"GET", "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n", 200, 2},
		"HTTP/1.0":           {"GET", strings.Replace(okReply, "1.1", "1.0", 1), 200, 2},
		"a refused reply":    {"GET", "HTTP/1.1 200 OK\r\nContent-Encoding: br\r\nContent-Length: 2\r\n\r\n", 403, 2},
		"another protocol":   {"GET", "HTTP/1.1 101 Switching Protocols\r\n\r\n", 502, 2},
		"a huge head":        {"GET", "HTTP/1.1 200 OK\r\nLong: " + strings.Repeat("x", 65<<10) + "\r\nContent-Length: 0\r\n\r\n", 502, 2},
		"endless hints":      {"GET", strings.Repeat("HTTP/1.1 103 Early Hints\r\n\r\n", 4<<10) + okReply, 502, 2},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			url, conns := r.serveScript(func(conn, request int) string {
				if conn == 1 && request == 1 {
					return c.first
				}
				return okReply
			})
			g := r.guest("s-1", "api", h1)
			if got := g.start(c.method, url, nil).finish(); got.StatusCode != c.status || got.err != nil {
				t.Errorf("got %d %q, %v; want %d", got.StatusCode, got.text, got.err, c.status)
			}
			if g.get(url).want(200, "ok"); conns.Load() != c.conns {
				t.Errorf("two requests took %d connections; want %d", conns.Load(), c.conns)
			}
		})
	}
}

func TestOnlyAHarmlessRequestIsSentAgainAndOnlyOnce(t *testing.T) {
	r := newRig(t)
	url, conns := r.serveScript(func(conn, request int) string {
		if request > 1 || conn > 3 {
			return ""
		}
		return okReply
	})
	g := r.guest("s-1", "api", h1)
	g.get(url).want(200, "ok")
	g.get(url).want(200, "ok")
	g.start("POST", url, nil).finish().wantRefused(502, "origin", "broke off")
	g.get(url).want(200, "ok")
	if g.get(url).wantRefused(502, "origin", "broke off"); conns.Load() != 4 {
		t.Errorf("there were %d connections; want 4", conns.Load())
	}
}

func TestAKeptConnectionIsNotUsedOnceItsOriginHasHungUp(t *testing.T) {
	r := newRig(t)
	var raw *httptest.Server
	server := r.serve(hello, origin.HTTP1Only, func(s *httptest.Server) { raw = s })
	g := r.guest("s-1", "api", h1)
	g.get(server.URL).want(200, "hello")
	g.get(server.URL).want(200, "hello")
	raw.CloseClientConnections()
	g.start("POST", server.URL, nil).finish().want(200, "hello")
	if seen := server.Seen(); seen[0].From != seen[1].From || seen[1].From == seen[2].From {
		t.Errorf("the origin saw %+v", seen)
	}
}

func TestFewIdleConnectionsAreKept(t *testing.T) {
	const callers, kept = 20, 16
	r := newRig(t)
	var arrived, calls sync.WaitGroup
	arrived.Add(callers)
	url, _ := r.serveScript(func(int, int) string {
		arrived.Done()
		arrived.Wait()
		return okReply
	})
	g := r.guest("s-1", "api", h1)
	for range callers {
		calls.Go(func() { g.get(url).want(200, "ok") })
	}
	calls.Wait()
	r.awaitOrigins(kept)
}

func TestAGuestThatLeavesEndsItsRequestToAnHTTP1Origin(t *testing.T) {
	for name, answer := range map[string]string{"before the head": "", "in the body": strings.TrimSuffix(okReply, "k")} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			ctx, leave := context.WithCancel(t.Context())
			url := r.serveRaw(func(conn *net.TCPConn) {
				must(http.ReadRequest(bufio.NewReader(conn)))
				fmt.Fprint(conn, answer)
				leave()
			})
			if response, err := r.guest("s-1", "api", h1).RoundTrip(must(http.NewRequestWithContext(ctx, http.MethodGet, url, nil))); err == nil {
				_, _ = io.Copy(io.Discard, response.Body)
				_ = response.Body.Close()
			}
			r.awaitOrigins(0)
		})
	}
}
