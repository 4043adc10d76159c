// Package relay serves the guest API by passing each call on to the session's node, over mTLS.
// It adds what only the log knows: whether a session is held, and how it ended.
package relay

import (
	"context"
	"crypto/tls"
	"errors"
	"sync"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/random"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// maxReplyBytes bounds a message from a node, which may be hostile.
const maxReplyBytes = 1 << 20

// Service implements bulkheadv1connect.GuestServiceHandler.
type Service struct {
	state *state.Store
	// tlsFor accepts only the node that it is given.
	tlsFor func(pki.Node) *tls.Config
	ask    Ask
	// open ends with Close.
	open  context.Context
	close context.CancelFunc

	mu    sync.Mutex
	links map[pki.Node]*link
}

// New returns a relay that dials nodes as it needs them.
func New(store *state.Store, tlsFor func(pki.Node) *tls.Config, ask Ask) *Service {
	v := &Service{state: store, tlsFor: tlsFor, ask: ask, links: map[pki.Node]*link{}}
	v.open, v.close = context.WithCancel(context.Background())
	return v
}

// Close drops the connections to nodes.
func (v *Service) Close() { v.close() }

// condition says whether a call on a session can go ahead now, or never will.
type condition func(*state.State, *state.Session) (bool, error)

// running waits for a session that is starting, and refuses one that is pending, held or ending.
func running(action string) condition {
	return func(s *state.State, session *state.Session) (bool, error) {
		return session.Started(), s.CheckLive(session, action)
	}
}

// started waits for the command to start, and refuses once the session has ended. A call that it
// lets through to a frozen guest waits there.
func started(action string) condition {
	return func(s *state.State, session *state.Session) (bool, error) {
		if session.Ended() {
			return false, s.CheckLive(session, action)
		}
		return session.Started(), nil
	}
}

// await is on the way of every call, and so is where a caller is kept to its own sessions.
func (v *Service) await(ctx context.Context, id string, ready condition) error {
	return v.state.Await(ctx, func(s *state.State) (bool, error) {
		session, err := authz.CallerOf(ctx).Session(s, id)
		if err != nil {
			return false, err
		}
		return ready(s, session)
	})
}

// reach returns the link to a session's node once the session is ready for the call.
func (v *Service) reach(ctx context.Context, id string, ready condition) (*link, error) {
	var to pki.Node
	var address string
	err := v.await(ctx, id, func(s *state.State, session *state.Session) (bool, error) {
		if ok, err := ready(s, session); !ok || err != nil {
			return false, err
		}
		node, err := s.Node(session.Placement.Node)
		if err != nil || node.Revoked {
			return false, refuseBanned(s, session)
		}
		to, address = node.Identity(), node.Offer.GetAddress()
		return true, nil
	})
	if err != nil {
		return nil, err
	}
	return v.linkTo(to, address), nil
}

func refuseBanned(s *state.State, session *state.Session) error {
	return transport.Refuse(connect.CodeFailedPrecondition, &pb.Refusal{Reason: api.RefusalNotRunning},
		"cannot reach session %s: its node was revoked or removed, and %s", session.ID, s.Fate(session))
}

// explain turns a failure to reach a node into the caller's error. A node's own answer keeps its
// code and message, but cannot pose as the server's verdict on the caller's token.
func (v *Service) explain(ctx context.Context, id string, l *link, err error) error {
	if err == nil || ctx.Err() != nil {
		return err
	}
	if l.banned.Load() {
		return v.await(ctx, id, func(s *state.State, session *state.Session) (bool, error) { return false, refuseBanned(s, session) })
	}
	if api.RefusalOf(err).GetReason() == api.RefusalNotRunning {
		// The VM is gone, and the node is about to report why.
		return v.await(ctx, id, func(s *state.State, session *state.Session) (bool, error) {
			if session.Ended() || session.Termination != nil {
				return false, s.CheckLive(session, "reach")
			}
			return false, nil
		})
	}
	if failure, ok := errors.AsType[*connect.Error](err); ok && api.RefusalOf(err).GetReason() == api.RefusalHeld {
		return transport.Refuse(connect.CodeFailedPrecondition, &pb.Refusal{Reason: api.RefusalHeld}, "%s", failure.Message())
	}
	return l.explain(err)
}

// explain is for a failure that has nothing to do with the state of a session.
func (l *link) explain(err error) error {
	if err == nil {
		return nil
	}
	failure, ok := errors.AsType[*connect.Error](err)
	if ok && connect.IsWireError(err) && failure.Code() != connect.CodeUnauthenticated && failure.Code() != connect.CodePermissionDenied {
		return transport.Errorf(failure.Code(), "%s", failure.Message())
	}
	if ok {
		err = failure.Unwrap()
	}
	return transport.Errorf(connect.CodeUnavailable, "cannot reach node %s (%w); see `bulkhead node show %[1]s`", l.node.Name, err)
}

// call relays a unary request.
func call[Request interface{ GetSession() string }, Response any](
	ctx context.Context, v *Service, request Request, ready condition,
	method func(bulkheadv1connect.GuestServiceClient, context.Context, Request) (*Response, error),
) (*Response, error) {
	l, err := v.reach(ctx, request.GetSession(), ready)
	if err != nil {
		return nil, err
	}
	response, err := method(l, ctx, request)
	return response, v.explain(ctx, request.GetSession(), l, err)
}

// StartProcess names the process if the caller did not.
func (v *Service) StartProcess(ctx context.Context, request *pb.StartProcessRequest) (*pb.StartProcessResponse, error) {
	if request.GetProcess() == "" {
		request.Process = "p-" + random.Text(16)
	}
	ready := running("run a command in")
	if err := v.approveStart(ctx, request, ready); err != nil {
		return nil, err
	}
	return call(ctx, v, request, ready, bulkheadv1connect.GuestServiceClient.StartProcess)
}

// ListProcesses is refused during a pause.
func (v *Service) ListProcesses(ctx context.Context, request *pb.ListProcessesRequest) (*pb.ListProcessesResponse, error) {
	return call(ctx, v, request, running("reach the processes of"), bulkheadv1connect.GuestServiceClient.ListProcesses)
}

// WriteStdin waits through a pause.
func (v *Service) WriteStdin(ctx context.Context, request *pb.WriteStdinRequest) (*pb.WriteStdinResponse, error) {
	ready := started("write to")
	if err := v.approveInput(ctx, request, ready); err != nil {
		return nil, err
	}
	return call(ctx, v, request, ready, bulkheadv1connect.GuestServiceClient.WriteStdin)
}

// SignalProcess is refused during a pause.
func (v *Service) SignalProcess(ctx context.Context, request *pb.SignalProcessRequest) (*pb.SignalProcessResponse, error) {
	return call(ctx, v, request, running("signal"), bulkheadv1connect.GuestServiceClient.SignalProcess)
}

// Wake is refused during a pause.
func (v *Service) Wake(ctx context.Context, request *pb.WakeRequest) (*pb.WakeResponse, error) {
	return call(ctx, v, request, running("wake"), bulkheadv1connect.GuestServiceClient.Wake)
}

// ResizeTerminal waits through a pause.
func (v *Service) ResizeTerminal(ctx context.Context, request *pb.ResizeTerminalRequest) (*pb.ResizeTerminalResponse, error) {
	return call(ctx, v, request, started("resize"), bulkheadv1connect.GuestServiceClient.ResizeTerminal)
}
