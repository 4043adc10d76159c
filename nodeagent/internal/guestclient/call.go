package guestclient

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// maxCalls bounds the open streams, and so the memory that a guest can make the host hold. An
// abandoned call counts until the guest has closed its side too.
const maxCalls = 128

var errEndedEarly = errors.New("the call ended early")

// call is one stream. Yamux can block in any operation whatever the deadline, so two goroutines do the
// I/O and the caller only ever waits on channels. One goroutine may send while another receives.
type call struct {
	life   context.Context // the client's
	ctx    context.Context
	cancel context.CancelCauseFunc

	outgoing chan []byte
	sent     chan error
	incoming chan guestproto.Frame

	// ended is closed after the guest's last frame has been received; result and err are then set.
	ended  chan struct{}
	result guestproto.Result
	err    error
}

// do makes a call that has nothing but a request and a result.
func (c *Client) do(ctx context.Context, request guestproto.Request) error {
	call := c.newCall(ctx)
	defer call.close()
	if err := c.open(call, request); err != nil {
		return err
	}
	return call.finish()
}

// newCall returns a call that lasts until it is closed, ctx ends or the client is closed.
func (c *Client) newCall(ctx context.Context) *call {
	call := &call{
		life:     c.life,
		outgoing: make(chan []byte),
		sent:     make(chan error, 1),
		incoming: make(chan guestproto.Frame),
		ended:    make(chan struct{}),
	}
	call.ctx, call.cancel = context.WithCancelCause(ctx)
	stop := context.AfterFunc(c.life, call.close)
	context.AfterFunc(call.ctx, func() { stop() })
	return call
}

// open gives a call its stream and sends the request.
func (c *Client) open(call *call, request guestproto.Request) error {
	request.Version = guestproto.Version
	frame, err := request.Frame()
	if err != nil {
		return err
	}
	session, err := c.connect(call.ctx)
	switch {
	case call.ctx.Err() != nil:
		return call.interruption()
	case c.life.Err() != nil:
		return ErrClosed
	case err != nil:
		return fmt.Errorf("cannot reach the guest: %w", err)
	case session.NumStreams() >= maxCalls:
		return fmt.Errorf("cannot call the guest: %d calls are open, which is the limit", maxCalls)
	}
	go call.writeLoop(session)
	return call.send(frame)
}

func (c *call) close() { c.cancel(ErrClosed) }

// interruption says why c.ctx has ended.
func (c *call) interruption() error { return context.Cause(c.ctx) }

func (c *call) end(result guestproto.Result, err error) {
	c.result, c.err = result, c.explain(err)
	if result.Error != nil {
		c.err = result.Error
	}
	close(c.ended)
}

func (c *call) succeeded() bool {
	select {
	case <-c.ended:
		return c.err == nil
	default:
		return false
	}
}

// explain tells an I/O error that the call's interruption has caused from one of the transport's own.
func (c *call) explain(err error) error {
	switch {
	case err == nil:
		return nil
	case c.ctx.Err() != nil:
		return c.interruption()
	case c.life.Err() != nil:
		return ErrClosed
	default:
		return broken(err)
	}
}

// broken reports a lost connection or a breach of the protocol.
func broken(cause error) error {
	return fmt.Errorf("cannot finish a call to the guest: %w", cause)
}

func (c *call) writeLoop(session *muxSession) {
	stream, err := session.OpenStream()
	if err != nil {
		_ = session.Close() // It will open no other stream either.
		c.end(guestproto.Result{}, err)
		return
	}
	defer func() {
		if c.succeeded() {
			defer session.conn.Finished(stream.StreamID())()
		}
		_ = stream.Close()
	}()
	context.AfterFunc(c.ctx, func() { _ = stream.SetDeadline(time.Unix(1, 0)) })
	go func() { c.end(c.readLoop(stream)) }()
	for {
		select {
		case encoded := <-c.outgoing:
			_, err := stream.Write(encoded)
			c.sent <- err
		case <-c.ctx.Done():
			return
		}
	}
}

func (c *call) readLoop(stream io.Reader) (guestproto.Result, error) {
	for {
		frame, err := guestproto.ReadFrame(stream, guestproto.FromGuest)
		if err != nil {
			return guestproto.Result{}, err
		}
		if frame.Kind == guestproto.KindResult {
			return frame.Result()
		}
		select {
		case c.incoming <- frame:
		case <-c.ctx.Done():
			return guestproto.Result{}, c.ctx.Err()
		}
	}
}

// send returns once the frame is on its way, or the guest has answered it with the call's result.
func (c *call) send(frame guestproto.Frame) error {
	select {
	case <-c.ctx.Done():
		return c.interruption()
	case <-c.ended:
		return c.earlyEnd()
	default:
	}
	select {
	case c.outgoing <- frame.Encode():
	case <-c.ended:
		return c.earlyEnd()
	case <-c.ctx.Done():
		return c.interruption()
	}
	select {
	case err := <-c.sent:
		return c.explain(err)
	case <-c.ended:
		return c.err
	case <-c.ctx.Done():
		return c.interruption()
	}
}

// earlyEnd explains a call that has ended with work left to do.
func (c *call) earlyEnd() error {
	if c.err != nil {
		return c.err
	}
	return broken(errEndedEarly)
}

// sendAll sends r as the call's data.
func (c *call) sendAll(r io.Reader) error {
	if _, err := io.Copy(guestproto.DataWriter(c.send), r); err != nil {
		return err
	}
	return c.send(guestproto.Frame{Kind: guestproto.KindEOF})
}

// receive returns the next frame. A successful result arrives as a bare KindResult, any other as an error.
func (c *call) receive() (guestproto.Frame, error) {
	if c.ctx.Err() != nil {
		return guestproto.Frame{}, c.interruption()
	}
	select {
	case frame := <-c.incoming:
		return frame, nil
	case <-c.ended:
		return guestproto.Frame{Kind: guestproto.KindResult}, c.err
	case <-c.ctx.Done():
		return guestproto.Frame{}, c.interruption()
	}
}

// receiveAll hands every frame before the result to handle.
func (c *call) receiveAll(handle func(guestproto.Frame) error) error {
	for {
		frame, err := c.receive()
		if err != nil || frame.Kind == guestproto.KindResult {
			return err
		}
		if err := handle(frame); err != nil {
			return err
		}
	}
}

// finish waits for the result, which must be the next frame.
func (c *call) finish() error {
	return c.receiveAll(func(frame guestproto.Frame) error { return broken(frame.Kind.Unexpected()) })
}
