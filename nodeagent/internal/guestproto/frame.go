package guestproto

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
)

// Kind says what a frame holds.
type Kind byte

const (
	// KindRequest holds a Request as JSON.
	KindRequest Kind = iota + 1
	// KindResult holds a Result as JSON.
	KindResult
	// KindData holds bytes.
	KindData
	// KindOutput holds an offset (8 bytes), 1 for stderr or 0 for stdout, and bytes.
	KindOutput
	// KindEOF is empty, and ends its sender's data.
	KindEOF
	// KindReady is empty, and says that OpDial has connected, or that OpRun has started its process.
	KindReady
)

const (
	headerBytes       = 5
	outputHeaderBytes = 9
)

// Limits holds the kinds of frame that one side accepts, each with its longest payload.
type Limits map[Kind]uint32

var (
	// FromHost is what a guest accepts.
	FromHost = Limits{KindRequest: MaxRequestBytes, KindData: MaxDataBytes, KindEOF: 0}
	// FromGuest is what a host accepts.
	FromGuest = Limits{
		KindResult: MaxResultBytes,
		KindData:   MaxDataBytes,
		KindOutput: outputHeaderBytes + MaxDataBytes,
		KindEOF:    0,
		KindReady:  0,
	}
)

// Frame is sent as its kind (1 byte), its payload's length (4 bytes, big-endian) and its payload.
type Frame struct {
	Kind    Kind
	Payload []byte
}

// Encode returns the frame as it is sent, in memory of its own.
func (f Frame) Encode() []byte {
	encoded := append(make([]byte, 0, headerBytes+len(f.Payload)), byte(f.Kind))
	encoded = binary.BigEndian.AppendUint32(encoded, uint32(len(f.Payload)))
	return append(encoded, f.Payload...)
}

// ReadFrame reads one frame. It never returns io.EOF: only a frame can end a call or its data.
func ReadFrame(r io.Reader, limits Limits) (Frame, error) {
	var header [headerBytes]byte
	if err := readFull(r, header[:]); err != nil {
		return Frame{}, err
	}
	kind, length := Kind(header[0]), binary.BigEndian.Uint32(header[1:])
	limit, ok := limits[kind]
	if !ok {
		return Frame{}, kind.Unexpected()
	}
	if length > limit {
		return Frame{}, fmt.Errorf("a frame of %d bytes is over the limit of %d", length, limit)
	}
	payload := make([]byte, length)
	if err := readFull(r, payload); err != nil {
		return Frame{}, err
	}
	return Frame{Kind: kind, Payload: payload}, nil
}

func readFull(r io.Reader, p []byte) error {
	_, err := io.ReadFull(r, p)
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}

// Unexpected returns the error for a frame of this kind that is out of place.
func (k Kind) Unexpected() error {
	return fmt.Errorf("unexpected frame of kind %d", k)
}

// DataWriter cuts what is written to it into Data frames, and sends each by calling itself.
type DataWriter func(Frame) error

func (send DataWriter) Write(p []byte) (n int, err error) {
	for chunk := range slices.Chunk(p, MaxDataBytes) {
		if err := send(Frame{Kind: KindData, Payload: chunk}); err != nil {
			return n, err
		}
		n += len(chunk)
	}
	return n, nil
}

// Frame encodes a request, and refuses one that no guest would accept.
func (r Request) Frame() (Frame, error) {
	payload, err := json.Marshal(r)
	if err != nil {
		return Frame{}, Errorf(CodeInvalid, "cannot encode the request: %v", err)
	}
	if len(payload) > MaxRequestBytes {
		return Frame{}, Errorf(CodeLimit, "cannot send a request of %d bytes to the guest: the limit is %d", len(payload), MaxRequestBytes)
	}
	return Frame{Kind: KindRequest, Payload: payload}, nil
}

// Request decodes a request.
func (f Frame) Request() (Request, error) {
	var request Request
	err := f.decode(KindRequest, &request)
	return request, err
}

// Frame encodes a result.
func (r Result) Frame() Frame {
	if r.Error != nil {
		r.Error = r.Error.sanitized()
	}
	payload, _ := json.Marshal(r) // Strings and numbers always encode.
	return Frame{Kind: KindResult, Payload: payload}
}

// Result decodes a result. Its error is safe to print.
func (f Frame) Result() (Result, error) {
	var result Result
	if err := f.decode(KindResult, &result); err != nil {
		return Result{}, err
	}
	if result.Error != nil {
		result.Error = result.Error.sanitized()
	}
	return result, nil
}

func (f Frame) decode(kind Kind, message any) error {
	if f.Kind != kind {
		return f.Kind.Unexpected()
	}
	if json.Unmarshal(f.Payload, message) != nil {
		// The decoder's own error would quote the peer's bytes.
		return fmt.Errorf("malformed frame of kind %d", kind)
	}
	return nil
}

// Frame encodes output.
func (o Output) Frame() Frame {
	payload := make([]byte, outputHeaderBytes, outputHeaderBytes+len(o.Data))
	binary.BigEndian.PutUint64(payload, o.Offset)
	if o.Stderr {
		payload[8] = 1
	}
	return Frame{Kind: KindOutput, Payload: append(payload, o.Data...)}
}

// Output decodes output. It has data, and its end does not overflow.
func (f Frame) Output() (Output, error) {
	if f.Kind != KindOutput {
		return Output{}, f.Kind.Unexpected()
	}
	if len(f.Payload) <= outputHeaderBytes || f.Payload[8] > 1 {
		return Output{}, errors.New("malformed output")
	}
	output := Output{
		Offset: binary.BigEndian.Uint64(f.Payload),
		Stderr: f.Payload[8] == 1,
		Data:   f.Payload[outputHeaderBytes:],
	}
	// An offset fits an int64, so that a caller can use it as a position in a file.
	if output.Offset > math.MaxInt64-uint64(len(output.Data)) {
		return Output{}, fmt.Errorf("output at the impossible offset %d", output.Offset)
	}
	return output, nil
}

// End returns the offset of the output that follows.
func (o Output) End() uint64 { return o.Offset + uint64(len(o.Data)) }
