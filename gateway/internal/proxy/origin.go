package proxy

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/policy"
	"github.com/bulkhead-fleet/bulkhead/internal/rawtcp"
)

const (
	// nextAddressAfter is the head start of each of a host's addresses over the next.
	nextAddressAfter = 250 * time.Millisecond
	maxAddresses     = 8
)

// absoluteResolver does not let the host's search domains turn a granted name into another.
type absoluteResolver struct{}

func (absoluteResolver) LookupNetIP(ctx context.Context, network, host string) ([]netip.Addr, error) {
	if strings.Contains(host, ".") {
		host += "."
	}
	// The C library does not look for a name with a final dot in /etc/hosts.
	return (&net.Resolver{PreferGo: true}).LookupNetIP(ctx, network, host)
}

// An origin is one link's pool of connections. It follows no redirect and uses no proxy.
type origin struct {
	link      *link
	transport *http.Transport
	// h2c is for a guest that speaks HTTP/2 to a plain destination, where nothing can be negotiated.
	h2c *http.Transport
	// bodies keeps no HTTP/1.1 connection.
	bodies *http.Transport
}

func newOrigin(l *link) *origin {
	o := &origin{link: l}
	g := l.grant.Load()
	o.transport = o.newTransport()
	o.transport.Protocols.SetHTTP1(true)
	o.transport.Protocols.SetHTTP2(true)
	o.transport.TLSClientConfig = &tls.Config{MinVersion: tls.VersionTLS12, RootCAs: g.roots}
	if g.Spec().GetCredential().GetAs() == asMTLS {
		o.transport.TLSClientConfig.GetClientCertificate = l.clientCertificate
	}
	o.bodies = o.transport.Clone()
	o.bodies.MaxIdleConnsPerHost = -1
	if g.Scheme() == policy.SchemeHTTP {
		o.h2c = o.newTransport()
		o.h2c.Protocols.SetUnencryptedHTTP2(true)
	}
	return o
}

func (o *origin) newTransport() *http.Transport {
	return &http.Transport{
		DialContext: func(_ context.Context, _, address string) (net.Conn, error) {
			host, _, _ := net.SplitHostPort(address)
			conn, why := o.dial(host)
			if why != nil {
				return nil, why
			}
			return conn, nil
		},
		Protocols:              &http.Protocols{},
		HTTP2:                  &http.HTTP2Config{MaxReadFrameSize: maxFrameBytes, MaxReceiveBufferPerStream: originStreamWindow},
		DisableCompression:     true,
		TLSHandshakeTimeout:    dialTimeout,
		IdleConnTimeout:        originIdleTimeout,
		MaxIdleConns:           maxIdleOrigins,
		MaxIdleConnsPerHost:    maxIdleOrigins,
		MaxResponseHeaderBytes: maxHeaderBytes,
	}
}

func (o *origin) roundTrip(r *http.Request, guestSpeaksH2 bool) (*http.Response, error) {
	if o.h2c != nil && guestSpeaksH2 {
		return o.h2c.RoundTrip(r)
	}
	if r.Body == nil {
		return o.transport.RoundTrip(r)
	}
	// An HTTP/1.1 server that answers without reading a body would read it as the next request, which
	// nobody checked. So a request with a body is the last on its connection. Request.Close would end
	// an HTTP/2 connection too, under the requests that share it.
	trace := &httptrace.ClientTrace{GotConn: func(got httptrace.GotConnInfo) {
		if secure, ok := got.Conn.(*tls.Conn); !ok || secure.ConnectionState().NegotiatedProtocol != "h2" {
			r.Header.Set("Connection", "close")
		}
	}}
	return o.bodies.RoundTrip(r.WithContext(httptrace.WithClientTrace(r.Context(), trace)))
}

// dial connects to one of the host's addresses that the destination allows.
func (o *origin) dial(host string) (*socket, *refusal) {
	l := o.link
	if why := l.stopped(); why != nil {
		return nil, why
	}
	release, why := l.proxy.origins.take(l.payer)
	if why != nil {
		return nil, why
	}
	conn, why := o.connect(host)
	if why != nil {
		release()
		return nil, why
	}
	s := &socket{Conn: rawtcp.Wrap(conn), release: release}
	if l.adopt(s) != nil {
		s.abort()
		return nil, l.stopped()
	}
	return s, nil
}

func (o *origin) connect(host string) (net.Conn, *refusal) {
	ctx, cancel := context.WithTimeout(o.link.ctx, dialTimeout)
	defer cancel()
	g := o.link.grant.Load()
	addresses, why := o.resolve(ctx, g, host)
	if why != nil {
		return nil, why
	}
	conn, err := dialFirst(ctx, addresses, g.Port())
	if err != nil {
		return nil, refuse(RuleOrigin, "cannot connect to %s", net.JoinHostPort(host, strconv.Itoa(int(g.Port())))).because(err)
	}
	return conn, nil
}

// resolve returns only addresses that passed the check. Those are what is dialled, never the name,
// so an answer that changes afterwards changes nothing.
func (o *origin) resolve(ctx context.Context, g *grant, host string) ([]netip.Addr, *refusal) {
	config := &o.link.proxy.config
	var found []netip.Addr
	literal, err := netip.ParseAddr(host)
	if err == nil {
		found = append(found, literal)
	} else if g.address.IsValid() {
		found = append(found, g.address)
	} else if fixed, ok := config.Hosts[host]; ok {
		found = fixed
	} else if found, err = config.Resolver.LookupNetIP(ctx, "ip", host); err != nil {
		return nil, refuse(RuleOrigin, "cannot resolve %s", host).because(err)
	}
	why := refuse(RuleOrigin, "%s has no address", host)
	var allowed []netip.Addr
	for _, address := range found {
		if denial := g.CheckAddress(address, slices.Concat(config.AlsoMetadata, g.metadata)); denial != nil {
			why = denied(denial)
			why.cause = host + " resolves to " + address.String()
		} else if len(allowed) < maxAddresses {
			allowed = append(allowed, address.Unmap())
		}
	}
	if len(allowed) == 0 {
		return nil, why
	}
	return allowed, nil
}

// dialFirst returns the first connection to succeed, so that a dead address costs little.
func dialFirst(ctx context.Context, addresses []netip.Addr, port uint16) (net.Conn, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	returned := make(chan struct{})
	defer close(returned)
	won, lost := make(chan net.Conn), make(chan error, len(addresses))
	try := func(address netip.Addr) {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", netip.AddrPortFrom(address, port).String())
		if err != nil {
			lost <- err
			return
		}
		select {
		case won <- conn:
		case <-returned:
			_ = conn.Close()
		}
	}
	var failures []error
	for started := 0; len(failures) < len(addresses); {
		var next <-chan time.Time
		if started < len(addresses) {
			go try(addresses[started])
			started, next = started+1, time.After(nextAddressAfter)
		}
		select {
		case conn := <-won:
			return conn, nil
		case err := <-lost:
			failures = append(failures, err)
		case <-next:
		}
	}
	return nil, errors.Join(failures...)
}
