// Package guestclient calls the process-and-file service inside a guest.
//
// The guest is hostile, and may be frozen for any time. Whatever it sends is bounded and checked, and
// every call returns once its context ends or the client is closed. Readers, writers and callbacks
// are used only on the caller's goroutine, so one that blocks does hold up its call.
//
// An *Error is the guest's refusal. Any other error is the context's, the caller's own, or a failure
// of the transport, after which the call may be repeated.
package guestclient

import (
	"context"
	"fmt"
	"net"
	"time"

	"github.com/hashicorp/yamux"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

type (
	// Binding makes a booted VM one session's, and gives the defaults of all its processes.
	Binding = guestproto.Binding
	// File is a file of a Binding.
	File = guestproto.File
	// Process says what to run.
	Process = guestproto.Process
	// Running is a process that has not exited.
	Running = guestproto.Running
	// FileInfo describes a file.
	FileInfo = guestproto.FileInfo
	// Size is the size of a terminal.
	Size = guestproto.Size
	// Output is a piece of what a process wrote.
	Output = guestproto.Output
	// Error is a guest's refusal, returned as *Error. Its message is bounded and safe to print.
	Error = guestproto.Error
	// Code classifies an Error.
	Code = guestproto.Code
)

// The codes of an Error.
const (
	CodeNotFound = guestproto.CodeNotFound
	CodeExists   = guestproto.CodeExists
	CodeInvalid  = guestproto.CodeInvalid
	CodeLimit    = guestproto.CodeLimit
	CodeFailed   = guestproto.CodeFailed
)

// ErrClosed is returned by calls on a closed Client or Conn.
var ErrClosed = fmt.Errorf("cannot reach the guest: %w", net.ErrClosed)

// Client calls one guest. It is safe for concurrent use.
type Client struct {
	dial  func(context.Context) (net.Conn, error)
	life  context.Context
	close context.CancelFunc

	// session holds the current session, or nil. It is empty while a call checks or dials, which
	// makes it a lock that a context can interrupt.
	session chan *muxSession
}

type muxSession struct {
	*yamux.Session
	conn *guestproto.Gatherer
}

// New returns a client that dials on its first call, and again after a connection has failed. Dial
// must return when its context ends.
func New(dial func(context.Context) (net.Conn, error)) *Client {
	c := &Client{dial: dial, session: make(chan *muxSession, 1)}
	c.life, c.close = context.WithCancel(context.Background())
	c.session <- nil
	return c
}

// Close ends the connection and every call. The guest's processes go on.
func (c *Client) Close() error {
	c.close()
	session := <-c.session
	c.session <- nil
	if session == nil {
		return nil
	}
	return session.Close()
}

// connect returns a session that has not failed yet. Closing the client must end ctx.
func (c *Client) connect(ctx context.Context) (*muxSession, error) {
	var session *muxSession
	select {
	case session = <-c.session:
		defer func() { c.session <- session }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if c.life.Err() != nil {
		return nil, ErrClosed
	}
	if session != nil && !session.IsClosed() {
		return session, nil
	}
	conn, err := c.dial(ctx)
	if err != nil {
		return nil, err
	}
	guestproto.DisableTimeouts(conn)
	gatherer := &guestproto.Gatherer{Conn: &guardedConn{Conn: conn}}
	mux, err := yamux.Client(gatherer, guestproto.MuxConfig())
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	session = &muxSession{mux, gatherer}
	return session, nil
}

// Ping returns nil once the service has answered.
func (c *Client) Ping(ctx context.Context) error {
	return c.do(ctx, guestproto.Request{Op: guestproto.OpPing})
}

// SetClock sets the guest's wall clock, which falls behind during a pause. A time before the last one
// set is ignored: it was held up by a pause itself.
func (c *Client) SetClock(ctx context.Context, now time.Time) error {
	return c.do(ctx, guestproto.Request{Op: guestproto.OpSetClock, Time: now.UTC()})
}
