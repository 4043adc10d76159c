package proxy_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/net/websocket"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/origin"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// An end is one side of an open stream. A half that the stream does not have is nil.
type end struct {
	io.Reader
	io.Writer
}

type stream struct {
	name          string
	guest, origin end
}

func (s stream) directions() []end {
	if s.guest.Writer == nil {
		return []end{{s.guest.Reader, s.origin.Writer}}
	}
	return []end{{s.guest.Reader, s.origin.Writer}, {s.origin.Reader, s.guest.Writer}}
}

func (s stream) exchange(t testing.TB, text string) {
	t.Helper()
	for _, direction := range s.directions() {
		send(t, direction, text)
		expect(t, direction, text)
	}
}

type flushWriter struct{ w http.ResponseWriter }

func (f flushWriter) Write(p []byte) (int, error) {
	n, err := f.w.Write(p)
	return n, errors.Join(err, http.NewResponseController(f.w).Flush())
}

// openStreams gives s-1 one stream of each kind, to the destinations "api" and "db".
func openStreams(r *rig) []stream {
	t, ends := r.t, make(chan end, 1)
	handOver := func(e end) {
		ends <- e
		<-t.Context().Done()
	}
	mux := http.NewServeMux()
	mux.Handle("/ws", websocket.Handler(func(conn *websocket.Conn) { handOver(end{conn, conn}) }))
	mux.HandleFunc("/", func(w http.ResponseWriter, request *http.Request) {
		if request.URL.Path == "/sse" {
			w.Header().Set("Content-Type", "text/event-stream")
		}
		flush(w, "")
		handOver(end{request.Body, flushWriter{w}})
	})
	server, db := origin.Start(t, "api.test", mux), listenTCP(t, func(conn *net.TCPConn) { handOver(end{conn, conn}) })
	r.grant(anything("api", server), db)

	var streams []stream
	add := func(name string, guest end) {
		streams = append(streams, stream{name, guest, <-ends})
		streams[len(streams)-1].exchange(t, "before\n")
	}
	add("SSE", end{Reader: r.guest("s-1", "api", h1).start("GET", server.URL+"/sse", nil).Body})
	body, upload := io.Pipe()
	context.AfterFunc(t.Context(), func() { _ = body.Close() })
	add("h2", end{r.guest("s-1", "api", h2).start("POST", server.URL+"/duplex", body).Body, upload})
	ws := r.webSocket(server, "/ws")
	add("WebSocket", end{ws, ws})
	raw := must(r.open("s-1", "db", db.Url))
	add("TCP", end{raw, raw})
	return streams
}

// change applies the rig's policy with every destination altered.
func (r *rig) change(alter func(*pb.Destination)) {
	destinations := proto.CloneOf(r.policy).Destinations
	for _, d := range destinations {
		alter(d)
	}
	r.grant(destinations...)
}

func hold(kind, name string) func(*rig) {
	return func(r *rig) { r.Apply(nil, []*pb.Scope{{Kind: kind, Name: name}}, false) }
}

func TestNoByteIsForwardedAfterAStop(t *testing.T) {
	for name, c := range map[string]struct {
		stop func(*rig)
		rule string
	}{
		"a held fleet":    {hold("fleet", ""), "held"},
		"a held tenant":   {hold("tenant", "acme"), "held"},
		"a held pool":     {hold("pool", "acme/agents"), "held"},
		"a held node":     {hold("node", "n1"), "held"},
		"an unknown hold": {hold("rack", "r7"), "held"},
		"a held session": {func(r *rig) {
			held := proto.CloneOf(r.sessions[0])
			held.Held = true
			r.Apply(&wire.EgressUpdate{Sessions: []*wire.EgressSession{held}}, nil, false)
		}, "held"},
		"a hold that is lifted at once": {func(r *rig) {
			hold("fleet", "")(r)
			r.Apply(nil, nil, false)
		}, "held"},
		"an ended session": {func(r *rig) { r.Apply(&wire.EgressUpdate{RemovedSessions: []string{"s-1"}}, nil, false) }, "session"},
		"a snapshot without it": {func(r *rig) {
			r.sessions = r.sessions[1:]
			r.Apply(r.snapshot(), nil, true)
		}, "session"},
		"removed grants": {func(r *rig) {
			r.Apply(&wire.EgressUpdate{Policy: &wire.EgressPolicy{Destinations: r.policy.Destinations}}, nil, false)
		}, "grant"},
		"tools for another user": {func(r *rig) {
			r.change(func(d *pb.Destination) {
				for _, tool := range d.Tools {
					tool.Users = []string{"root"}
				}
			})
		}, "user"},
		"an address that is no longer listed": {func(r *rig) { r.change(func(d *pb.Destination) { d.PrivateRanges = nil }) }, "grant"},
		"the end of the lease":                {func(r *rig) { r.Extend(host.Uptime()) }, "lease"},
		"an expiry": {func(r *rig) {
			soon := time.Now().Add(20 * time.Millisecond)
			r.change(func(d *pb.Destination) { d.Expires = timestamppb.New(soon) })
			time.Sleep(time.Until(soon))
		}, "expired"},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			streams := openStreams(r)
			c.stop(r)
			for _, s := range streams {
				for _, direction := range s.directions() {
					_, _ = io.WriteString(direction, "after\n")
				}
			}
			for _, s := range streams {
				for _, direction := range s.directions() {
					if n, err := direction.Read(make([]byte, 1)); n > 0 || err == nil {
						t.Errorf("%s forwarded a byte", s.name)
					}
				}
			}
			r.refusal(c.rule)
		})
	}
}

func TestQuietStreamsCloseWhenTimeRunsOut(t *testing.T) {
	for name, runOut := range map[string]func(*rig){
		"lease": func(r *rig) { r.Extend(host.Uptime() + 50*time.Millisecond) },
		"expiry": func(r *rig) {
			r.change(func(d *pb.Destination) { d.Expires = timestamppb.New(time.Now().Add(50 * time.Millisecond)) })
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			streams := openStreams(r)
			runOut(r)
			for _, s := range streams {
				for _, direction := range s.directions() {
					if _, err := direction.Read(make([]byte, 1)); err == nil {
						t.Errorf("%s is open", s.name)
					}
				}
			}
		})
	}
}

func TestAStopWaitsForNoPeer(t *testing.T) {
	r := newRig(t)
	streams := openStreams(r)
	var written atomic.Int64
	var floods int
	ended := make(chan struct{})
	for _, s := range streams {
		for _, direction := range s.directions() {
			floods++
			go func() {
				line := []byte(strings.Repeat("\n", 64<<10))
				for err := error(nil); err == nil; written.Add(1) {
					_, err = direction.Write(line)
				}
				ended <- struct{}{}
			}()
		}
	}
	// Nobody reads, so every buffer on the way fills.
	testkit.Eventually(t, func() error {
		before := written.Load()
		if time.Sleep(200 * time.Millisecond); before == 0 || written.Load() != before {
			return errors.New("the streams still flow")
		}
		return nil
	})
	hold("fleet", "")(r)
	if open := r.Stats().Origins; open != 0 {
		t.Errorf("%d connections to origins are open", open)
	}
	for range floods {
		<-ended
	}
}

func TestAStopDropsWhatTheKernelHasYetToSend(t *testing.T) {
	r := newRig(t)
	streams := openStreams(r)
	hold("fleet", "")(r)
	for _, direction := range streams[len(streams)-1].directions() {
		if _, err := direction.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("the connection ended with %v, not with a reset", err)
		}
	}
}

func TestStreamsOutliveChangesThatDoNotConcernThem(t *testing.T) {
	r := newRig(t)
	streams := openStreams(r)
	r.Apply(&wire.EgressUpdate{RemovedSessions: []string{"s-2"}}, []*pb.Scope{{Kind: "node", Name: "n2"}, {Kind: "tenant", Name: "globex"}}, false)
	r.Apply(proto.CloneOf(r.snapshot()), nil, true)
	r.putSecret("", "rotated-9f8e7d6c5b4a")
	r.change(func(d *pb.Destination) {
		d.Purpose, d.Expires = "Reworded", timestamppb.New(time.Now().Add(time.Hour))
		if d.Name == "api" {
			d.Tools[1] = &pb.Tool{Name: "put", Method: "PUT", Path: "/new"}
		}
	})
	for _, s := range streams {
		s.exchange(t, "after\n")
	}

	r.change(func(d *pb.Destination) {
		if d.Name == "api" {
			d.Tools[0].MaxResponseBytes = 1 << 20
		}
	})
	if _, err := streams[0].guest.Read(make([]byte, 1)); err == nil {
		t.Error("a stream outlived its size")
	}
	streams[len(streams)-1].exchange(t, "another destination\n")
}

func TestDrain(t *testing.T) {
	r := newRig(t)
	finish := make(chan struct{})
	server := r.serve(func(w http.ResponseWriter, request *http.Request) {
		if request.URL.Path == "/slow" {
			flush(w, "")
			<-finish
		}
		hello(w, request)
	})
	var slow []reply
	for _, version := range []string{h1, h2} {
		r.guest("s-1", "api", version).get(server.URL+"/idle").want(200, "hello")
		slow = append(slow, r.guest("s-1", "api", version).start("GET", server.URL+"/slow", nil))
	}
	drained := make(chan error, 1)
	go func() { drained <- r.Drain(t.Context()) }()
	r.waitForTunnels(len(slow))
	_, err := r.open("s-1", "api", server.URL)
	wantTunnelRefused(t, err, "draining", true)
	if len(drained) > 0 {
		t.Fatal("the drain did not wait for the requests")
	}
	close(finish)
	for _, got := range slow {
		got.finish().want(200, "hello")
	}
	check(t, <-drained)
}

func TestADrainThatRunsOutOfTimeCutsNothing(t *testing.T) {
	r := newRig(t)
	streams := openStreams(r)
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if err := r.Drain(ctx); !errors.Is(err, context.DeadlineExceeded) || !strings.HasPrefix(err.Error(), fmt.Sprint(len(streams), " tunnels")) {
		t.Errorf("got %v", err)
	}
	for _, s := range streams {
		s.exchange(t, "after\n")
	}
}
