package transport

import (
	"fmt"
	"strings"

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

// Clip makes any text fit a protobuf string of at most limit bytes.
func Clip(text string, limit int) string {
	return strings.ToValidUTF8(text[:min(len(text), limit)], "")
}
