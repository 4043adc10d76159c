package gate

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

const (
	// redialEvery is the most that Dial adds to the time a guest takes to boot.
	redialEvery = 50 * time.Millisecond
	// maxDialTime keeps one Dial from filling the tap's queue of 1000 frames while nothing reads it.
	maxDialTime = 20 * time.Second
)

// Dial connects to the guest. The port must be guestproto.Port: all else is reached through that service.
//
// If the guest refuses, Dial fails at once. If it is silent, as while it boots or is paused, Dial
// keeps trying at short intervals until ctx ends or maxDialTime has passed. Now and then the guest
// sees a second connection, which is closed unused.
//
// The connection has no keep-alive, and survives a pause.
func (g *Gate) Dial(ctx context.Context, port uint16) (net.Conn, error) {
	if port != guestproto.Port {
		return nil, fmt.Errorf("cannot dial the guest on port %d: it serves the node only on port %d", port, guestproto.Port)
	}
	conn, err := g.race(ctx, netip.AddrPortFrom(guestproto.GuestAddr, port).String())
	if err != nil {
		return nil, fmt.Errorf("cannot dial the guest: %w", err)
	}
	return conn, nil
}

// race runs one patient attempt, which reaches a guest however slowly it answers, against a series
// of brief ones, which reach a guest that dropped the first SYN without waiting out TCP's back-off.
func (g *Gate) race(ctx context.Context, address string) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, maxDialTime)
	defer cancel()
	type outcome struct {
		conn net.Conn
		err  error
	}
	outcomes := make(chan outcome)
	for _, lane := range []func(context.Context, string) (net.Conn, error){g.connect, g.redial} {
		go func() {
			conn, err := lane(ctx, address)
			outcomes <- outcome{conn, err}
		}()
	}
	first := <-outcomes
	cancel()
	second := <-outcomes
	if second.err != nil {
		return first.conn, first.err
	}
	if first.err != nil {
		return second.conn, nil
	}
	_ = second.conn.Close()
	return first.conn, nil
}

func (g *Gate) redial(ctx context.Context, address string) (net.Conn, error) {
	// The patient attempt has the first interval to itself.
	select {
	case <-ctx.Done():
	case <-time.After(redialEvery):
	}
	for ctx.Err() == nil {
		attempt, cancel := context.WithTimeout(ctx, redialEvery)
		conn, err := g.connect(attempt, address)
		cancel()
		if !errors.Is(err, context.DeadlineExceeded) {
			return conn, err
		}
	}
	return nil, ctx.Err()
}

func (g *Gate) connect(ctx context.Context, address string) (conn net.Conn, err error) {
	err = g.inside(func() error {
		// With "tcp4" and a literal address, net makes the socket on this thread, and does not probe
		// for IPv6 in here and remember the answer for the whole process.
		conn, err = (&net.Dialer{KeepAlive: -1}).DialContext(ctx, "tcp4", address)
		return err
	})
	// The socket's deadline and the context's are the same moment, and either may fire first.
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return nil, context.DeadlineExceeded
	}
	return conn, err
}
