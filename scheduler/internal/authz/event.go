package authz

import (
	"context"
	"errors"
	"strings"
	"time"

	"connectrpc.com/connect"
	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
)

// maxLoggedText bounds what a caller can have written to the log in one field.
const maxLoggedText = 256

// Event is one call that ended or was refused. Its exported fields hold no secret and no request body.
type Event struct {
	Procedure string
	Caller    Caller
	Peer      string
	// Subject is the session, scope, pool, tenant or node that the request named.
	Subject string
	// Routine marks reads, heartbeats and input, which are many and say little.
	Routine bool
	Took    time.Duration
	Err     error

	// request is the first message, if one was read. Only what describeRequest picks from it is kept.
	request     any
	traceparent string
	created     []*pb.Session
}

// LogTo returns an emitter that writes events to a log.
func LogTo(log zerolog.Logger) func(Event) {
	return func(e Event) {
		outcome, level := "ok", zerolog.InfoLevel
		var cause error
		switch code := codeOf(e.Err); {
		case e.Err == nil && e.Routine:
			level = zerolog.DebugLevel
		case e.Err == nil:
		case code == connect.CodeUnknown || code == connect.CodeInternal:
			// Other errors are the caller's, and may quote its request.
			outcome, level, cause = code.String(), zerolog.ErrorLevel, errors.New(transport.Clip(e.Err.Error(), maxLoggedText))
		case api.RefusalOf(e.Err).GetReason() == api.RefusalRateLimited: // Or the flood would move to the log.
			outcome, level = api.RefusalRateLimited, zerolog.DebugLevel
		default:
			outcome = code.String()
		}
		log.WithLevel(level).Err(cause).
			Str("procedure", transport.Clip(e.Procedure, maxLoggedText)).Str("role", string(e.Caller.Role)).Str("caller", e.Caller.Name).Str("peer", e.Peer).
			Str("subject", audit.WithoutTokens(transport.Clip(e.Subject, maxLoggedText))).Str("outcome", outcome).Dur("took_ms", e.Took).Msg("call")
	}
}

// codeOf gives a caller that hung up the code that Connect would, so that it does not read as a fault.
func codeOf(err error) connect.Code {
	switch code := connect.CodeOf(err); {
	case code != connect.CodeUnknown:
		return code
	case errors.Is(err, context.Canceled):
		return connect.CodeCanceled
	case errors.Is(err, context.DeadlineExceeded):
		return connect.CodeDeadlineExceeded
	}
	return connect.CodeUnknown
}

// Observe returns the interceptor that emits an event for each call that Guard let through.
// It also has Guard judge the caller again, once the request has arrived whole.
func Observe(emit func(Event)) connect.Interceptor { return observer(emit) }

type observer func(Event)

// done returns the error that the caller is given.
func (emit observer) done(ctx context.Context, spec connect.Spec, peer connect.Peer, request any, created []*pb.Session, began time.Time, err error) error {
	callOf(ctx).observed = true
	if dismissed, ok := errors.AsType[dismissal](context.Cause(ctx)); ok && err != nil {
		err = dismissed.error
	} else if err != nil && ctx.Err() != nil && connect.CodeOf(err) == connect.CodeUnknown {
		err = ctx.Err() // A write to a caller that has hung up fails in many ways.
	}
	emit(Event{
		Procedure: spec.Procedure, Caller: CallerOf(ctx), Peer: peer.Addr, Subject: subjectOf(request),
		Routine: routine(spec), Took: time.Since(began), Err: err, request: request, traceparent: TraceparentOf(ctx), created: created,
	})
	return err
}

func routine(spec connect.Spec) bool {
	switch spec.Procedure {
	case wireconnect.SyncServiceRenewProcedure, wireconnect.SyncServiceReportProcedure,
		wireconnect.TrailServiceShipTrailProcedure, wireconnect.TrailCopyServicePutTrailProcedure,
		bulkheadv1connect.GuestServiceWriteStdinProcedure, bulkheadv1connect.GuestServiceResizeTerminalProcedure:
		return true
	}
	return spec.IdempotencyLevel == connect.IdempotencyNoSideEffects
}

func (emit observer) WrapUnary(next connect.UnaryFunc) connect.UnaryFunc {
	return func(ctx context.Context, request connect.AnyRequest) (connect.AnyResponse, error) {
		began := time.Now()
		// The body may have been kept back until its sender was revoked, and another had taken the name.
		if recheck := callOf(ctx).recheck; recheck != nil {
			if err := recheck(); err != nil {
				return nil, emit.done(ctx, request.Spec(), request.Peer(), request.Any(), nil, began, err)
			}
		}
		response, err := next(ctx, request)
		var made *pb.CreateSessionsResponse
		if err == nil {
			made, _ = response.Any().(*pb.CreateSessionsResponse)
		}
		return response, emit.done(ctx, request.Spec(), request.Peer(), request.Any(), made.GetSessions(), began, err)
	}
}

func (emit observer) WrapStreamingHandler(next connect.StreamingHandlerFunc) connect.StreamingHandlerFunc {
	return func(ctx context.Context, conn connect.StreamingHandlerConn) error {
		began, stream := time.Now(), &firstMessage{StreamingHandlerConn: conn}
		err := next(ctx, stream)
		return emit.done(ctx, conn.Spec(), conn.Peer(), stream.first, nil, began, err)
	}
}

func (observer) WrapStreamingClient(next connect.StreamingClientFunc) connect.StreamingClientFunc {
	return next
}

type firstMessage struct {
	connect.StreamingHandlerConn
	first any
}

func (f *firstMessage) Receive(message any) error {
	if f.first == nil {
		f.first = message
	}
	return f.StreamingHandlerConn.Receive(message)
}

func subjectOf(request any) string {
	switch r := request.(type) {
	case *pb.StopRequest:
		return fleet.ScopeOf(r.GetScope()).String()
	case *pb.CreateSessionsRequest:
		if len(r.GetSessions()) > 0 {
			return r.GetSessions()[0].GetPool()
		}
	case *wire.AdmitTaskRequest:
		return r.GetTaskId()
	case *pb.PutSecretRequest:
		return secretSubject(r.GetName(), r.GetSession())
	case *pb.DeleteSecretRequest:
		return secretSubject(r.GetName(), r.GetSession())
	case interface{ GetSession() string }:
		return r.GetSession()
	case interface{ GetId() string }:
		return r.GetId()
	case interface{ GetPool() string }:
		return r.GetPool()
	case interface{ GetTenant() string }:
		return r.GetTenant()
	case interface{ GetName() string }:
		return r.GetName()
	}
	return ""
}

// secretSubject leaves out a name that is none, since it may be a value that was given in its place.
func secretSubject(name, session string) string {
	if _, _, err := fleet.SplitPool(name); err != nil {
		name = ""
	}
	return strings.TrimSpace(name + " " + session)
}
