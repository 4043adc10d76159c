package api_test

import (
	"bytes"
	"context"
	"crypto/x509"
	"errors"
	"io"
	"log"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"time"

	"connectrpc.com/connect"
	"github.com/google/go-cmp/cmp"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	rpc "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

type eventStream = connect.ServerStream[pb.ProcessEvent]

// scriptedServer answers with the functions that a test gives it.
type scriptedServer struct {
	rpc.UnimplementedGuestServiceHandler
	rpc.UnimplementedSessionServiceHandler
	attach func(context.Context, *pb.AttachProcessRequest, *eventStream) error
	write  func(*pb.WriteStdinRequest) error
	watch  func(*connect.ServerStream[pb.WatchSessionsResponse]) error

	server *httptest.Server
}

func (s *scriptedServer) AttachProcess(ctx context.Context, request *pb.AttachProcessRequest, stream *eventStream) error {
	return s.attach(ctx, request, stream)
}

func (s *scriptedServer) WriteStdin(_ context.Context, request *pb.WriteStdinRequest) (*pb.WriteStdinResponse, error) {
	return &pb.WriteStdinResponse{}, s.write(request)
}

func (s *scriptedServer) WatchSessions(_ context.Context, _ *pb.WatchSessionsRequest, stream *connect.ServerStream[pb.WatchSessionsResponse]) error {
	return s.watch(stream)
}

func (s *scriptedServer) start(t *testing.T) *api.Client {
	mux := http.NewServeMux()
	mux.Handle(rpc.NewGuestServiceHandler(s))
	mux.Handle(rpc.NewSessionServiceHandler(s))
	s.server = httptest.NewUnstartedServer(mux)
	s.server.EnableHTTP2 = true
	s.server.Config.ErrorLog = log.New(io.Discard, "", 0)
	s.server.StartTLS()
	t.Cleanup(s.server.Close)
	roots := x509.NewCertPool()
	roots.AddCert(s.server.Certificate())
	client, err := api.NewClient(api.Config{Addrs: []string{s.server.URL}, RootCAs: roots, RetryFor: -1})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(client.Close)
	return client
}

// fail interrupts a call in the nth of the ways that a restart does.
func (s *scriptedServer) fail(n int32) error {
	switch n % 4 {
	case 0:
		return transport.Errorf(connect.CodeUnavailable, "the node is away")
	case 1:
		s.server.CloseClientConnections()
	case 2:
		panic(http.ErrAbortHandler)
	}
	return nil
}

func outputEvent(offset int, stderr bool, data string) *pb.ProcessEvent {
	return &pb.ProcessEvent{Event: &pb.ProcessEvent_Output{Output: &pb.Output{Offset: uint64(offset), Stderr: stderr, Data: []byte(data)}}}
}

func stateEvent(state string) *pb.ProcessEvent {
	return &pb.ProcessEvent{Event: &pb.ProcessEvent_SessionState{SessionState: state}}
}

func exitEvent(code int32) *pb.ProcessEvent {
	return &pb.ProcessEvent{Event: &pb.ProcessEvent_ExitCode{ExitCode: code}}
}

func sendEvents(stream *eventStream, events ...*pb.ProcessEvent) error {
	for _, event := range events {
		if err := stream.Send(event); err != nil {
			return err
		}
	}
	return nil
}

func replay(events ...*pb.ProcessEvent) func(context.Context, *pb.AttachProcessRequest, *eventStream) error {
	return func(_ context.Context, _ *pb.AttachProcessRequest, stream *eventStream) error {
		return sendEvents(stream, events...)
	}
}

func TestAttachDeliversEachByteOnceThroughBrokenStreams(t *testing.T) {
	const text = "aBcDeFgHiJ" // Capitals go to stderr.
	var attempts atomic.Int32
	s := &scriptedServer{}
	s.attach = func(_ context.Context, request *pb.AttachProcessRequest, stream *eventStream) error {
		at := int(request.Offset)
		if at == len(text) {
			return stream.Send(exitEvent(7))
		}
		if err := stream.Send(outputEvent(at, at%2 == 1, text[at:at+1])); err != nil {
			return err
		}
		return s.fail(attempts.Add(1))
	}
	var stdout, stderr bytes.Buffer
	outages := 0
	code, err := s.start(t).Attach(t.Context(), "s", "p", api.AttachOptions{Stdout: &stdout, Stderr: &stderr, OnReconnect: func(error) { outages++ }})
	if err != nil || code != 7 || stdout.String() != "acegi" || stderr.String() != "BDFHJ" || outages < len(text) {
		t.Errorf("got code %d, error %v, stdout %q, stderr %q after %d outages", code, err, &stdout, &stderr, outages)
	}
}

func TestAttachReportsGapsAndStatesAndSkipsRepeats(t *testing.T) {
	s := &scriptedServer{attach: replay(
		stateEvent("running"), outputEvent(0, false, "abc"), outputEvent(1, false, "bcd"), outputEvent(0, false, "a"),
		stateEvent("paused"), stateEvent("paused"), stateEvent("running"), outputEvent(9, false, "z"), exitEvent(0),
	)}
	var got bytes.Buffer
	_, err := s.start(t).Attach(t.Context(), "s", "p", api.AttachOptions{
		Stdout:    &got,
		OnState:   func(state string) { got.WriteString("<" + state + ">") },
		OnDropped: func(n uint64) { got.WriteString(strings.Repeat(".", int(n))) },
	})
	if want := "abcd<paused><running>.....z"; err != nil || got.String() != want {
		t.Errorf("got %q, %v; want %q", &got, err, want)
	}
}

func TestAttachEnds(t *testing.T) {
	refuse := func(code connect.Code) func(context.Context, *pb.AttachProcessRequest, *eventStream) error {
		return func(context.Context, *pb.AttachProcessRequest, *eventStream) error {
			return transport.Errorf(code, "no")
		}
	}
	for name, test := range map[string]struct {
		attach  func(context.Context, *pb.AttachProcessRequest, *eventStream) error
		options api.AttachOptions
		want    string
	}{
		"at a refusal":              {attach: refuse(connect.CodeFailedPrecondition), want: "failed_precondition: no"},
		"at the server's own fault": {attach: refuse(connect.CodeInternal), want: "internal: no"},
		"when an outage lasts":      {attach: refuse(connect.CodeUnavailable), options: api.AttachOptions{ReconnectFor: 50 * time.Millisecond}, want: "lost contact: unavailable: no"},
		"when only repeats come":    {attach: replay(stateEvent("paused")), options: api.AttachOptions{ReconnectFor: 50 * time.Millisecond}, want: "lost contact: the server ended the stream early"},
		"at an impossible code":     {attach: replay(exitEvent(256)), want: "cannot use exit code 256 from the guest: it is not between 0 and 255"},
		"at the end of the log":     {attach: replay(outputEvent(0, false, "a")), options: api.AttachOptions{NoFollow: true}},
	} {
		t.Run(name, func(t *testing.T) {
			code, err := (&scriptedServer{attach: test.attach}).start(t).Attach(t.Context(), "s", "p", test.options)
			got := ""
			if err != nil {
				got = err.Error()
			}
			if code != api.NoExitCode || got != test.want || errors.Is(err, api.ErrLostContact) != strings.HasPrefix(got, "lost") {
				t.Errorf("got %d, %q; want no exit code and %q", code, got, test.want)
			}
		})
	}
}

// exitWhen is a process that exits with code 3 once done is closed.
func exitWhen(done <-chan struct{}) func(context.Context, *pb.AttachProcessRequest, *eventStream) error {
	return func(ctx context.Context, _ *pb.AttachProcessRequest, stream *eventStream) error {
		select {
		case <-done:
			return stream.Send(exitEvent(3))
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func TestAttachFeedsStdinOnceWhenRepliesAreLost(t *testing.T) {
	input := make([]byte, 4*api.MaxChunkBytes+17)
	_, _ = rand.NewChaCha8([32]byte{}).Read(input)
	var (
		mu       sync.Mutex
		received []byte
		calls    int32
		closed   = make(chan struct{})
	)
	closeInput := sync.OnceFunc(func() { close(closed) })
	s := &scriptedServer{attach: exitWhen(closed)}
	s.write = func(request *pb.WriteStdinRequest) error {
		mu.Lock()
		defer mu.Unlock()
		if int(request.Offset) > len(received) || len(request.Data) > api.MaxChunkBytes {
			return transport.Errorf(connect.CodeInvalidArgument, "%d bytes at %d", len(request.Data), request.Offset)
		}
		received = append(received[:request.Offset], request.Data...)
		if request.Close {
			closeInput()
		}
		calls++
		return s.fail(calls)
	}
	code, err := s.start(t).Attach(t.Context(), "s", "p", api.AttachOptions{Stdin: bytes.NewReader(input)})
	mu.Lock()
	defer mu.Unlock()
	if err != nil || code != 3 || !bytes.Equal(received, input) {
		t.Errorf("got code %d, error %v and %d of %d bytes", code, err, len(received), len(input))
	}
}

func TestAttachDoesNotWaitForStdin(t *testing.T) {
	silent, writer := io.Pipe()
	defer writer.Close()
	s := &scriptedServer{attach: replay(exitEvent(3))}
	if code, err := s.start(t).Attach(t.Context(), "s", "p", api.AttachOptions{Stdin: silent}); code != 3 || err != nil {
		t.Errorf("got %d, %v", code, err)
	}
}

func TestAttachOutlivesAProcessThatClosesItsInput(t *testing.T) {
	refused := make(chan struct{})
	s := &scriptedServer{write: func(*pb.WriteStdinRequest) error {
		close(refused) // A second write would panic.
		return transport.Errorf(connect.CodeFailedPrecondition, "the input is closed")
	}}
	var attempts atomic.Int32
	s.attach = func(ctx context.Context, request *pb.AttachProcessRequest, stream *eventStream) error {
		// The reconnect lets the refusal arrive before the exit.
		if <-refused; attempts.Add(1) == 1 {
			return s.fail(0)
		}
		return exitWhen(refused)(ctx, request, stream)
	}
	code, err := s.start(t).Attach(t.Context(), "s", "p", api.AttachOptions{Stdin: rand.NewChaCha8([32]byte{})})
	if code != 3 || err != nil {
		t.Errorf("got %d, %v", code, err)
	}
}

func TestAttachNeverPassesOffPartOfTheInputAsAll(t *testing.T) {
	closed := make(chan struct{})
	s := &scriptedServer{attach: exitWhen(closed), write: func(request *pb.WriteStdinRequest) error {
		if request.Close {
			close(closed)
		}
		return nil
	}}
	badDisk := errors.New("bad disk")
	stdin := io.MultiReader(strings.NewReader("half"), iotest.ErrReader(badDisk))
	if code, err := s.start(t).Attach(t.Context(), "s", "p", api.AttachOptions{Stdin: stdin}); !errors.Is(err, badDisk) {
		t.Errorf("got %d, %v", code, err)
	}
}

func TestWatchGoesOnThroughBrokenStreamsUntilARefusal(t *testing.T) {
	var attempts atomic.Int32
	s := &scriptedServer{}
	s.watch = func(stream *connect.ServerStream[pb.WatchSessionsResponse]) error {
		switch n := attempts.Add(1); {
		case n <= 4:
			return s.fail(n)
		default:
			if err := stream.Send(&pb.WatchSessionsResponse{Sessions: []*pb.Session{{Id: "s"}}}); err != nil {
				return err
			}
			return transport.Errorf(connect.CodePermissionDenied, "no")
		}
	}
	var got []string
	for update, err := range s.start(t).Watch(t.Context(), nil) {
		if err != nil {
			got = append(got, err.Error())
		} else {
			got = append(got, update.Sessions[0].Id)
		}
	}
	if diff := cmp.Diff([]string{"s", "permission_denied: no"}, got); diff != "" {
		t.Error(diff)
	}
}
