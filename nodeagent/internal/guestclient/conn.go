package guestclient

import (
	"context"
	"io"
	"sync"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// Conn is a TCP connection inside the guest. Read returns io.EOF only if the far end closed its side,
// never because the guest was lost. Close interrupts Read and Write.
type Conn interface {
	io.ReadWriteCloser
	// CloseWrite ends what is written and leaves the other direction open.
	CloseWrite() error
}

// Dial connects to a port on the guest's loopback, by IPv4 or else IPv6. The context bounds only the dial.
func (c *Client) Dial(ctx context.Context, port uint16) (Conn, error) {
	if err := context.Cause(ctx); err != nil {
		return nil, err
	}
	call := c.newCall(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() { call.cancel(context.Cause(ctx)) })
	err := c.open(call, guestproto.Request{Op: guestproto.OpDial, Port: port})
	if err == nil {
		err = call.awaitReady()
	}
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		call.close()
		return nil, err
	}
	return &conn{call: call}, nil
}

func (c *call) awaitReady() error {
	frame, err := c.receive()
	if err == nil && frame.Kind != guestproto.KindReady {
		return broken(frame.Kind.Unexpected())
	}
	return err
}

type conn struct {
	call *call

	readMu  sync.Mutex
	unread  []byte
	readErr error

	writeMu     sync.Mutex
	writeClosed bool
}

func (c *conn) Read(p []byte) (int, error) {
	c.readMu.Lock()
	defer c.readMu.Unlock()
	for len(c.unread) == 0 && len(p) > 0 {
		if c.readErr != nil {
			return 0, c.readErr
		}
		c.unread, c.readErr = c.next()
	}
	n := copy(p, c.unread)
	c.unread = c.unread[n:]
	return n, nil
}

func (c *conn) next() ([]byte, error) {
	frame, err := c.call.receive()
	switch {
	case err != nil:
		return nil, err
	case frame.Kind == guestproto.KindData:
		return frame.Payload, nil
	case frame.Kind == guestproto.KindEOF:
		return nil, io.EOF
	default:
		return nil, broken(frame.Kind.Unexpected())
	}
}

func (c *conn) Write(p []byte) (int, error) {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	if c.writeClosed {
		return 0, ErrClosed
	}
	return guestproto.DataWriter(c.call.send).Write(p)
}

func (c *conn) CloseWrite() error {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	if c.writeClosed {
		return nil
	}
	c.writeClosed = true
	return c.call.send(guestproto.Frame{Kind: guestproto.KindEOF})
}

func (c *conn) Close() error {
	c.call.close()
	return nil
}
