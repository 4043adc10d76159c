package nomaddriver

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"sync"
	"syscall"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/rs/zerolog"
	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	rpc "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/datadir"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/record"
)

// simulated stands in for the servers, with one session that does as its test says.
type simulated struct {
	rpc.UnimplementedSessionServiceHandler
	rpc.UnimplementedGuestServiceHandler
	rpc.UnimplementedNodeServiceHandler

	dataDir string

	mu      sync.Mutex
	changed chan struct{}
	// session is nil once it has been pruned.
	session *pb.Session
	log     []*pb.Output
	// refusals answer the next admissions.
	refusals []error
	calls    []string
}

// simulateServers also enrols a node with them.
func simulateServers(t *testing.T) *simulated {
	s := &simulated{dataDir: t.TempDir(), changed: make(chan struct{}), session: &pb.Session{Id: "s-1", State: api.SessionStarting}}
	rootDER, rootKey, err := pki.NewCA(spiffeid.RequireTrustDomainFromString("fleet.example.test"), time.Now())
	check(t, err)
	ca, err := pki.LoadCA(rootDER, rootKey)
	check(t, err)
	own, err := ca.IssueServer([]string{"127.0.0.1"}, time.Now())
	check(t, err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)

	key, err := pki.NewKey()
	check(t, err)
	enrolment := &wire.Enrolment{Version: record.Version, Name: "node-1", Root: rootDER, Servers: []string{listener.Addr().String()}}
	enrolment.Key, err = pki.EncodeKey(key)
	check(t, err)
	enrolment.Certificate, err = ca.IssueNode(pki.Node{Name: "node-1", Enrolment: "first"}, key.Public(), time.Now(), time.Hour)
	check(t, errors.Join(err, record.Save(datadir.Enrolment(s.dataDir), enrolment)))

	mux := http.NewServeMux()
	mux.Handle(rpc.NewSessionServiceHandler(s))
	mux.Handle(rpc.NewGuestServiceHandler(s))
	mux.Handle(rpc.NewNodeServiceHandler(s))
	mux.Handle(wireconnect.NewNomadServiceHandler(s))
	ctx, stop := context.WithCancel(context.Background())
	var serving sync.WaitGroup
	serving.Go(func() {
		_ = transport.Serve(ctx, listener, pki.ServerListener(ca.Certificate(), func() *tls.Certificate { return &own }), mux, zerolog.Nop())
	})
	t.Cleanup(func() { stop(); serving.Wait() })
	return s
}

func (s *simulated) update(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.session = proto.CloneOf(s.session)
	change()
	close(s.changed)
	s.changed = make(chan struct{})
}

func (s *simulated) become(state string) { s.update(func() { s.session.State = state }) }

func (s *simulated) exit(code int32) {
	s.update(func() { s.session.State, s.session.ExitCode = api.SessionExited, &code })
}

// print adds to the log, after a gap of so many bytes.
func (s *simulated) print(gap uint64, stderr bool, text string) {
	s.update(func() {
		output := &pb.Output{Offset: gap, Stderr: stderr, Data: []byte(text)}
		if n := len(s.log); n > 0 {
			output.Offset += s.log[n-1].GetOffset() + uint64(len(s.log[n-1].GetData()))
		}
		s.log = append(s.log, output)
	})
}

// follow calls see now and after each change, until it is done.
func (s *simulated) follow(ctx context.Context, see func(*pb.Session, []*pb.Output) (done bool, err error)) error {
	for {
		s.mu.Lock()
		session, log, changed := s.session, s.log, s.changed
		s.mu.Unlock()
		if done, err := see(session, log); done || err != nil {
			return err
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (s *simulated) AdmitTask(context.Context, *wire.AdmitTaskRequest) (response *wire.AdmitTaskResponse, err error) {
	s.update(func() {
		if response, s.calls = (&wire.AdmitTaskResponse{Session: proto.CloneOf(s.session)}), append(s.calls, "admit"); len(s.refusals) > 0 {
			response, err, s.refusals = nil, s.refusals[0], s.refusals[1:]
		}
	})
	return response, err
}

func (s *simulated) GetSession(context.Context, *pb.GetSessionRequest) (*pb.Session, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.session == nil {
		return nil, transport.Errorf(connect.CodeNotFound, "no such session")
	}
	return s.session, nil
}

func (s *simulated) WatchSessions(ctx context.Context, _ *pb.WatchSessionsRequest, stream *connect.ServerStream[pb.WatchSessionsResponse]) error {
	return s.follow(ctx, func(session *pb.Session, _ []*pb.Output) (bool, error) {
		response := &pb.WatchSessionsResponse{CaughtUp: true}
		if session != nil {
			response.Sessions = []*pb.Session{session}
		}
		return false, stream.Send(response)
	})
}

func (s *simulated) StopSession(_ context.Context, request *pb.StopSessionRequest) (*pb.Session, error) {
	s.update(func() {
		s.calls = append(s.calls, "stop in "+request.GetGrace().AsDuration().String())
		s.session.State, s.session.Reason = api.SessionExited, "stopped"
	})
	return &pb.Session{}, nil
}

func (s *simulated) SignalProcess(_ context.Context, request *pb.SignalProcessRequest) (*pb.SignalProcessResponse, error) {
	s.update(func() { s.calls = append(s.calls, syscall.Signal(request.GetSignal()).String()) })
	return &pb.SignalProcessResponse{}, nil
}

func (s *simulated) AttachProcess(ctx context.Context, request *pb.AttachProcessRequest, stream *connect.ServerStream[pb.ProcessEvent]) error {
	sent := 0
	return s.follow(ctx, func(session *pb.Session, log []*pb.Output) (bool, error) {
		for ; sent < len(log); sent++ {
			if log[sent].GetOffset() < request.GetOffset() {
				continue
			}
			if err := stream.Send(&pb.ProcessEvent{Event: &pb.ProcessEvent_Output{Output: log[sent]}}); err != nil {
				return true, err
			}
		}
		switch {
		case !api.Ended(session.GetState()):
			return false, nil
		case session.ExitCode == nil:
			return true, transport.Errorf(connect.CodeFailedPrecondition, "it has ended")
		}
		return true, stream.Send(&pb.ProcessEvent{Event: &pb.ProcessEvent_ExitCode{ExitCode: session.GetExitCode()}})
	})
}

func (s *simulated) GetNode(_ context.Context, request *pb.GetNodeRequest) (node *pb.Node, err error) {
	s.update(func() {
		node = &pb.Node{Name: request.GetName(), State: api.NodeReady, Isolation: api.IsolationKVM, FreeCores: 3, Partition: &pb.Partition{Sensitivity: "internal", Tenancy: "acme"}}
		if len(s.refusals) > 0 {
			node, err, s.refusals = nil, s.refusals[0], s.refusals[1:]
		}
	})
	return node, err
}
