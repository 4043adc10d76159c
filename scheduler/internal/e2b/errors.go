package e2b

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

func invalid(format string, args ...any) error {
	return transport.Errorf(connect.CodeInvalidArgument, format, args...)
}

func cannotHonour(option, instead string) error {
	return invalid("Bulkhead does not support %s: %s", option, instead)
}

func notFound(format string, args ...any) error {
	return transport.Errorf(connect.CodeNotFound, format, args...)
}

// goneError is for a call inside a sandbox that does not run. The SDKs know it by the words "was not found".
type goneError struct{ sandbox, why string }

func (g goneError) Error() string {
	return fmt.Sprintf("a running sandbox %s was not found: %s", g.sandbox, g.why)
}

func gone(sandbox, why string) error {
	return connect.NewError(connect.CodeUnavailable, goneError{sandbox, why})
}

// explainVisit tells a sandbox that is gone from a file or process that is, since the SDKs take
// "not found" for an answer about those.
func (e *endpoint) explainVisit(ctx context.Context, err error) error {
	sandbox := visitOf(ctx).sandbox
	if api.RefusalOf(err).GetReason() == api.RefusalNotRunning {
		return gone(sandbox, messageOf(err))
	}
	if connect.CodeOf(err) != connect.CodeNotFound {
		return err
	}
	if _, absent := e.fleet.Sessions.GetSession(ctx, &pb.GetSessionRequest{Id: sandbox}); connect.CodeOf(absent) == connect.CodeNotFound {
		return gone(sandbox, "it ended long ago")
	}
	return err
}

func messageOf(err error) string {
	message := err.Error()
	if failure, ok := errors.AsType[*connect.Error](err); ok {
		message = failure.Message()
	}
	return strings.ReplaceAll(message, "BULKHEAD_TOKEN", "E2B_API_KEY")
}

// forConnect leaves behind the headers and details of the fleet's own answer.
func forConnect(err error) error {
	if err == nil || errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	code := connect.CodeOf(err)
	if code == connect.CodeResourceExhausted && api.RefusalOf(err) == nil {
		code = connect.CodeFailedPrecondition // The SDKs would call a full disk a rate limit.
	}
	return connect.NewError(code, errors.New(messageOf(err)))
}

// statuses has 409 for one code alone: to the SDKs it means that a sandbox was paused already.
var statuses = map[connect.Code]int{
	connect.CodeInvalidArgument:    http.StatusBadRequest,
	connect.CodeOutOfRange:         http.StatusBadRequest,
	connect.CodeUnauthenticated:    http.StatusUnauthorized,
	connect.CodePermissionDenied:   http.StatusForbidden,
	connect.CodeNotFound:           http.StatusNotFound,
	connect.CodeAlreadyExists:      http.StatusConflict,
	connect.CodeFailedPrecondition: http.StatusUnprocessableEntity,
	connect.CodeResourceExhausted:  http.StatusInsufficientStorage,
	connect.CodeUnimplemented:      http.StatusNotImplemented,
	connect.CodeUnavailable:        http.StatusServiceUnavailable,
	connect.CodeDeadlineExceeded:   http.StatusGatewayTimeout,
}

func statusOf(err error) int {
	if _, ok := errors.AsType[goneError](err); ok {
		return http.StatusBadGateway
	}
	switch api.RefusalOf(err).GetReason() {
	case api.RefusalNotRunning:
		return http.StatusNotFound
	case api.RefusalHeld:
		return http.StatusLocked
	case api.RefusalRateLimited, api.RefusalQueueFull:
		return http.StatusTooManyRequests
	}
	return cmp.Or(statuses[connect.CodeOf(err)], http.StatusInternalServerError)
}

var connectErrors = connect.NewErrorWriter()

// fail answers with an error, in the protocol of the request's path.
func fail(w http.ResponseWriter, r *http.Request, err error) {
	if strings.HasPrefix(r.URL.Path, processService) || strings.HasPrefix(r.URL.Path, filesystemService) {
		_ = connectErrors.Write(w, r, forConnect(err)) // The caller has hung up if this fails.
		return
	}
	// The fleet's client has already tried for as long as is safe. A repeat could create a second sandbox.
	w.Header().Set("Should-Retry", "false")
	status := statusOf(err)
	reply(w, status, map[string]any{"code": status, "message": messageOf(err)})
}
