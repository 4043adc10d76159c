package guestclient

import (
	"encoding/binary"
	"errors"
	"io"
	"net"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

var errUnsolicited = errors.New("the guest sent a frame that answers no call")

// guardedConn fails when the guest does anything but answer calls. Left alone, yamux would start a
// goroutine for every ping and keep a buffer for every stream that a guest opens, so a guest that
// sent those and read nothing could use up the node agent's memory.
type guardedConn struct {
	net.Conn
	header    [guestproto.MuxHeaderBytes]byte
	unread    []byte // the part of header that yamux has yet to see
	bodyBytes int64  // what is left of the current frame's body
}

func (c *guardedConn) Read(p []byte) (int, error) {
	if len(c.unread) == 0 && c.bodyBytes == 0 {
		if err := c.readHeader(); err != nil {
			return 0, err
		}
	}
	if len(c.unread) > 0 {
		n := copy(p, c.unread)
		c.unread = c.unread[n:]
		return n, nil
	}
	n, err := c.Conn.Read(p[:min(int64(len(p)), c.bodyBytes)])
	c.bodyBytes -= int64(n)
	return n, err
}

func (c *guardedConn) readHeader() error {
	if _, err := io.ReadFull(c.Conn, c.header[:]); err != nil {
		return err
	}
	kind, flags := c.header[1], binary.BigEndian.Uint16(c.header[2:])
	if (kind != guestproto.MuxTypeData && kind != guestproto.MuxTypeWindowUpdate) || flags&guestproto.MuxFlagSYN != 0 {
		return errUnsolicited
	}
	if kind == guestproto.MuxTypeData {
		c.bodyBytes = int64(binary.BigEndian.Uint32(c.header[8:]))
	}
	c.unread = c.header[:]
	return nil
}
