package guestproto

import (
	"encoding/binary"
	"net"
	"slices"
	"sync"
)

// From the yamux specification: a header is a version, a type, flags (2 bytes), a stream (4) and a length (4).
const (
	MuxHeaderBytes      = 12
	MuxTypeData         = 0
	MuxTypeWindowUpdate = 1
	MuxFlagSYN          = 1
	muxFlagACK          = 2
	muxFlagFIN          = 4
)

// maxHeldBytes bounds what a Gatherer holds back.
const maxHeldBytes = 1 << 10

// A Gatherer is a connection for yamux, which by itself makes eight packets of the shortest call. Each
// costs an emulated guest about a millisecond. So what the peer does not wait for goes with the next
// thing that it does wait for.
type Gatherer struct {
	net.Conn
	// Yamux writes from one goroutine: a header, and then its body if it has one.
	held     []byte
	bodyNext bool
	// finished holds the ids given to Finished, until their streams are closed.
	finished sync.Map
}

// Finished says that the peer has ended its call on this stream, and so does not wait for its close.
func (g *Gatherer) Finished(stream uint32) (forget func()) {
	g.finished.Store(stream, true)
	return func() { g.finished.Delete(stream) }
}

func (g *Gatherer) Write(p []byte) (int, error) {
	isHeader := !g.bodyNext && len(p) == MuxHeaderBytes
	g.bodyNext = isHeader && p[1] == MuxTypeData && binary.BigEndian.Uint32(p[8:]) > 0
	if isHeader && len(g.held) < maxHeldBytes && (g.bodyNext || g.canWait(p)) {
		g.held = append(g.held, p...)
		return len(p), nil
	}
	_, err := g.Conn.Write(slices.Concat(g.held, p))
	if g.held = g.held[:0]; err != nil {
		return 0, err
	}
	return len(p), nil
}

// canWait relies on a request following each new stream, and on the first window being all that it needs.
func (g *Gatherer) canWait(header []byte) bool {
	if header[1] != MuxTypeWindowUpdate {
		return false
	}
	switch binary.BigEndian.Uint16(header[2:]) {
	case MuxFlagSYN, muxFlagACK:
		return true
	case muxFlagFIN:
		_, finished := g.finished.Load(binary.BigEndian.Uint32(header[4:]))
		return finished
	}
	return false
}
