package api

import (
	"context"
	"errors"
	"io"
	"time"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

// retrier is the interceptor that takes a call to another server when its own has failed it.
type retrier struct{ limit time.Duration }

type noRetryKey struct{}

// withoutRetries is for a caller that has a loop, and a limit, of its own.
func withoutRetries(ctx context.Context) context.Context {
	return context.WithValue(ctx, noRetryKey{}, true)
}

// attempts is what one call remembers of its failures.
type attempts struct {
	limit  time.Duration
	giveUp time.Time
	pauses transport.Backoff
}

// another waits until the next attempt is due, and reports whether there is to be one.
func (a *attempts) another(ctx context.Context) bool {
	if a.giveUp.IsZero() {
		a.giveUp = time.Now().Add(a.limit)
	}
	return ctx.Value(noRetryKey{}) == nil && time.Now().Before(a.giveUp) && a.pauses.Wait(ctx) == nil
}

// outwait sits out a rate limit if the call's own limit allows, and reports whether it did.
func (a *attempts) outwait(ctx context.Context, err error) bool {
	refusal := RefusalOf(err)
	if refusal.GetReason() != RefusalRateLimited {
		return false
	}
	if a.giveUp.IsZero() {
		a.giveUp = time.Now().Add(a.limit)
	}
	wait := refusal.GetRetryAfter().AsDuration()
	if wait > time.Until(a.giveUp) {
		return false
	}
	select {
	case <-time.After(wait):
		return a.pauses.Wait(ctx) == nil // Or all who were refused together would return together.
	case <-ctx.Done():
		return false
	}
}

func interrupted(err error) bool {
	_, interrupted := errors.AsType[interruption](classify(err))
	return interrupted
}

func unattempted(err error) bool {
	return transport.Unsent(err) || RefusalOf(err).GetReason() == RefusalNoLeader
}

func (r retrier) WrapUnary(next connect.UnaryFunc) connect.UnaryFunc {
	return func(ctx context.Context, request connect.AnyRequest) (connect.AnyResponse, error) {
		tries := attempts{limit: r.limit}
		// doubt is the latest failure after which the call may have taken effect.
		var doubt error
		for {
			response, err := next(ctx, request)
			if done := deletions[request.Spec().Procedure]; done != nil && doubt != nil && connect.CodeOf(err) == connect.CodeNotFound {
				return done(), nil
			}
			if tries.outwait(ctx, err) {
				continue
			}
			if doubt != nil && RefusalOf(err).GetReason() == RefusalRateLimited {
				return nil, inDoubt(err, doubt)
			}
			if !interrupted(err) {
				return response, err
			}
			if !unattempted(err) {
				doubt = err
			}
			if doubt != nil && !repeatable(request) || !tries.another(ctx) {
				if doubt != nil && unattempted(err) {
					return nil, inDoubt(err, doubt)
				}
				return nil, asOutage(ctx, err)
			}
		}
	}
}

// inDoubt replaces a last error that alone would promise that nothing has happened.
func inDoubt(last, earlier error) error {
	return transport.Errorf(connect.CodeUnavailable, "%s; an earlier attempt may have taken effect (%s)", messageOf(last), messageOf(earlier))
}

// asOutage corrects the code of an interrupted call. Connect takes a connection that was reset for a
// cancellation, which would blame the caller.
func asOutage(ctx context.Context, err error) error {
	failure, coded := errors.AsType[*connect.Error](err)
	if !coded || ctx.Err() != nil || connect.IsWireError(err) || failure.Code() == connect.CodeUnavailable {
		return err
	}
	return connect.NewError(connect.CodeUnavailable, failure.Unwrap())
}

func messageOf(err error) string {
	if failure, ok := errors.AsType[*connect.Error](err); ok {
		return failure.Message()
	}
	return err.Error()
}

func (r retrier) WrapStreamingClient(next connect.StreamingClientFunc) connect.StreamingClientFunc {
	return func(ctx context.Context, spec connect.Spec) connect.StreamingClientConn {
		tracked, moveOn := transport.Track(ctx)
		open := func() connect.StreamingClientConn { return next(tracked, spec) }
		return &stream{StreamingClientConn: open(), ctx: ctx, open: open, moveOn: moveOn, tries: attempts{limit: r.limit}}
	}
}

func (retrier) WrapStreamingHandler(next connect.StreamingHandlerFunc) connect.StreamingHandlerFunc {
	return next
}

// stream turns the client away from a server that breaks it off. If only the server streams, which
// makes the call a read, it is also opened again until its first message has come.
type stream struct {
	connect.StreamingClientConn
	ctx    context.Context
	open   func() connect.StreamingClientConn
	moveOn func()
	tries  attempts
	// request is set while the stream can be opened again.
	request any
}

func (s *stream) Send(message any) error {
	if s.Spec().StreamType == connect.StreamTypeServer {
		s.request = message
	}
	return s.StreamingClientConn.Send(message)
}

func (s *stream) Receive(message any) error {
	for {
		err := s.StreamingClientConn.Receive(message)
		if s.request != nil && s.tries.outwait(s.ctx, err) {
			s.reopen()
			continue
		}
		if errors.Is(err, io.EOF) || !interrupted(err) || s.ctx.Err() != nil {
			s.request = nil
			return err
		}
		s.moveOn()
		if s.request == nil || !s.tries.another(s.ctx) {
			return err
		}
		s.reopen()
	}
}

// reopen leaves any failure to the next Receive.
func (s *stream) reopen() {
	_ = s.CloseResponse()
	header := s.RequestHeader()
	s.StreamingClientConn = s.open()
	for name, values := range header {
		s.RequestHeader()[name] = values
	}
	_ = s.StreamingClientConn.Send(s.request)
	_ = s.CloseRequest()
}
