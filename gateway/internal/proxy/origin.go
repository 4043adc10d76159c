package proxy

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptrace"

	"k8s.io/utils/lru"

	"github.com/bulkhead-fleet/bulkhead/internal/policy"
)

const maxKnownHosts = 64

// An origin is one link's pool of connections. It follows no redirect and uses no proxy.
type origin struct {
	link  *link
	http1 http1Pool
	// transport is for HTTP/2, bodies and WebSockets. It uses an HTTP/1.1 connection only once.
	transport *http.Transport
	// h2c is for a guest that speaks HTTP/2 to a plain destination, where nothing can be negotiated.
	h2c *http.Transport
	// speaksH2 holds the hosts whose last reply through the transport came over HTTP/2.
	speaksH2 *lru.Cache
}

func newOrigin(l *link) *origin {
	o := &origin{link: l, speaksH2: lru.New(maxKnownHosts)}
	o.transport = o.newTransport()
	o.transport.Protocols.SetHTTP1(true)
	o.transport.Protocols.SetHTTP2(true)
	o.transport.MaxIdleConnsPerHost = -1 // DisableKeepAlives would hold for HTTP/2 too.
	if l.grant.Load().Scheme() == policy.SchemeHTTP {
		o.h2c = o.newTransport()
		o.h2c.Protocols.SetUnencryptedHTTP2(true)
	}
	return o
}

func (o *origin) newTransport() *http.Transport {
	return &http.Transport{
		DialContext:            o.dialForTransport,
		DialTLSContext:         o.dialForTransport,
		Protocols:              &http.Protocols{},
		HTTP2:                  &http.HTTP2Config{MaxReadFrameSize: maxFrameBytes, MaxReceiveBufferPerStream: originStreamWindow},
		DisableCompression:     true,
		IdleConnTimeout:        originIdleTimeout,
		MaxIdleConns:           maxIdleOrigins,
		MaxResponseHeaderBytes: maxHeaderBytes,
	}
}

func (o *origin) roundTrip(r *http.Request, guestSpeaksH2 bool) (*http.Response, error) {
	switch _, h2 := o.speaksH2.Get(r.Host); {
	case o.h2c != nil && guestSpeaksH2:
		return send(o.h2c, r)
	case r.Header["Upgrade"] != nil:
		conn, err := o.open(r.Context(), r.URL.Hostname(), "http/1.1")
		if err != nil {
			return nil, err
		}
		return o.handOver(r, conn)
	case r.Body != nil:
		return o.viaTransport(lastOnHTTP1(r))
	case h2:
		return o.viaTransport(r)
	}

	if kept := o.http1.take(r.Host); kept != nil {
		response, err := kept.roundTrip(r)
		if !errors.Is(err, errUnanswered) || !resendable(r) {
			return response, err
		}
	}
	conn, err := o.open(r.Context(), r.URL.Hostname(), "h2", "http/1.1")
	if err != nil {
		return nil, err
	}
	if negotiatedH2(conn.Conn) {
		return o.handOver(r, conn)
	}
	return o.http1.newConn(conn, r.Host).roundTrip(r)
}

// lastOnHTTP1 is for a request with a body. An HTTP/1.1 server that answers without reading that would read it as
// the next request, which nobody checked. Request.Close would end an HTTP/2 connection too, under all who share it.
func lastOnHTTP1(r *http.Request) *http.Request {
	return r.WithContext(httptrace.WithClientTrace(r.Context(), &httptrace.ClientTrace{GotConn: func(got httptrace.GotConnInfo) {
		if !negotiatedH2(got.Conn) {
			r.Header.Set("Connection", "close")
		}
	}}))
}

func (o *origin) viaTransport(r *http.Request) (*http.Response, error) {
	response, err := send(o.transport, r)
	switch {
	case err != nil:
	case response.ProtoMajor == 2:
		o.speaksH2.Add(r.Host, nil)
	default:
		o.speaksH2.Remove(r.Host)
	}
	return response, err
}

// spareKey leads to a channel with the connection that was opened for a request.
type spareKey struct{}

// handOver offers the transport a connection, which it needs unless it has got one to that host meanwhile.
func (o *origin) handOver(r *http.Request, conn *originConn) (*http.Response, error) {
	spare := make(chan net.Conn, 1)
	spare <- conn.Conn
	defer func() {
		select {
		case unused := <-spare:
			_ = unused.Close()
		default:
		}
	}()
	return o.viaTransport(r.WithContext(context.WithValue(r.Context(), spareKey{}, spare)))
}

func (o *origin) dialForTransport(ctx context.Context, _, address string) (net.Conn, error) {
	spare, _ := ctx.Value(spareKey{}).(chan net.Conn)
	select {
	case conn := <-spare:
		return conn, nil
	default:
	}
	host, _, _ := net.SplitHostPort(address)
	conn, err := o.open(o.link.ctx, host, "h2", "http/1.1")
	if err != nil {
		return nil, err
	}
	return conn.Conn, nil
}
