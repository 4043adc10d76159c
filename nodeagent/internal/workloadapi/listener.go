package workloadapi

import (
	"context"
	"net"
	"time"
)

// lastCall is a listener that closes its connections a farewell after it is closed itself. gRPC would
// wait minutes for a frozen guest, or for one that never finishes its handshake.
type lastCall struct {
	net.Listener
	open   context.Context
	hangUp context.CancelFunc
}

func hangingUp(listener net.Listener) net.Listener {
	l := &lastCall{Listener: listener}
	l.open, l.hangUp = context.WithCancel(context.Background())
	return l
}

func (l *lastCall) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return &call{conn, context.AfterFunc(l.open, func() { _ = conn.Close() })}, nil
}

func (l *lastCall) Close() error {
	time.AfterFunc(farewell, l.hangUp)
	return l.Listener.Close()
}

type call struct {
	net.Conn
	forget func() bool
}

func (c *call) Close() error {
	c.forget()
	return c.Conn.Close()
}
