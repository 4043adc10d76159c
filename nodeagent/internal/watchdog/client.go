package watchdog

import (
	"context"
	"fmt"
	"net"
	"time"
)

// replyTimeout is how long a watchdog may stay silent before it counts as hung.
const replyTimeout = 10 * time.Second

// Client is the node agent's line to the watchdog. It is safe for concurrent use.
type Client struct {
	socket string
	// turn is a lock that a caller can give up waiting for. It guards the fields below.
	turn    chan struct{}
	channel *channel
	closed  bool
}

// NewClient does not connect yet, so the watchdog may start later.
func NewClient(socket string) *Client {
	return &Client{socket: socket, turn: make(chan struct{}, 1)}
}

// Extend tells the watchdog that the lease ends at until, on host.Uptime's clock and at most an
// hour ahead. The newest call wins, so an earlier time shortens the lease and a past one ends it.
// When it ends, the groups that this call spares are left as they are; at most 1,024 of them.
//
// Once Extend has returned nil, the watchdog freezes nothing more before until, and the agent may
// thaw. After an error the node must be taken to be unguarded.
func (c *Client) Extend(ctx context.Context, until time.Duration, spare ...string) error {
	answer, err := c.call(ctx, request{Version: protocolVersion, Until: until, Spare: spare[:min(len(spare), maxSpared)]})
	if err != nil {
		return fmt.Errorf("cannot reach the watchdog at %s: %w; start it with `bulkhead node watchdog`", c.socket, err)
	}
	if answer.Version != protocolVersion {
		return fmt.Errorf("cannot use the watchdog at %s: it speaks protocol %d, not %d; "+
			"restart it with this release's `bulkhead node watchdog`", c.socket, answer.Version, protocolVersion)
	}
	if answer.Refusal != "" {
		return fmt.Errorf("cannot extend the lease at the watchdog: %s", answer.Refusal)
	}
	return nil
}

func (c *Client) call(ctx context.Context, req request) (reply, error) {
	ctx, cancel := context.WithTimeout(ctx, replyTimeout)
	defer cancel()
	select {
	case c.turn <- struct{}{}:
		defer func() { <-c.turn }()
	case <-ctx.Done():
		return reply{}, ctx.Err()
	}
	if c.closed {
		return reply{}, net.ErrClosed
	}
	// The connection may lead to a watchdog that has since been replaced.
	if c.channel != nil {
		if answer, err := c.exchange(ctx, req); err == nil {
			return answer, nil
		}
	}
	conn, err := new(net.Dialer).DialContext(ctx, "unix", c.socket)
	if err != nil {
		return reply{}, err
	}
	c.channel = newChannel(conn)
	return c.exchange(ctx, req)
}

// exchange drops the connection if it fails, so that a late reply is never taken for the next one.
func (c *Client) exchange(ctx context.Context, req request) (answer reply, err error) {
	channel := c.channel
	hangUp := func() { _ = channel.Close() }
	stop := context.AfterFunc(ctx, hangUp)
	if err = channel.send(req); err == nil {
		err = channel.receive(&answer)
	}
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		hangUp()
		c.channel = nil
	}
	return answer, err
}

// Close hangs up, after any call in flight. The lease runs on to its end.
func (c *Client) Close() error {
	c.turn <- struct{}{}
	defer func() { <-c.turn }()
	channel := c.channel
	c.channel, c.closed = nil, true
	if channel == nil {
		return nil
	}
	return channel.Close()
}
