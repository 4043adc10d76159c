package proxy

import (
	"context"
	"crypto/tls"
	"log"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

type visitKey struct{}

// newGuestServer returns the one HTTP server that all tunnels lead to.
func (p *Proxy) newGuestServer() *http.Server {
	var protocols http.Protocols
	protocols.SetHTTP1(true)
	protocols.SetHTTP2(true)
	protocols.SetUnencryptedHTTP2(true)
	return &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			r.Context().Value(visitKey{}).(*visit).serveRequest(w, r)
		}),
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			v := visitOf(conn)
			if v.link != nil {
				ctx = v.link.ctx // So every request ends with its link.
			}
			return context.WithValue(ctx, visitKey{}, v)
		},
		ConnState: func(conn net.Conn, state http.ConnState) {
			if idleness := visitOf(conn).idleness; idleness != nil && state != http.StateClosed {
				idleness.follow(state)
			}
		},
		Protocols: &protocols,
		HTTP2: &http.HTTP2Config{
			MaxConcurrentStreams:          p.config.Limits.Requests.Session,
			MaxReadFrameSize:              maxFrameBytes,
			MaxReceiveBufferPerStream:     guestStreamWindow,
			MaxReceiveBufferPerConnection: guestConnWindow,
		},
		// Bodies have no deadline: a stream may be quiet for as long as it likes.
		ReadHeaderTimeout:            p.config.Limits.Head,
		IdleTimeout:                  guestIdleTimeout,
		MaxHeaderBytes:               maxHeaderBytes,
		DisableGeneralOptionsHandler: true,
		ErrorLog:                     log.New(p.events, "", 0),
	}
}

func visitOf(conn net.Conn) *visit {
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn()
	}
	return conn.(*guestConn).visit
}

// serveHTTP returns when the HTTP server is done with the tunnel.
func (v *visit) serveHTTP(ctx context.Context) {
	guest := &guestConn{Conn: v.conn, visit: v}
	ctx, guest.closed = context.WithCancel(ctx)
	defer guest.closed()
	var conn net.Conn = guest
	if v.target.Leaf != nil {
		secure := tls.Server(guest, &tls.Config{
			MinVersion:             tls.VersionTLS12,
			Certificates:           []tls.Certificate{*v.target.Leaf},
			NextProtos:             v.versions(),
			SessionTicketsDisabled: true,
		})
		_ = guest.SetDeadline(time.Now().Add(v.proxy.config.Limits.Head))
		if err := secure.Handshake(); err != nil {
			if v.refusal == nil {
				why := refuse(ruleTunnel, "the guest's TLS handshake failed; it may not trust the session's CA").because(err)
				v.record(v.event.refused(why))
			}
			return
		}
		_ = guest.SetDeadline(time.Time{})
		conn, v.serverName = secure, secure.ConnectionState().ServerName
	}
	select {
	case v.proxy.handoff.conns <- conn:
		<-ctx.Done()
	case <-v.proxy.handoff.closed:
	case <-ctx.Done():
	}
}

// versions lists what the guest may speak, best first. Over HTTP/2, git with Debian 12's libcurl now
// and then hangs at the end of a large push, so a destination that takes pushes prefers HTTP/1.1.
func (v *visit) versions() []string {
	isPush := func(tool *pb.Tool) bool { return strings.HasSuffix(tool.GetPath(), "/git-receive-pack") }
	if v.link != nil && slices.ContainsFunc(v.link.grant.Load().Spec().GetTools(), isPush) {
		return []string{"http/1.1", "h2"}
	}
	return []string{"h2", "http/1.1"}
}

// A guestConn is the guest's own connection, as it comes out of the tunnel.
type guestConn struct {
	net.Conn
	visit  *visit
	closed context.CancelFunc
}

func (c *guestConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if n > 0 && c.visit.idleness != nil {
		c.visit.idleness.count(n)
	}
	return n, err
}

func (c *guestConn) Close() error {
	defer c.closed()
	return c.Conn.Close()
}

// CloseWrite ends one direction. TLS gives up on saying so to a slow peer, but TCP does not.
func (c *guestConn) CloseWrite() error {
	_ = closeWrite(c.Conn)
	return c.visit.socket.CloseWrite()
}

// A handoff is the listener through which tunnels reach the HTTP server.
type handoff struct {
	conns   chan net.Conn
	closed  chan struct{}
	closing sync.Once
}

func newHandoff() *handoff { return &handoff{conns: make(chan net.Conn), closed: make(chan struct{})} }

func (h *handoff) Accept() (net.Conn, error) {
	select {
	case conn := <-h.conns:
		return conn, nil
	case <-h.closed:
		return nil, net.ErrClosed
	}
}

func (h *handoff) Close() error {
	h.closing.Do(func() { close(h.closed) })
	return nil
}

func (*handoff) Addr() net.Addr { return &net.TCPAddr{} }
