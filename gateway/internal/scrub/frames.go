package scrub

import (
	"encoding/binary"
	"errors"
	"io"
	"math"
)

// ErrOpaque says that a message was compressed or masked, so a secret in it could not be seen.
var ErrOpaque = errors.New("a message is compressed or masked, so it cannot be searched for the credential")

// CopyEnvelopes passes on a stream of gRPC, gRPC-Web or Connect messages. None waits for the next.
func (s *Scrubber) CopyEnvelopes(dst io.Writer, src io.Reader) error {
	const compressed = 1
	w := &window{Scrubber: s}
	for {
		var head [5]byte
		if _, err := io.ReadFull(src, head[:]); err != nil {
			return endOfFrames(err)
		}
		if head[0]&compressed != 0 {
			return ErrOpaque
		}
		// The head is searched too, in case the body is not what its type says.
		w.push(head[:])
		if err := w.copyFrame(dst, src, nil, int64(binary.BigEndian.Uint32(head[1:])), 0); err != nil {
			return err
		}
	}
}

// The bits of a WebSocket frame's first two bytes (RFC 6455, 5.2).
const (
	wsFinal, wsExtensions, wsControl = 0x80, 0x70, 0x08
	wsMasked                         = 0x80
	wsLength16, wsLength64           = 126, 127
)

// CopyWebSocket passes on a server's frames. The end of a fragment moves into the next fragment of
// its message, so a secret that spans the two is found. No message waits for the next.
func (s *Scrubber) CopyWebSocket(dst io.Writer, src io.Reader) error {
	data, control := &window{Scrubber: s}, &window{Scrubber: s}
	for {
		first, length, err := readWebSocketHead(src)
		if err != nil {
			return endOfFrames(err)
		}
		w, keep := data, int64(0)
		if first&wsControl != 0 {
			w = control
		}
		total := int64(len(w.held)) + length
		if first&wsFinal == 0 {
			keep = min(total, int64(w.reach))
		}
		if err := w.copyFrame(dst, src, webSocketHead(first, total-keep), length, int(keep)); err != nil {
			return err
		}
	}
}

func readWebSocketHead(src io.Reader) (first byte, length int64, err error) {
	var head [2]byte
	if _, err := io.ReadFull(src, head[:]); err != nil {
		return 0, 0, err
	}
	if head[0]&wsExtensions != 0 || head[1]&wsMasked != 0 {
		return 0, 0, ErrOpaque
	}
	var long [8]byte
	switch head[1] {
	case wsLength16:
		_, err = io.ReadFull(src, long[6:])
	case wsLength64:
		_, err = io.ReadFull(src, long[:])
	default:
		long[7] = head[1]
	}
	if err != nil {
		return 0, 0, cutShort(err)
	}
	size := binary.BigEndian.Uint64(long[:])
	if size > math.MaxInt64/2 {
		return 0, 0, errors.New("a WebSocket frame claims an impossible length")
	}
	return head[0], int64(size), nil
}

func webSocketHead(first byte, length int64) []byte {
	switch {
	case length < wsLength16:
		return []byte{first, byte(length)}
	case length <= math.MaxUint16:
		return binary.BigEndian.AppendUint16([]byte{first, wsLength16}, uint16(length))
	default:
		return binary.BigEndian.AppendUint64([]byte{first, wsLength64}, uint64(length))
	}
}

// copyFrame sends head and the next length bytes of src, less the last keep of them.
func (w *window) copyFrame(dst io.Writer, src io.Reader, head []byte, length int64, keep int) error {
	chunk := chunks.Get().(*[chunkBytes]byte)
	defer chunks.Put(chunk)
	for length > 0 {
		n, err := src.Read(chunk[:min(length, chunkBytes)])
		w.push(chunk[:n])
		if length -= int64(n); length == 0 {
			break
		}
		if err != nil {
			return cutShort(err)
		}
		if err := w.send(dst, head, w.reach); err != nil {
			return err
		}
		head = nil
	}
	return w.send(dst, head, keep)
}

func endOfFrames(err error) error {
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

func cutShort(err error) error {
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}
