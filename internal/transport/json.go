package transport

import (
	"errors"
	"fmt"
	"math"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

// JSON is the one shape that the API and `--json` share: snake_case keys, always present.
var JSON = protojson.MarshalOptions{UseProtoNames: true, EmitDefaultValues: true}

// WithJSON makes a handler write that shape, and refuse unknown keys: a misspelt "dry_run" must not apply.
func WithJSON() connect.HandlerOption {
	return connect.WithHandlerOptions(
		connect.WithCodec(jsonCodec("json")),
		connect.WithCodec(jsonCodec("json; charset=utf-8")),
	)
}

type jsonCodec string

func (c jsonCodec) Name() string { return string(c) }

func (jsonCodec) Marshal(value any) ([]byte, error) {
	message, ok := value.(proto.Message)
	if !ok {
		return nil, fmt.Errorf("%T is not a protobuf message", value)
	}
	return JSON.Marshal(message)
}

func (jsonCodec) Unmarshal(data []byte, value any) error {
	message, ok := value.(proto.Message)
	if !ok {
		return fmt.Errorf("%T is not a protobuf message", value)
	}
	if len(data) == 0 {
		return errors.New("the body is empty; send {} for a request with no fields")
	}
	return protojson.Unmarshal(data, message)
}

// WithoutCompression turns off gzip, which would cost more than it saves on a stream of small messages.
func WithoutCompression() connect.HandlerOption {
	return connect.WithCompressMinBytes(math.MaxInt)
}
