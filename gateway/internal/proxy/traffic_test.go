package proxy_test

import (
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"

	"golang.org/x/net/websocket"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit/origin"
)

// takeTraffic adds to sent and received bytes, by "pool session destination".
func (r *rig) takeTraffic(totals map[string][2]uint64) {
	sessions, _ := r.TakeTraffic()
	for _, session := range sessions {
		for _, used := range session.Destinations {
			key := fmt.Sprint(session.Pool, " ", session.Session, " ", used.Destination)
			totals[key] = [2]uint64{totals[key][0] + used.BytesSent, totals[key][1] + used.BytesReceived}
		}
	}
}

func TestEachByteIsTakenOnceAndWhileItsStreamIsOpen(t *testing.T) {
	r := newRig(t)
	echo := origin.Start(t, "api.test", http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if request.Method == http.MethodGet {
			websocket.Handler(func(conn *websocket.Conn) { _, _ = io.Copy(conn, conn) }).ServeHTTP(w, request)
			return
		}
		fmt.Fprint(w, strings.Repeat(string(must(io.ReadAll(request.Body))), 2))
	}))
	db := listenTCP(t, func(conn *net.TCPConn) { _, _ = io.Copy(conn, conn) })
	r.grant(anything("api", echo), db)
	totals := map[string][2]uint64{}

	var posts sync.WaitGroup
	for _, version := range []string{h1, h2} {
		posts.Go(func() {
			guest := r.guest("s-2", "api", version)
			for range 20 {
				guest.start("POST", echo.URL, strings.NewReader("ten bytes.")).finish().want(200, "ten bytes.ten bytes.")
			}
		})
	}
	for _, stream := range []io.ReadWriter{r.webSocket(echo, "/"), must(r.open("s-1", "db", db.Url))} {
		for range 20 {
			send(t, stream, "hello\n")
			expect(t, stream, "hello\n")
			r.takeTraffic(totals)
		}
	}
	posts.Wait()
	r.takeTraffic(totals)

	// A frame's head has six bytes from a client, and two from a server.
	want := map[string][2]uint64{"acme/agents s-2 api": {400, 800}, "acme/agents s-1 api": {20 * 12, 20 * 8}, "acme/agents s-1 db": {120, 120}}
	if !maps.Equal(totals, want) {
		t.Errorf("got %v, want %v", totals, want)
	}
	if sessions, more := r.TakeTraffic(); len(sessions) > 0 || more {
		t.Errorf("open streams that are quiet gave %v", sessions)
	}
}
