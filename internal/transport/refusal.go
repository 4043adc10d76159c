package transport

import (
	"fmt"

	"connectrpc.com/connect"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// Errorf returns an error that reaches the caller with this code and message.
func Errorf(code connect.Code, format string, args ...any) error {
	return connect.NewError(code, fmt.Errorf(format, args...))
}

// Refuse is Errorf with a typed refusal attached.
func Refuse(code connect.Code, refusal *pb.Refusal, format string, args ...any) error {
	failure := connect.NewError(code, fmt.Errorf(format, args...))
	if detail, err := connect.NewErrorDetail(refusal); err == nil {
		failure.AddDetail(detail)
	}
	return failure
}
