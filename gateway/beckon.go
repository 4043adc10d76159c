package gateway

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"sync"

	"connectrpc.com/connect"
	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/rawtcp"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/uplink"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
)

const maxBeckonBytes = 16 << 10

var errPeeked = errors.New("only the hello was wanted")

// port lets the servers beckon the gateway at the address where nodes reach it. The proxy accepts every
// connection, so that its limits and its deadline for a handshake cover both kinds.
type port struct {
	net.Listener
	beckons chan net.Conn
	// closed ends the beckons' side.
	closed chan struct{}
}

func newPort(listener net.Listener) *port {
	return &port{Listener: listener, beckons: make(chan net.Conn), closed: make(chan struct{})}
}

func (p *port) Accept() (net.Conn, error) {
	conn, err := p.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return &sortedConn{Conn: rawtcp.Wrap(conn), port: p}, nil
}

func (p *port) serveBeckons(ctx context.Context, link *uplink.Link, log zerolog.Logger) error {
	mux := http.NewServeMux()
	mux.Handle(wireconnect.NewBeckonServiceHandler(link, connect.WithReadMaxBytes(maxBeckonBytes)))
	listener := beckonListener{p, sync.OnceFunc(func() { close(p.closed) })}
	defer listener.Close()
	return transport.Serve(ctx, listener, link.Listener(), mux, log)
}

type beckonListener struct {
	*port
	close func()
}

func (l beckonListener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.beckons:
		return conn, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l beckonListener) Close() error {
	l.close()
	return nil
}

// sortedConn looks at the TLS hello during its first read. A beckon is served before that read returns.
type sortedConn struct {
	net.Conn
	port   *port
	reader io.Reader
}

// NetConn lets the proxy half-close the socket, and reset it so that a stop discards what the kernel has yet to send.
func (c *sortedConn) NetConn() net.Conn { return c.Conn }

func (c *sortedConn) Read(buffer []byte) (int, error) {
	if c.reader == nil {
		var name string
		if name, c.reader = peekServerName(c.Conn); name == pki.BeckonName {
			c.handOver()
		}
	}
	return c.reader.Read(buffer)
}

func (c *sortedConn) handOver() {
	done := make(chan struct{})
	select {
	case c.port.beckons <- beckonConn{c.Conn, c.reader, sync.OnceFunc(func() { close(done) })}:
		<-done
	case <-c.port.closed:
	}
	c.reader = bytes.NewReader(nil)
}

type beckonConn struct {
	net.Conn
	reader io.Reader
	done   func()
}

func (c beckonConn) Read(buffer []byte) (int, error) { return c.reader.Read(buffer) }

func (c beckonConn) Close() error {
	defer c.done()
	return c.Conn.Close()
}

// peekServerName returns the name in a TLS hello, if there is one, and the connection's bytes from the start.
func peekServerName(conn net.Conn) (name string, all io.Reader) {
	var read bytes.Buffer
	_ = tls.Server(peekedConn{conn, io.TeeReader(conn, &read)}, &tls.Config{
		GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			name = hello.ServerName
			return nil, errPeeked
		},
	}).Handshake() // The real handshake meets any other error again.
	return name, io.MultiReader(&read, conn)
}

// peekedConn sends nothing, not even an alert.
type peekedConn struct {
	net.Conn
	reader io.Reader
}

func (c peekedConn) Read(buffer []byte) (int, error) { return c.reader.Read(buffer) }

func (peekedConn) Write([]byte) (int, error) { return 0, errPeeked }
