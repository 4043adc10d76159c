package proxy_test

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/testing/protocmp"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/gateway/internal/proxy"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/origin"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// approvers stands in for the servers. It hands the test each request, and waits as they do.
type approvers chan *question

type question struct {
	*pb.Approval
	ctx    context.Context
	answer chan func() (*wire.AskResponse, error)
}

func (a approvers) Ask(ctx context.Context, request *wire.AskRequest) (*wire.AskResponse, error) {
	// The real one has to encode it.
	if _, err := proto.Marshal(request); err != nil {
		return nil, err
	}
	q := &question{request.GetApproval(), ctx, make(chan func() (*wire.AskResponse, error), 1)}
	a <- q
	select {
	case answer := <-q.answer:
		return answer()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (q *question) settle(state, reason string) {
	q.answer <- func() (*wire.AskResponse, error) {
		return &wire.AskResponse{Id: "a-1", State: state, Reason: reason}, nil
	}
}

func (q *question) fail(err error) { q.answer <- func() (*wire.AskResponse, error) { return nil, err } }

// supervise sets the mode of acme's pool.
func (r *rig) supervise(on bool) {
	r.policy = proto.CloneOf(r.policy)
	r.policy.Pools[0].Supervised = on
	r.Apply(&wire.EgressUpdate{Policy: r.policy}, nil, false)
}

// supervisedRig has an origin that echoes bodies, on which "get" is a read except under /admin.
func supervisedRig(t *testing.T, limits proxy.Limits, options ...origin.Option) (*rig, *origin.Server, approvers) {
	asked := make(approvers, 16)
	r := newRig(t, func(c *proxy.Config) { c.Approvers, c.Limits.Held, c.Limits.Body = asked, limits.Held, limits.Body })
	server := origin.Start(t, "api.test", http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if request.URL.Path == "/admin/crash" {
			panic(http.ErrAbortHandler)
		}
		body, _ := io.ReadAll(request.Body)
		fmt.Fprintf(w, "got %s", body)
	}), options...)
	d := anything("api", server)
	d.Tools[0].Read, d.Tools[2].Query = true, map[string]string{"force": "*"}
	d.Tools = append(d.Tools, &pb.Tool{Name: "restart", Method: "GET", Path: "/admin/*"}, &pb.Tool{Name: "tiny", Method: "PUT", Path: "/*", MaxRequestBytes: 4})
	r.grant(d)
	r.supervise(true)
	return r, server, asked
}

// begin makes a request that will wait. The reply has no Response if the connection was cut.
func (g guest) begin(ctx context.Context, method, url string, body io.Reader, headers ...string) <-chan reply {
	request, replied := must(http.NewRequestWithContext(ctx, method, url, body)), make(chan reply, 1)
	for pair := range slices.Chunk(headers, 2) {
		request.Header.Set(pair[0], pair[1])
	}
	go func() {
		response, err := g.RoundTrip(request) //nolint:bodyclose // It ends with the test's context.
		if err != nil {
			replied <- reply{t: g.t, err: err}
			return
		}
		replied <- reply{t: g.t, Response: response}.finish()
	}()
	return replied
}

// unsized hides a body's length, so that it is sent in chunks.
func unsized(text string) io.Reader { return io.MultiReader(strings.NewReader(text)) }

func wantSeen(t *testing.T, server *origin.Server, requests int) {
	t.Helper()
	if seen := server.Seen(); len(seen) != requests {
		t.Fatalf("the origin has seen %+v, want %d requests", seen, requests)
	}
}

func TestAnApprovalCoversExactlyTheCallThatWasShown(t *testing.T) {
	bothVersions(t, func(t *testing.T, proto string) {
		r, server, asked := supervisedRig(t, proxy.Limits{})
		g, body := r.guest("s-1", "api", proto), "close\n\x1b[2J\xff"+strings.Repeat("x", 5000)

		replied := g.begin(t.Context(), "POST", server.URL+"/tickets/41?force=yes", unsized(body), "User-Agent", "agent\xff", "X-Real-Ip", "dropped")
		q := <-asked
		want := &pb.Approval{Session: "s-1", Request: &pb.Approval_Call{Call: &pb.ToolCall{
			Destination: "api", Tool: "post", Method: "POST", Host: strings.TrimPrefix(server.URL, "https://"), Path: "/tickets/41", Query: "force=yes",
			Headers: []string{`User-Agent: agent\ufffd`},
			Body: &pb.Payload{
				Size: 5011, Sha256: fmt.Sprintf("%x", sha256.Sum256([]byte(body))), Unshown: 5011 - 4096,
				Preview: `close\u000a\u001b[2J\ufffd` + strings.Repeat("x", 4096-11),
			},
		}}}
		if diff := cmp.Diff(want, q.Approval, protocmp.Transform()); diff != "" {
			t.Errorf("the approver is shown (-want +got):\n%s", diff)
		}
		if open := r.Stats().Origins; open != 0 {
			t.Errorf("%d connections to the origin are open before the approval", open)
		}
		wantSeen(t, server, 0)
		q.settle(api.ApprovalApproved, "")
		(<-replied).want(http.StatusOK, "got "+body)
		if got := server.Seen()[0].Header.Get("Authorization"); got != "Bearer "+apiKey {
			t.Errorf("the origin was shown the credential %q", got)
		}
		r.event(func(e proxy.Event) bool {
			return e.Kind == proxy.KindRequest && e.Approval == "a-1" && e.BytesSent == 5011
		})

		// The same again is another call.
		replied = g.begin(t.Context(), "POST", server.URL+"/tickets/41?force=yes", unsized(body))
		(<-asked).settle(api.ApprovalDenied, "once is enough")
		(<-replied).wantRefused(http.StatusForbidden, "approval", "request a-1 is denied: once is enough")
		wantSeen(t, server, 1)
	})
}

func TestOnlyWhatIsNoReadWaits(t *testing.T) {
	r, server, asked := supervisedRig(t, proxy.Limits{})
	g := r.guest("s-1", "api", h1)
	g.get(server.URL+"/tickets/41").want(http.StatusOK, "got ")
	g.start("DELETE", server.URL+"/tickets/41", nil).finish().wantRefused(http.StatusForbidden, "tool", "DELETE")
	if len(asked) > 0 {
		t.Fatalf("a person was asked about %v", <-asked)
	}

	// The read allows this too, and comes first.
	replied := g.begin(t.Context(), "GET", server.URL+"/admin/restart", nil)
	(<-asked).settle(api.ApprovalApproved, "")
	(<-replied).want(http.StatusOK, "got ")

	r.supervise(false)
	g.start("POST", server.URL+"/", unsized("free")).finish().want(http.StatusOK, "got free")
}

func TestAnApprovedCallIsNotSentAgainWhenItsConnectionBreaks(t *testing.T) {
	for _, c := range [][2]string{{"GET", "Accept"}, {"POST", "Accept"}, {"POST", "Idempotency-Key"}, {"POST", "X-Idempotency-Key"}} {
		t.Run(c[0]+" with "+c[1], func(t *testing.T) {
			r, server, asked := supervisedRig(t, proxy.Limits{}, origin.HTTP1Only)
			g := r.guest("s-1", "api", h2)
			g.get(server.URL+"/").want(http.StatusOK, "got ") // It leaves a connection to be used again.
			replied := g.begin(t.Context(), c[0], server.URL+"/admin/crash", nil, c[1], "1")
			(<-asked).settle(api.ApprovalApproved, "")
			(<-replied).wantRefused(http.StatusBadGateway, "origin", "broke off")
			wantSeen(t, server, 2)
		})
	}
}

func TestNothingButAnApprovalLetsACallThrough(t *testing.T) {
	r, server, asked := supervisedRig(t, proxy.Limits{})
	full := transport.Refuse(connect.CodeResourceExhausted, &pb.Refusal{Reason: api.RefusalQueueFull}, "too many wait")
	for _, c := range []struct {
		end        func(*question)
		status     int
		rule, part string
	}{
		{func(q *question) { q.settle(api.ApprovalExpired, "nobody decided") }, http.StatusForbidden, "approval", "is expired: nobody decided"},
		{func(q *question) { q.settle(api.ApprovalWithdrawn, "") }, http.StatusForbidden, "approval", "is withdrawn"},
		{func(q *question) { q.settle("", "") }, http.StatusForbidden, "approval", "a-1"},
		{func(q *question) { q.fail(full) }, http.StatusTooManyRequests, "limit", "too many wait"},
		{func(q *question) { q.fail(io.ErrUnexpectedEOF) }, http.StatusServiceUnavailable, "busy", "nothing was sent"},
	} {
		replied := r.guest("s-1", "api", h1).begin(t.Context(), "POST", server.URL+"/", unsized("write"))
		c.end(<-asked)
		(<-replied).wantRefused(c.status, c.rule, c.part)
	}
	wantSeen(t, server, 0)

	alone := newRig(t)
	url := alone.serve(hello).URL
	alone.supervise(true)
	alone.guest("s-1", "api", h1).get(url+"/").wantRefused(http.StatusForbidden, "supervised", "nobody to ask")
}

func TestAStopWithdrawsACallThatWaits(t *testing.T) {
	for name, stop := range map[string]func(r *rig, hangUp func()){
		"a pause":           func(r *rig, _ func()) { hold("pool", "acme/agents")(r) },
		"a revoke":          func(r *rig, _ func()) { r.Apply(&wire.EgressUpdate{RemovedSessions: []string{"s-1"}}, nil, false) },
		"a lost lease":      func(r *rig, _ func()) { r.Extend(host.Uptime()) },
		"a removed tool":    func(r *rig, _ func()) { r.change(func(d *pb.Destination) { d.Tools = d.Tools[:1] }) },
		"a guest that goes": func(_ *rig, hangUp func()) { hangUp() },
	} {
		t.Run(name, func(t *testing.T) {
			r, server, asked := supervisedRig(t, proxy.Limits{})
			ctx, hangUp := context.WithCancel(t.Context())
			defer hangUp()
			replied := r.guest("s-1", "api", h1).begin(ctx, "POST", server.URL+"/", unsized("write"))
			q := <-asked
			stop(r, hangUp)
			<-q.ctx.Done()
			if got := <-replied; got.Response != nil {
				t.Errorf("the guest got %d %q", got.StatusCode, got.text)
			}
			r.event(func(e proxy.Event) bool { return e.Method == http.MethodPost })
			wantSeen(t, server, 0)
		})
	}

	t.Run("even if its approval is on the way", func(t *testing.T) {
		r, server, asked := supervisedRig(t, proxy.Limits{})
		replied := r.guest("s-1", "api", h1).begin(t.Context(), "POST", server.URL+"/", unsized("write"))
		(<-asked).answer <- func() (*wire.AskResponse, error) {
			hold("pool", "acme/agents")(r)
			r.Apply(nil, nil, false)
			return &wire.AskResponse{State: api.ApprovalApproved}, nil
		}
		<-replied
		r.refusal("held")
		wantSeen(t, server, 0)
	})
}

func TestWhatWaitsIsBounded(t *testing.T) {
	bothVersions(t, func(t *testing.T, proto string) {
		r, server, asked := supervisedRig(t, proxy.Limits{Held: proxy.Limit{Session: 1}})
		post := func(session, method string, body io.Reader) <-chan reply {
			return r.guest(session, "api", proto).begin(t.Context(), method, server.URL+"/a", body)
		}
		(<-post("s-1", "PUT", unsized("12345"))).wantRefused(http.StatusRequestEntityTooLarge, "size", "allows 4 bytes")
		post("s-1", "POST", unsized(strings.Repeat("x", 4<<20+1))) // It may still be writing when it is refused.
		r.event(func(e proxy.Event) bool {
			return e.Rule == "supervised" && strings.Contains(e.Message, "at most 4194304 bytes")
		})

		post("s-1", "POST", nil)
		<-asked
		(<-post("s-1", "POST", nil)).wantRefused(http.StatusTooManyRequests, "limit", "1 requests that need approval")
		post("s-2", "POST", nil)
		if q := <-asked; q.GetSession() != "s-2" {
			t.Errorf("a person was asked about %v", q.Approval)
		}
		wantSeen(t, server, 0)

		r, server, _ = supervisedRig(t, proxy.Limits{Body: time.Millisecond})
		endless, _ := io.Pipe()
		context.AfterFunc(t.Context(), func() { _ = endless.Close() })
		(<-post("s-1", "POST", io.MultiReader(unsized("begun"), endless))).wantRefused(http.StatusForbidden, "supervised", "had not ended")
	})
}

func TestSupervisionCutsAndRefusesWhatNobodyCouldApprove(t *testing.T) {
	r := newRig(t, func(c *proxy.Config) { c.Approvers = make(approvers) })
	streams := openStreams(r)
	r.supervise(true)
	for _, s := range streams {
		for _, direction := range s.directions() {
			_, _ = io.WriteString(direction, "after\n") // It may learn of the cut already.
			if got, _ := io.ReadAll(direction); len(got) > 0 {
				t.Errorf("%s went on with %q", s.name, got)
			}
		}
	}

	// A mark on the tool says nothing of what a WebSocket carries.
	r.change(func(d *pb.Destination) { d.Tools[0].Read = !d.Uninspected })
	r.supervise(true)
	api, db := r.policy.Destinations[0], r.policy.Destinations[1]
	r.guest("s-1", "api", h1).get(api.Url+"/ws", "Connection", "Upgrade", "Upgrade", "websocket").wantRefused(http.StatusForbidden, "supervised", "WebSocket")
	_, err := r.open("s-1", "db", db.Url)
	wantTunnelRefused(t, err, "supervised", false)
}

func TestSupervisionSparesAnOpenReadAndAnApprovedCall(t *testing.T) {
	asked, origins := make(approvers, 1), make(chan io.Writer, 1)
	r := newRig(t, func(c *proxy.Config) { c.Approvers = asked })
	server := r.serve(func(w http.ResponseWriter, request *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		flush(w, "")
		origins <- flushWriter{w}
		<-request.Context().Done()
	})
	r.change(func(d *pb.Destination) { d.Tools[0].Read = true })
	g := r.guest("s-1", "api", h2)
	read := stream{"a read", end{Reader: g.start("GET", server.URL+"/", nil).Body}, end{Writer: <-origins}}
	r.supervise(true)
	go func() { (<-asked).settle(api.ApprovalApproved, "") }()
	write := stream{"a write", end{Reader: g.start("POST", server.URL+"/", nil).Body}, end{Writer: <-origins}}
	for _, on := range []bool{true, false, true} {
		r.supervise(on)
		read.exchange(t, "more\n")
		write.exchange(t, "more\n")
	}
}
