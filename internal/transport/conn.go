package transport

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

const (
	dialTimeout = 5 * time.Second
	// A client pings a connection that has been quiet for pingAfter, and looks for a better one after
	// maxSilence. If it finds none, it gives up pingTimeout after the ping. With the default lease, that is one ping
	// between two renewals, and not two.
	pingAfter   = 1300 * time.Millisecond
	maxSilence  = 3 * time.Second
	pingTimeout = 19 * time.Second
	idleTimeout = 30 * time.Second
)

// conn is one HTTP/2 connection of a Client, whose mutex guards retired.
type conn struct {
	*http.ClientConn
	addr    string
	socket  *socket
	retired bool
}

// dial returns once the server has sent its first frame. Under TLS 1.3 nothing earlier shows that it
// accepts the client's certificate.
func dial(ctx context.Context, addr string, config *tls.Config) (*conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	raw, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
	if err != nil {
		return nil, dialFailure(err)
	}
	s := &socket{Conn: raw, opened: time.Now(), closed: make(chan struct{})}
	client, err := greet(ctx, s, addr, config)
	if err != nil {
		s.abort(err)
		return nil, dialFailure(err)
	}
	return &conn{ClientConn: client, addr: addr, socket: s}, nil
}

// dialFailure rewords what Connect would take for the caller's own deadline, or for the end of a stream.
func dialFailure(err error) error {
	switch {
	case errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded):
		return &net.OpError{Op: "dial", Net: "tcp", Err: fmt.Errorf("no answer in %s", dialTimeout)}
	case errors.Is(err, io.EOF):
		return errors.New("it closed the connection")
	}
	return err
}

func greet(ctx context.Context, s *socket, addr string, config *tls.Config) (*http.ClientConn, error) {
	host, _, err := net.SplitHostPort(addr)
	if err != nil {
		return nil, err
	}
	config = config.Clone()
	config.ServerName = cmp.Or(config.ServerName, host)
	secure := tls.Client(s, config)
	if err := secure.HandshakeContext(ctx); err != nil {
		return nil, err
	}
	if secure.ConnectionState().NegotiatedProtocol != "h2" {
		return nil, errors.New("it does not speak HTTP/2")
	}
	greeted := &greeting{Conn: secure, heard: make(chan error, 1)}
	transport := &http.Transport{
		DialContext:     func(context.Context, string, string) (net.Conn, error) { return greeted, nil },
		Protocols:       new(http.Protocols),
		HTTP2:           http2Config(),
		IdleConnTimeout: idleTimeout,
	}
	transport.Protocols.SetUnencryptedHTTP2(true) // As far as net/http can tell: TLS is beneath it.
	transport.HTTP2.SendPingTimeout, transport.HTTP2.PingTimeout = pingAfter, pingTimeout
	client, err := transport.NewClientConn(ctx, "http", addr)
	if err != nil {
		return nil, err
	}
	select {
	case err = <-greeted.heard:
	case <-ctx.Done():
		err = ctx.Err()
	}
	return client, err
}

// retire closes the connection after its last call.
func (c *conn) retire() {
	if c.retired {
		return
	}
	c.retired = true
	closeIfIdle := func(client *http.ClientConn) {
		if client.InFlight() == 0 {
			_ = client.Close()
		}
	}
	c.SetStateHook(closeIfIdle)
	closeIfIdle(c.ClientConn)
}

// greeting tells how the first read went.
type greeting struct {
	net.Conn
	once  sync.Once
	heard chan error
}

func (g *greeting) Read(buffer []byte) (int, error) {
	n, err := g.Conn.Read(buffer)
	g.once.Do(func() { g.heard <- err })
	return n, err
}

// socket knows when its peer last sent anything.
type socket struct {
	net.Conn
	opened time.Time
	// heard is a time.Duration since opened.
	heard atomic.Int64

	once   sync.Once
	closed chan struct{}
	// cause is set before closed is.
	cause error
}

func (s *socket) Read(buffer []byte) (int, error) {
	n, err := s.Conn.Read(buffer)
	if n > 0 {
		s.heard.Store(int64(time.Since(s.opened)))
	}
	if errors.Is(err, net.ErrClosed) {
		<-s.closed
		err = s.cause
	}
	return n, err
}

func (s *socket) quietFor() time.Duration {
	return time.Since(s.opened) - time.Duration(s.heard.Load())
}

func (s *socket) silent() bool { return s.quietFor() >= maxSilence }

func (s *socket) Close() error {
	s.abort(net.ErrClosed)
	return nil
}

// abort fails every call on the connection with cause.
func (s *socket) abort(cause error) {
	s.once.Do(func() {
		s.cause = cause
		close(s.closed)
		_ = s.Conn.Close()
	})
}
