package proxy

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/spiffe/go-spiffe/v2/svid/x509svid"

	"github.com/bulkhead-fleet/bulkhead/identity"
	"github.com/bulkhead-fleet/bulkhead/internal/policy"
	"github.com/bulkhead-fleet/bulkhead/internal/trip"
	"github.com/bulkhead-fleet/bulkhead/internal/tunnel"
)

// A visit is one connection from a node, which stands for one connection of a guest.
type visit struct {
	proxy  *Proxy
	socket *socket
	conn   *tunnel.Conn
	target tunnel.Request
	id     identity.ID
	payer  payer
	// event holds what all of the visit's events have in common.
	event Event
	// watch is set once the session is known.
	watch *trip.Watch

	// A tunnel that reaches the HTTP server has one of these. A refused one is there to explain itself.
	link    *link
	refusal *refusal
	// serverName is what the guest's TLS asked for, if anything.
	serverName string
	// used is called when a request comes.
	used func()
	// idleness is nil unless the tunnel was admitted for HTTP.
	idleness *idleness
}

func (p *Proxy) serveNode(ctx context.Context, conn net.Conn, config *tls.Config) {
	peer, _, _ := net.SplitHostPort(conn.RemoteAddr().String())
	v := &visit{proxy: p, socket: &socket{Conn: conn}, payer: payer{node: peer}, event: Event{Peer: peer}, used: func() {}}
	defer v.socket.Close()
	defer context.AfterFunc(ctx, v.socket.abort)()

	if !v.greet(config) {
		return
	}
	release, why := p.tunnels.take(v.payer)
	if why != nil {
		v.refuse(why)
		return
	}
	defer release()

	end, why := v.admit(ctx)
	if why != nil {
		if v.canExplain(why) {
			v.explain(ctx, why)
		} else {
			v.refuse(why)
		}
		return
	}
	defer end()
	defer v.used()
	if v.link.grant.Load().Scheme() == policy.SchemeTCP {
		v.used()
		v.splice()
	} else if v.conn.AdmitHTTP() == nil {
		v.idleness = &idleness{conn: v.conn}
		v.serveHTTP(ctx)
	}
}

// greet learns who is calling, and for where. If it cannot, it says so and returns false.
func (v *visit) greet(config *tls.Config) bool {
	p := v.proxy
	release, why := p.handshakes.take(v.payer)
	if why != nil {
		p.events.record(v.event.refused(why))
		return false
	}
	defer release()

	_ = v.socket.SetDeadline(time.Now().Add(p.config.Limits.Handshake))
	secure := tls.Server(v.socket, config)
	if err := secure.Handshake(); err != nil {
		if !errors.Is(err, io.EOF) { // That is how a port is probed.
			p.events.record(v.event.refused(refuse(ruleIdentity, "the TLS handshake failed").because(err)))
		}
		return false
	}
	var err error
	if v.conn, v.target, err = tunnel.Accept(secure); err == nil {
		v.target.Host, err = policy.NormalizeHost(v.target.Host)
	}
	if err != nil {
		v.refuse(refuse(ruleTunnel, "the request is malformed: %v", err))
		return false
	}
	v.event.Host, v.event.Port = v.target.Host, v.target.Port
	if why := v.identify(secure.ConnectionState().PeerCertificates); why != nil {
		v.refuse(why)
		return false
	}
	_ = v.socket.SetDeadline(time.Time{})
	return true
}

func (p *Proxy) checkAvailable() *refusal {
	if p.draining.Load() {
		return refuse(ruleDraining, "the gateway is draining; try again")
	}
	return p.checkLease()
}

func (v *visit) identify(chain []*x509.Certificate) *refusal {
	p := v.proxy
	// Without a lease, the roots may be out of date too.
	if why := p.checkAvailable(); why != nil {
		return why
	}
	p.mu.RLock()
	bundle := p.state.bundle
	p.mu.RUnlock()

	claimed, err := x509svid.IDFromCert(chain[0])
	if err == nil {
		v.id, err = identity.ParseID(claimed.String())
	}
	if err == nil {
		v.id, err = identity.VerifyX509(chain, bundle, v.id.Tenant(), v.id.Destination())
	}
	if err != nil {
		return refuse(ruleIdentity, "the certificate is not a session's current SVID for a destination: %v", err)
	}
	v.payer.session = v.id.Session()
	v.event.Session, v.event.Pool, v.event.Destination = v.id.Session(), v.id.Tenant()+"/"+v.id.Pool(), v.id.Destination()
	return nil
}

// admit joins the tunnel to its link. A node may hear of a session, a grant or a resume before the
// gateway does, so those refusals wait a little for better news.
func (v *visit) admit(ctx context.Context) (end func(), _ *refusal) {
	p := v.proxy
	ctx, cancel := context.WithTimeout(ctx, p.config.Limits.CatchUp)
	defer cancel()
	for {
		p.mu.Lock()
		end, why := v.join()
		changed := p.state.changed
		p.mu.Unlock()
		if why == nil || !slices.Contains([]string{ruleSession, ruleHeld, ruleGrant}, why.rule) {
			return end, why
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return nil, why
		}
	}
}

// join needs the proxy's lock held for writing.
func (v *visit) join() (end func(), _ *refusal) {
	p := v.proxy
	if why := p.checkAvailable(); why != nil {
		return nil, why
	}
	session := p.state.sessions[v.id.Session()]
	if session == nil || session.spec.GetPool() != v.event.Pool {
		return nil, refuse(ruleSession, "this session has ended, or the gateway has not heard of it")
	}
	v.event.User, v.event.Node, v.event.Traceparent = session.spec.GetUser(), session.spec.GetNode(), session.spec.GetTraceparent()
	v.watch = p.watchOf(session)
	g, why := p.state.grant(session, v.id.Destination())
	if why != nil {
		return nil, why
	}
	l := p.linkFor(session, g, v.payer)
	if end, why = l.begin(v.allowed); why != nil {
		return nil, why
	}
	_ = l.adopt(v.socket) // Links are cut under the proxy's lock.
	v.link = l
	p.unused.Add(1)
	v.used = sync.OnceFunc(func() { p.unused.Add(-1) })
	return end, nil
}

func (v *visit) allowed(g *grant) *refusal {
	if denial := g.CheckConnect(g.subject(), v.target.Host, v.target.Port); denial != nil {
		return denied(denial)
	}
	if g.supervised && g.Scheme() == policy.SchemeTCP {
		return refuseUnread("uninspected TCP")
	}
	if (v.target.Leaf != nil) != (g.Scheme() == policy.SchemeHTTPS) {
		return refuse(ruleTunnel, "destination %s is %s, and a node sends a leaf for https and nothing else", v.id.Destination(), g.Scheme())
	}
	return nil
}

func (v *visit) refuse(why *refusal) {
	v.record(v.event.refused(why))
	_ = v.conn.Refuse(&tunnel.Refusal{Rule: why.rule, Message: why.message, TryAnother: why.tryAnother()})
}

// canExplain reports whether the guest is known to speak HTTP, and no other gateway would say yes.
func (v *visit) canExplain(why *refusal) bool {
	v.proxy.mu.RLock()
	defer v.proxy.mu.RUnlock()
	d := v.proxy.state.destinations[[2]string{v.id.Tenant(), v.id.Destination()}]
	return !why.tryAnother() && (v.target.Leaf != nil || (d != nil && d.Scheme() == policy.SchemeHTTP))
}

// explain refuses the tunnel, and then answers the guest's request with the reason.
func (v *visit) explain(ctx context.Context, why *refusal) {
	defer time.AfterFunc(v.proxy.config.Limits.Head, v.socket.abort).Stop()
	v.refusal = why
	v.record(v.event.refused(why))
	if v.conn.Refuse(&tunnel.Refusal{Rule: why.rule, Message: why.message, Explainer: v.conn}) == nil {
		v.serveHTTP(ctx)
	}
}
