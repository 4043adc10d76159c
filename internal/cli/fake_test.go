package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"sync"
	"testing"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	rpc "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/issuer"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

const fakeToken = "fake-token"

// fakeFleet is a small working server. The test plays the scheduler, the nodes and the guests.
// Each of its services is in the file that tests the commands which call it.
type fakeFleet struct {
	rpc.UnimplementedFleetServiceHandler
	rpc.UnimplementedNodeServiceHandler
	rpc.UnimplementedIdentityServiceHandler
	rpc.UnimplementedStopServiceHandler
	rpc.UnimplementedSessionServiceHandler
	rpc.UnimplementedGuestServiceHandler
	rpc.UnimplementedTokenServiceHandler
	rpc.UnimplementedServerServiceHandler
	*shell
	server *httptest.Server

	mu      sync.Mutex
	changed chan struct{} // Closed and replaced by every change.
	// requests holds every unary request.
	requests    []proto.Message
	sessions    []*pb.Session
	explanation string
	processes   map[string]*fakeProcess
	receipt     *pb.Receipt
	holds       []*pb.Hold
	spec        *pb.Fleet
	issuer      *issuer.Issuer
	artifact    fakeArtifact
	status      fakeStatus
}

func newFakeFleet(t *testing.T) *fakeFleet {
	f := &fakeFleet{shell: newShell(t), changed: make(chan struct{}), processes: map[string]*fakeProcess{}, spec: &pb.Fleet{}}
	record := connect.WithInterceptors(connect.UnaryInterceptorFunc(func(next connect.UnaryFunc) connect.UnaryFunc {
		return func(ctx context.Context, request connect.AnyRequest) (connect.AnyResponse, error) {
			if request.Header().Get("Authorization") != "Bearer "+fakeToken {
				return nil, transport.Errorf(connect.CodeUnauthenticated, "unknown token")
			}
			f.update(func() { f.requests = append(f.requests, proto.Clone(request.Any().(proto.Message))) })
			return next(ctx, request)
		}
	}))
	mux := http.NewServeMux()
	mux.Handle(rpc.NewFleetServiceHandler(f, record))
	mux.Handle(rpc.NewSessionServiceHandler(f, record))
	mux.Handle(rpc.NewGuestServiceHandler(f, record))
	mux.Handle(rpc.NewStopServiceHandler(f, record))
	mux.Handle(rpc.NewNodeServiceHandler(f, record))
	mux.Handle(rpc.NewIdentityServiceHandler(f, record))
	mux.Handle(rpc.NewTokenServiceHandler(f, record))
	mux.Handle(rpc.NewServerServiceHandler(f, record))
	mux.Handle(rpc.NewArtifactServiceHandler(&f.artifact, record))
	mux.Handle(rpc.NewArtifactContentServiceHandler(&f.artifact))
	mux.Handle(rpc.NewUsageServiceHandler(fakeUsage{}, record))
	f.server = httptest.NewUnstartedServer(mux)
	f.server.EnableHTTP2 = true
	f.server.Config.ErrorLog = log.New(io.Discard, "", 0)
	f.server.StartTLS()
	t.Cleanup(f.server.Close)
	ca := f.write("ca.pem", string(pki.EncodeCertificate(f.server.Certificate().Raw)))
	f.env = append(f.env, "BULKHEAD_ADDR="+f.server.URL, "BULKHEAD_TOKEN="+fakeToken, "BULKHEAD_CACERT="+ca)
	return f
}

func (f *fakeFleet) update(change func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	change()
	close(f.changed)
	f.changed = make(chan struct{})
}

// until calls done, under the lock, now and after every change until it returns true.
func (f *fakeFleet) until(ctx context.Context, done func() bool) error {
	for {
		f.mu.Lock()
		finished, changed := done(), f.changed
		f.mu.Unlock()
		if finished {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func requestsOf[R proto.Message](f *fakeFleet) (requests []R) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, request := range f.requests {
		if request, ok := request.(R); ok {
			requests = append(requests, request)
		}
	}
	return requests
}

// awaitRequest returns the latest request of its type, once there is one.
func awaitRequest[R proto.Message](f *fakeFleet) R {
	f.t.Helper()
	var requests []R
	testkit.Eventually(f.t, func() error {
		if requests = requestsOf[R](f); len(requests) == 0 {
			return errors.New("no such request has come")
		}
		return nil
	})
	return requests[len(requests)-1]
}

// setState replaces a session or adds it. Sessions are never changed in place, so they can be sent unlocked.
func (f *fakeFleet) setState(id, state string, changes ...func(*pb.Session)) {
	f.update(func() {
		at := f.indexOf(id)
		if at < 0 {
			at, f.sessions = len(f.sessions), append(f.sessions, &pb.Session{Id: id, Pool: "acme/web"})
		}
		session := proto.CloneOf(f.sessions[at])
		if session.State = state; state == api.SessionRunning {
			session.StartedAt = timestamppb.Now()
		}
		for _, change := range changes {
			change(session)
		}
		f.sessions[at] = session
	})
}

func (f *fakeFleet) indexOf(id string) int {
	return slices.IndexFunc(f.sessions, func(s *pb.Session) bool { return s.Id == id })
}

// CreateSessions names its sessions s1, s2 and so on. A test that set one's state beforehand finds it so.
func (f *fakeFleet) CreateSessions(ctx context.Context, request *pb.CreateSessionsRequest) (*pb.CreateSessionsResponse, error) {
	if request.Sessions[0].Pool == "acme/held" {
		holds := []*pb.Hold{{Scope: &pb.Scope{Kind: api.ScopeTenant, Name: "acme"}}}
		return nil, transport.Refuse(connect.CodeFailedPrecondition, &pb.Refusal{Reason: api.RefusalHeld, Holds: holds}, "tenant acme is paused")
	}
	response := &pb.CreateSessionsResponse{}
	for i := range request.Sessions {
		get := &pb.GetSessionRequest{Id: fmt.Sprintf("s%d", i+1)}
		if _, err := f.GetSession(ctx, get); err != nil {
			f.setState(get.Id, api.SessionPending)
		}
		session, _ := f.GetSession(ctx, get)
		response.Sessions = append(response.Sessions, session)
	}
	return response, nil
}

func (f *fakeFleet) GetSession(_ context.Context, request *pb.GetSessionRequest) (*pb.Session, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if at := f.indexOf(request.Id); at >= 0 {
		return f.sessions[at], nil
	}
	return nil, transport.Errorf(connect.CodeNotFound, "no session %s", request.Id)
}

// ListSessions has pages of two at most.
func (f *fakeFleet) ListSessions(_ context.Context, request *pb.ListSessionsRequest) (*pb.ListSessionsResponse, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	from, _ := strconv.Atoi(request.PageToken)
	to := min(from+min(int(request.PageSize), 2), len(f.sessions))
	response := &pb.ListSessionsResponse{Sessions: slices.Clone(f.sessions[from:to])}
	if to < len(f.sessions) {
		response.NextPageToken = strconv.Itoa(to)
	}
	return response, nil
}

func (f *fakeFleet) WatchSessions(ctx context.Context, request *pb.WatchSessionsRequest, stream *connect.ServerStream[pb.WatchSessionsResponse]) error {
	sent := map[*pb.Session]bool{}
	for first := true; ; first = false {
		response := &pb.WatchSessionsResponse{CaughtUp: true}
		err := f.until(ctx, func() bool {
			for _, session := range f.sessions {
				if ids := request.Filter.GetIds(); !sent[session] && (ids == nil || slices.Contains(ids, session.Id)) {
					sent[session], response.Sessions = true, append(response.Sessions, session)
				}
			}
			return first || len(response.Sessions) > 0
		})
		if err != nil || stream.Send(response) != nil {
			return err
		}
	}
}

func (f *fakeFleet) ExplainSession(ctx context.Context, request *pb.ExplainSessionRequest) (*pb.Explanation, error) {
	session, err := f.GetSession(ctx, &pb.GetSessionRequest{Id: request.Id})
	f.mu.Lock()
	defer f.mu.Unlock()
	return &pb.Explanation{
		Id: request.Id, State: session.GetState(), Summary: f.explanation, NodesConsidered: 3,
		Obstacles: []*pb.Obstacle{{Rule: "cores", Nodes: 3, Detail: "no core is free"}, {Rule: "quota_vcpus", Detail: "raise the quota"}},
	}, err
}

func (f *fakeFleet) StopSession(ctx context.Context, request *pb.StopSessionRequest) (*pb.Session, error) {
	get := &pb.GetSessionRequest{Id: request.Id}
	session, err := f.GetSession(ctx, get)
	switch {
	case err != nil || api.Ended(session.State):
	case session.StartedAt == nil:
		f.setState(request.Id, api.SessionExited, func(s *pb.Session) { s.Reason = "stopped" })
	default:
		f.setState(request.Id, api.SessionStopping)
	}
	return f.GetSession(ctx, get)
}

// fakeProcess is a process of the one guest that all sessions share.
type fakeProcess struct {
	events      []*pb.ProcessEvent
	outputBytes uint64
	stdin       []byte
	stdinClosed bool
}

func (f *fakeFleet) process(id string) *fakeProcess {
	if f.processes[id] == nil {
		f.processes[id] = &fakeProcess{}
	}
	return f.processes[id]
}

func (f *fakeFleet) emit(process string, event *pb.ProcessEvent) {
	f.update(func() {
		p := f.process(process)
		if output := event.GetOutput(); output != nil {
			output.Offset = p.outputBytes
			p.outputBytes += uint64(len(output.Data))
		}
		p.events = append(p.events, event)
	})
}

func (f *fakeFleet) say(process, stdout, stderr string) {
	for i, text := range []string{stdout, stderr} {
		if text != "" {
			f.emit(process, &pb.ProcessEvent{Event: &pb.ProcessEvent_Output{Output: &pb.Output{Data: []byte(text), Stderr: i == 1}}})
		}
	}
}

func (f *fakeFleet) announce(state string) {
	f.emit(api.MainProcess, &pb.ProcessEvent{Event: &pb.ProcessEvent_SessionState{SessionState: state}})
}

func (f *fakeFleet) exit(process string, code int32) {
	f.emit(process, &pb.ProcessEvent{Event: &pb.ProcessEvent_ExitCode{ExitCode: code}})
}

func (f *fakeFleet) awaitStdin(process, want string, closed bool) {
	f.t.Helper()
	testkit.Eventually(f.t, func() error {
		f.mu.Lock()
		defer f.mu.Unlock()
		if p := f.process(process); string(p.stdin) != want || p.stdinClosed != closed {
			return fmt.Errorf("stdin is %q, closed %v", p.stdin, p.stdinClosed)
		}
		return nil
	})
}

func (f *fakeFleet) AttachProcess(ctx context.Context, request *pb.AttachProcessRequest, stream *connect.ServerStream[pb.ProcessEvent]) error {
	for next := 0; ; next++ {
		var event *pb.ProcessEvent
		var session *pb.Session
		err := f.until(ctx, func() bool {
			if events := f.process(request.Process).events; next < len(events) {
				event = events[next]
			}
			session = f.sessions[f.indexOf(request.Session)]
			return event != nil || request.NoFollow || api.Ended(session.State)
		})
		switch {
		case err != nil:
			return err
		case event == nil && api.Ended(session.State):
			return transport.Refuse(connect.CodeFailedPrecondition, &pb.Refusal{Reason: api.RefusalNotRunning}, "session %s is %s", session.Id, session.State)
		case event == nil:
			return nil
		case event.GetOutput() != nil && event.GetOutput().Offset < request.Offset:
			continue
		}
		if err := stream.Send(event); err != nil {
			return err
		}
	}
}

func (f *fakeFleet) WriteStdin(_ context.Context, request *pb.WriteStdinRequest) (*pb.WriteStdinResponse, error) {
	f.update(func() {
		p := f.process(request.Process)
		p.stdin, p.stdinClosed = append(p.stdin[:request.Offset], request.Data...), request.Close
	})
	return &pb.WriteStdinResponse{}, nil
}

func (f *fakeFleet) needRunning(ctx context.Context, id string) error {
	session, err := f.GetSession(ctx, &pb.GetSessionRequest{Id: id})
	if session.GetState() == api.SessionParked {
		f.setState(id, api.SessionParked, func(s *pb.Session) { s.Waking = true })
		err = f.until(ctx, func() bool { session = f.sessions[f.indexOf(id)]; return session.State != api.SessionParked })
	}
	if err == nil && session.State != api.SessionRunning {
		return transport.Errorf(connect.CodeFailedPrecondition, "session %s is %s", id, session.State)
	}
	return err
}

func (f *fakeFleet) StartProcess(ctx context.Context, request *pb.StartProcessRequest) (*pb.StartProcessResponse, error) {
	return &pb.StartProcessResponse{Process: request.Process}, f.needRunning(ctx, request.Session)
}

func (f *fakeFleet) SignalProcess(ctx context.Context, request *pb.SignalProcessRequest) (*pb.SignalProcessResponse, error) {
	return &pb.SignalProcessResponse{}, f.needRunning(ctx, request.Session)
}

func (f *fakeFleet) ResizeTerminal(ctx context.Context, request *pb.ResizeTerminalRequest) (*pb.ResizeTerminalResponse, error) {
	return &pb.ResizeTerminalResponse{}, f.needRunning(ctx, request.Session)
}
