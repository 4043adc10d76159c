package api_test

import (
	"context"
	"crypto/x509"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	rpc "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

var (
	errNoLeader = transport.Refuse(connect.CodeUnavailable, &pb.Refusal{Reason: api.RefusalNoLeader}, "there is no leader")
	errDeposed  = transport.Errorf(connect.CodeUnavailable, "leadership was lost")
	errGone     = transport.Errorf(connect.CodeNotFound, "there is no such thing")
)

// pair is two simulated servers that take their answers from one list, and succeed once that is used up.
type pair struct {
	*api.Client
	cables []*testkit.Cable

	mu       sync.Mutex
	answers  []error
	requests []proto.Message
	asked    []int
}

func (p *pair) answer(server int, request any) (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.requests, p.asked = append(p.requests, request.(proto.Message)), append(p.asked, server)
	if len(p.answers) > 0 {
		err, p.answers = p.answers[0], p.answers[1:]
	}
	return err
}

func unary[Request, Response any](mux *http.ServeMux, p *pair, server int, procedure string) {
	mux.Handle(procedure, connect.NewUnaryHandlerSimple(procedure, func(_ context.Context, request *Request) (*Response, error) {
		return new(Response), p.answer(server, request)
	}))
}

func startPair(t *testing.T, retryFor time.Duration, answers ...error) *pair {
	p := &pair{answers: answers}
	config := api.Config{RootCAs: x509.NewCertPool(), RetryFor: retryFor}
	for i := range 2 {
		mux := http.NewServeMux()
		unary[pb.StopRequest, pb.Receipt](mux, p, i, rpc.StopServicePauseProcedure)
		unary[pb.StopRequest, pb.Receipt](mux, p, i, rpc.StopServiceResumeProcedure)
		unary[pb.SignalProcessRequest, pb.SignalProcessResponse](mux, p, i, rpc.GuestServiceSignalProcessProcedure)
		unary[pb.StartProcessRequest, pb.StartProcessResponse](mux, p, i, rpc.GuestServiceStartProcessProcedure)
		unary[pb.WriteStdinRequest, pb.WriteStdinResponse](mux, p, i, rpc.GuestServiceWriteStdinProcedure)
		unary[pb.RemoveNodeRequest, pb.RemoveNodeResponse](mux, p, i, rpc.NodeServiceRemoveNodeProcedure)
		mux.Handle(rpc.GuestServiceDownloadProcedure, connect.NewServerStreamHandlerSimple(rpc.GuestServiceDownloadProcedure,
			func(_ context.Context, request *pb.DownloadRequest, stream *connect.ServerStream[pb.DownloadResponse]) error {
				if err := p.answer(i, request); err != nil {
					return err
				}
				return errors.Join(stream.Send(&pb.DownloadResponse{}), p.answer(i, request))
			}))
		server := httptest.NewUnstartedServer(mux)
		server.EnableHTTP2, server.Config.ErrorLog = true, log.New(io.Discard, "", 0)
		server.StartTLS()
		t.Cleanup(server.Close)
		config.RootCAs.AddCert(server.Certificate())
		p.cables = append(p.cables, testkit.NewCable(t, server.Listener.Addr().String()))
		config.Addrs = append(config.Addrs, p.cables[i].Addr)
	}
	var err error
	if p.Client, err = api.NewClient(config); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(p.Close)
	return p
}

func TestWhichCallsAreRepeated(t *testing.T) {
	signal := func(p *pair) error {
		_, err := p.Guest.SignalProcess(t.Context(), &pb.SignalProcessRequest{})
		return err
	}
	remove := func(p *pair) error {
		_, err := p.Nodes.RemoveNode(t.Context(), &pb.RemoveNodeRequest{})
		return err
	}
	for name, c := range map[string]struct {
		call    func(*pair) error
		answers []error
		sent    int
		want    string
	}{
		"any call that was not attempted": {signal, []error{errNoLeader, errNoLeader}, 3, ""},
		"no signal that may have arrived": {signal, []error{errNoLeader, errDeposed}, 2, "leadership was lost"},
		"a deletion that went through":    {remove, []error{errDeposed, errNoLeader, errGone}, 3, ""},
		"a deletion of nothing":           {remove, []error{errNoLeader, errGone}, 2, "no such thing"},
	} {
		t.Run(name, func(t *testing.T) {
			p := startPair(t, time.Hour, c.answers...)
			err := c.call(p)
			if (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) || len(p.requests) != c.sent {
				t.Errorf("got %v after %d attempts, want %q after %d", err, len(p.requests), c.want, c.sent)
			}
		})
	}
}

func TestInputIsRepeatedOnlyIfItHasAnOffset(t *testing.T) {
	for appends, want := range map[bool]int{false: 2, true: 1} {
		p := startPair(t, time.Minute, errDeposed)
		_, err := p.Guest.WriteStdin(t.Context(), &pb.WriteStdinRequest{Append: appends})
		if len(p.requests) != want || (err != nil) != appends {
			t.Errorf("with append %t it was sent %d times, and gave %v", appends, len(p.requests), err)
		}
	}
}

func TestARepeatCarriesTheKeyOfTheFirstAttempt(t *testing.T) {
	p := startPair(t, time.Hour, errDeposed, nil, errDeposed, nil, errDeposed)
	request := &pb.StopRequest{}
	_, first := p.Stops.Resume(t.Context(), request)
	_, second := p.Stops.Resume(t.Context(), request)
	_, third := p.Guest.StartProcess(t.Context(), &pb.StartProcessRequest{})
	if err := errors.Join(first, second, third); err != nil {
		t.Fatal(err)
	}
	for i := 0; i < len(p.requests); i += 2 {
		if proto.Size(p.requests[i]) == 0 || !proto.Equal(p.requests[i], p.requests[i+1]) {
			t.Errorf("%v was repeated as %v", p.requests[i], p.requests[i+1])
		}
	}
	if proto.Equal(p.requests[0], p.requests[2]) {
		t.Errorf("two calls share a key: %v", p.requests[0])
	}
}

func TestGivingUpNeverDeniesAnAttemptThatMayHaveWorked(t *testing.T) {
	errLimited := transport.Refuse(connect.CodeResourceExhausted, &pb.Refusal{Reason: api.RefusalRateLimited, RetryAfter: durationpb.New(time.Hour)}, "too many calls")
	for _, last := range []error{errNoLeader, errLimited} {
		p := startPair(t, 200*time.Millisecond, append([]error{errDeposed}, slices.Repeat([]error{last}, 100)...)...)
		_, err := p.Stops.Pause(t.Context(), &pb.StopRequest{})
		if connect.CodeOf(err) != connect.CodeUnavailable || api.RefusalOf(err) != nil {
			t.Errorf("got %v, with refusal %v", err, api.RefusalOf(err))
		}
	}
}

func TestAStopGetsPastAHungServer(t *testing.T) {
	t.Parallel()
	p := startPair(t, time.Hour)
	for round := range 2 {
		if _, err := p.Stops.Pause(t.Context(), &pb.StopRequest{}); err != nil {
			t.Fatal(err)
		}
		if round == 0 {
			p.cables[p.asked[0]].Hang()
		}
	}
	if len(p.asked) != 2 || p.asked[0] == p.asked[1] {
		t.Errorf("the stops went to servers %v", p.asked)
	}
}

func TestAStreamIsOpenedAgainOnlyUntilItsFirstMessage(t *testing.T) {
	p := startPair(t, time.Hour, errNoLeader, errDeposed, errNoLeader, nil, errDeposed)
	stream, err := p.Guest.Download(t.Context(), &pb.DownloadRequest{Path: "/a"})
	if err != nil {
		t.Fatal(err)
	}
	defer stream.Close()
	if !stream.Receive() || stream.Receive() || connect.CodeOf(stream.Err()) != connect.CodeUnavailable {
		t.Errorf("the stream ended in %v, want one message and then a failure", stream.Err())
	}
	if len(p.asked) != 5 || !slices.Contains(p.asked, 0) || !slices.Contains(p.asked, 1) || !proto.Equal(p.requests[0], p.requests[3]) {
		t.Errorf("servers %v were sent %v", p.asked, p.requests)
	}
}

func TestAResetConnectionIsAnOutageAndNoCancellation(t *testing.T) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	go func() {
		if conn, err := listener.AcceptTCP(); err == nil {
			_, _ = conn.Read(make([]byte, 1))
			_, _ = conn.SetLinger(0), conn.Close()
		}
	}()
	client, err := api.NewClient(api.Config{Addrs: []string{listener.Addr().String()}, RetryFor: -1})
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	if _, err := client.Stops.Pause(t.Context(), &pb.StopRequest{}); connect.CodeOf(err) != connect.CodeUnavailable {
		t.Errorf("got %v, want it to be unavailable", err)
	}
}
