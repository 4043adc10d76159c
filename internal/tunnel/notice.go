package tunnel

import (
	"encoding/binary"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"
)

// Only the gateway can see where a guest's requests begin and end. So in a tunnel that carries HTTP,
// what it sends is in frames, each a kind and a number, and those that are not data are notices.
const frameHeadBytes = 1 + 8

// frameData's number is how many of the guest's bytes follow.
const frameData = 'd'

// Notice is what a gateway says of the requests in a tunnel. It is true of what the gateway had
// read by then, so it lapses as soon as the node has sent more.
type Notice byte

const (
	// Answered says that the last reply has just ended.
	Answered Notice = 'a'
	// StillIdle says that what came since was no request, as an HTTP/2 ping is not.
	StillIdle Notice = 'i'
	// Busy takes the last notice back.
	Busy Notice = 'b'
)

var frameBuffers = sync.Pool{New: func() any { return new([]byte) }}

// Notify speaks of the first read bytes that came through the tunnel, which [Conn.AdmitHTTP] has opened.
func (c *Conn) Notify(notice Notice, read uint64) error {
	_, err := c.writeFrame(byte(notice), read, nil)
	return err
}

// writeFrame makes one write, which TLS keeps apart from any other.
func (c *Conn) writeFrame(kind byte, number uint64, data []byte) (int, error) {
	buffer := frameBuffers.Get().(*[]byte)
	defer frameBuffers.Put(buffer)
	*buffer = append(binary.BigEndian.AppendUint64(append((*buffer)[:0], kind), number), data...)
	n, err := c.Conn.Write(*buffer)
	return max(n-frameHeadBytes, 0), err
}

// frames is the node's end of a tunnel that carries HTTP.
type frames struct {
	head [frameHeadBytes]byte
	// left is what remains of a data frame.
	left uint64

	// idleAt is zero unless the gateway has said that so many bytes hold no unanswered request.
	sent, idleAt atomic.Uint64
	answered     atomic.Pointer[time.Time]
}

func (f *frames) read(from io.Reader, p []byte) (int, error) {
	for f.left == 0 {
		if _, err := io.ReadFull(from, f.head[:]); err != nil {
			return 0, err
		}
		switch kind, number := f.head[0], binary.BigEndian.Uint64(f.head[1:]); Notice(kind) {
		case frameData:
			f.left = number
		case Answered:
			f.answered.Store(new(time.Now()))
			f.idleAt.Store(number)
		case StillIdle:
			f.idleAt.Store(number)
		case Busy:
			f.idleAt.Store(0)
		default:
			return 0, fmt.Errorf("the gateway sent a frame of the unknown kind %q", kind)
		}
	}
	n, err := from.Read(p[:min(uint64(len(p)), f.left)])
	if f.left -= uint64(n); f.left > 0 && err == io.EOF {
		err = io.ErrUnexpectedEOF
	}
	return n, err
}

// Idle tells a node whether the gateway has answered all that was sent, and when it last said that it
// had ended a reply. Notices arrive only while the tunnel is read. An uninspected tunnel is never idle.
func (c *Conn) Idle() (idle bool, answered time.Time) {
	if c.frames == nil {
		return false, time.Time{}
	}
	at := c.frames.idleAt.Load()
	if last := c.frames.answered.Load(); last != nil {
		answered = *last
	}
	return at != 0 && at == c.frames.sent.Load(), answered
}
