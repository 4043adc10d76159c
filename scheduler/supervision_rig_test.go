package scheduler_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	"connectrpc.com/connect"
	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

// simulatedGuests answers the guest API for a simulated node, and only notes what reaches it.
type simulatedGuests struct {
	bulkheadv1connect.UnimplementedGuestServiceHandler

	mu      sync.Mutex
	reached []string
}

// serveGuests has the node offer an address at which something listens.
func (s *server) serveGuests(t *testing.T, n *simulatedNode) *simulatedGuests {
	guests, listener, mux := &simulatedGuests{}, listen(t), http.NewServeMux()
	mux.Handle(bulkheadv1connect.NewGuestServiceHandler(guests))
	server := transport.Server{TLS: pki.NodeListener(s.root, func() *tls.Certificate { return &n.tls.Certificates[0] }), Handler: mux, Log: zerolog.Nop()}
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(t.Context(), listener) })
	t.Cleanup(serving.Wait)
	n.offer.Address = listener.Addr().String()
	get(n.sync.Register(t.Context(), n.offer))(t)
	return guests
}

func (g *simulatedGuests) note(what string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.reached = append(g.reached, what)
}

// want checks what has reached the guests since it was last called.
func (g *simulatedGuests) want(t *testing.T, reached ...string) {
	t.Helper()
	g.mu.Lock()
	defer g.mu.Unlock()
	equal(t, "what reached the guest", g.reached, reached)
	g.reached = nil
}

func (g *simulatedGuests) StartProcess(_ context.Context, request *pb.StartProcessRequest) (*pb.StartProcessResponse, error) {
	g.note(strings.Join(request.GetCommand(), " "))
	return &pb.StartProcessResponse{Process: request.GetProcess()}, nil
}

func (g *simulatedGuests) WriteStdin(_ context.Context, request *pb.WriteStdinRequest) (*pb.WriteStdinResponse, error) {
	g.note(fmt.Sprintf("input %q", request.GetData()))
	return &pb.WriteStdinResponse{}, nil
}

// Forward echoes.
func (g *simulatedGuests) Forward(_ context.Context, stream *connect.BidiStream[pb.ForwardRequest, pb.ForwardResponse]) error {
	for {
		request, err := stream.Receive()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			err = stream.Send(&pb.ForwardResponse{Data: request.GetData()})
		}
		if err != nil {
			return err
		}
	}
}

// meanwhile begins a call that will wait. Its result waits for the call to end.
func meanwhile[T any](call func() (T, error)) func() error {
	ended := make(chan error, 1)
	go func() { ended <- failure(call()) }()
	return func() error { return <-ended }
}

func execIn(ctx context.Context, by *api.Client, session string, command ...string) func() error {
	return meanwhile(func() (*pb.StartProcessResponse, error) {
		return by.Guest.StartProcess(ctx, &pb.StartProcessRequest{Session: session, Command: command})
	})
}

func waitingFor(t *testing.T, by *api.Client, session string) []*pb.Approval {
	t.Helper()
	return get(by.Approvals.ListApprovals(t.Context(), &pb.ListApprovalsRequest{Filter: &pb.ApprovalFilter{Session: session}}))(t).GetApprovals()
}

// awaitApprovals returns a session's requests once exactly this many wait.
func (s *server) awaitApprovals(t *testing.T, session string, count int) (waiting []*pb.Approval) {
	t.Helper()
	testkit.Eventually(t, func() error {
		waiting = waitingFor(t, s.Client, session)
		return check(len(waiting) == count, "%v wait, want %d", waiting, count)
	})
	return waiting
}

func (s *server) awaitApproval(t *testing.T, session string) *pb.Approval {
	t.Helper()
	return s.awaitApprovals(t, session, 1)[0]
}

func approve(t *testing.T, by *api.Client, request *pb.Approval) error {
	return failure(by.Approvals.Approve(t.Context(), &pb.DecisionRequest{Id: request.GetId()}))
}

func supervise(t *testing.T, by *api.Client, pool string) *pb.Receipt {
	t.Helper()
	return get(by.Approvals.Supervise(t.Context(), stopOf(api.ScopePool, pool)))(t)
}

func unsupervise(t *testing.T, by *api.Client, pool string) *pb.Receipt {
	t.Helper()
	return get(by.Approvals.Unsupervise(t.Context(), stopOf(api.ScopePool, pool)))(t)
}

// supervisors returns who supervises a pool, as `hold list` shows it.
func supervisors(t *testing.T, by *api.Client, pool string) (who []string) {
	t.Helper()
	holds := get(by.Stops.ListHolds(t.Context(), &pb.ListHoldsRequest{Scope: &pb.Scope{Kind: api.ScopePool, Name: pool}}))(t).GetHolds()
	for _, hold := range slices.DeleteFunc(holds, func(hold *pb.Hold) bool { return hold.GetAction() != api.ActionSupervise }) {
		who = append(who, hold.GetWho())
	}
	return who
}

func wantNotApproved(t *testing.T, err error, why string) {
	t.Helper()
	wantRefusal(t, err, api.RefusalNotApproved)
	wantText(t, err, why)
}
