package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"syscall"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

// forward joins a call to a connection on the loopback, until both directions have ended.
func forward(c *call) error {
	conn, err := dialLoopback(c.ctx, c.Port)
	if err != nil {
		return err
	}
	defer conn.Close()
	context.AfterFunc(c.ctx, func() { _ = conn.Close() })
	if err := c.send(guestproto.Frame{Kind: guestproto.KindReady}); err != nil {
		return err
	}

	inbound := make(chan error, 1)
	go func() {
		_, err := io.Copy(conn, c)
		if err == nil {
			// It fails if the far end has gone, which the other direction finds out.
			_ = conn.CloseWrite()
		}
		inbound <- err
		// After a failed write this also keeps the host from blocking before it reads the answer.
		c.watch()
	}()
	if _, err = io.Copy(guestproto.DataWriter(c.send), conn); err == nil {
		err = c.send(guestproto.Frame{Kind: guestproto.KindEOF})
	}
	if err == nil {
		err = <-inbound
	}
	if err != nil {
		return fmt.Errorf("cannot forward to port %d: %w", c.Port, err)
	}
	return nil
}

func dialLoopback(ctx context.Context, port uint16) (*net.TCPConn, error) {
	if port == 0 {
		return nil, invalid("cannot connect to port 0: ports go from 1 to 65535")
	}
	dialer := net.Dialer{KeepAlive: -1}
	var firstErr error
	for _, addr := range []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()} {
		conn, err := dialer.DialTCP(ctx, "tcp", netip.AddrPort{}, netip.AddrPortFrom(addr, port))
		if err == nil {
			return conn, nil
		}
		firstErr = cmp.Or(firstErr, err)
	}
	if errors.Is(firstErr, syscall.ECONNREFUSED) {
		return nil, fmt.Errorf("cannot connect to port %d: nothing in the guest listens there on 127.0.0.1 or ::1", port)
	}
	return nil, fmt.Errorf("cannot connect to port %d: %w", port, firstErr)
}
