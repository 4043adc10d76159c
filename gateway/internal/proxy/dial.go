package proxy

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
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

// An originConn is ready for HTTP.
type originConn struct {
	// Conn is a *tls.Conn, unless the destination is plain.
	net.Conn
	tcp *rawtcp.Conn
}

func negotiatedH2(conn net.Conn) bool {
	secure, ok := conn.(*tls.Conn)
	return ok && secure.ConnectionState().NegotiatedProtocol == "h2"
}

// open dials a host, and offers it those versions of HTTP if the destination has TLS.
func (o *origin) open(ctx context.Context, host string, versions ...string) (*originConn, error) {
	s, why := o.dial(ctx, host)
	if why != nil {
		return nil, why
	}
	conn, g := &originConn{Conn: s, tcp: s.Conn.(*rawtcp.Conn)}, o.link.grant.Load()
	if g.Scheme() == policy.SchemeHTTP {
		return conn, nil
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12, RootCAs: g.roots, ServerName: host, NextProtos: versions}
	if g.Spec().GetCredential().GetAs() == asMTLS {
		config.GetClientCertificate = o.link.clientCertificate
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	secure := tls.Client(s, config)
	if err := secure.HandshakeContext(ctx); err != nil {
		_ = s.Close()
		return nil, err
	}
	conn.Conn = secure
	return conn, nil
}

// dial connects to one of the host's addresses that the destination allows.
func (o *origin) dial(ctx context.Context, host string) (*socket, *refusal) {
	l := o.link
	if why := l.stopped(); why != nil {
		return nil, why
	}
	release, why := l.proxy.origins.take(l.payer)
	if why != nil {
		return nil, why
	}
	conn, why := o.connect(ctx, host)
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

func (o *origin) connect(ctx context.Context, host string) (net.Conn, *refusal) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	g := o.link.grant.Load()
	addresses, why := o.resolve(ctx, g, host)
	if why != nil {
		return nil, why
	}
	conn, err := dialFirst(ctx, addresses, g.Port())
	if err != nil {
		return nil, refuse(ruleOrigin, "cannot connect to %s", net.JoinHostPort(host, strconv.Itoa(int(g.Port())))).because(err)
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
		return nil, refuse(ruleOrigin, "cannot resolve %s", host).because(err)
	}
	why := refuse(ruleOrigin, "%s has no address", host)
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
