package proxy

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
)

// A link is all that one session has open towards one destination: the tunnels from its guest, and
// its connections to the origin, which no other link uses. Once cut it stays so.
type link struct {
	proxy   *Proxy
	session *session
	payer   payer
	// ctx ends when the link is cut, with the refusal as its cause.
	ctx    context.Context
	cancel context.CancelCauseFunc
	grant  atomic.Pointer[grant]
	origin *origin
	tokens *tokens
	tally  *tally
	// prepared is the credential that was last made from a secret.
	prepared atomic.Pointer[preparedSecret]

	mu      sync.Mutex
	sockets map[*socket]struct{}
	uses    map[*use]struct{}
}

// A use is an open tunnel or request. It says whether it is allowed under a grant.
type use func(*grant) *refusal

// linkFor needs p.mu held for writing.
func (p *Proxy) linkFor(session *session, g *grant, who payer) *link {
	name := g.Spec().GetName()
	if l := session.links[name]; l != nil {
		return l
	}
	if session.links == nil {
		session.links, session.tokens = map[string]*link{}, map[string]*tokens{}
	}
	if session.tokens[name] == nil {
		session.tokens[name] = &tokens{}
	}
	l := &link{proxy: p, session: session, payer: who, tokens: session.tokens[name], sockets: map[*socket]struct{}{}, uses: map[*use]struct{}{}}
	l.ctx, l.cancel = context.WithCancelCause(context.Background())
	l.grant.Store(g)
	l.tally = &tally{due: &p.dueTallies, session: session.spec.GetId(), pool: session.spec.GetPool(), destination: name}
	l.origin = newOrigin(l)
	session.links[name] = l
	return l
}

// stopped says why the link may forward nothing at this instant, if so.
func (l *link) stopped() *refusal {
	if why, cut := errors.AsType[*refusal](context.Cause(l.ctx)); cut {
		return why
	}
	if why := l.proxy.checkLease(); why != nil {
		return why
	}
	return l.grant.Load().expired()
}

// begin checks a use, and has it checked again whenever the grant changes, until end is called.
// The caller holds the proxy's lock, so that no update comes between the two.
func (l *link) begin(u use) (end func(), _ *refusal) {
	if why := l.stopped(); why != nil {
		return nil, why
	}
	if why := u(l.grant.Load()); why != nil {
		return nil, why
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.uses[&u] = struct{}{}
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.uses, &u)
	}, nil
}

// regrant moves the link to a new grant, unless something that it has open is not allowed there.
func (l *link) regrant(next *grant) *refusal {
	now := l.grant.Load()
	if next.destination == now.destination && next.session == now.session && slices.Equal(next.tools, now.tools) && next.supervised == now.supervised {
		return nil
	}
	if !next.sameOrigin(now) {
		return refuse(ruleGrant, "destination %s has changed; connect again", next.Spec().GetName())
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for u := range l.uses {
		if why := (*u)(next); why != nil {
			return why
		}
	}
	l.grant.Store(next)
	return nil
}

// adopt makes a socket the link's, unless the link has been cut.
func (l *link) adopt(s *socket) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := context.Cause(l.ctx); err != nil {
		return err
	}
	s.link.Store(l)
	l.sockets[s] = struct{}{}
	return nil
}

func (l *link) forget(s *socket) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.sockets, s)
}

// cut returns once every socket of the link is closed.
func (l *link) cut(why *refusal) {
	l.mu.Lock()
	sockets := slices.Collect(maps.Keys(l.sockets))
	// Whatever notices the end of ctx closes its sockets in the ordinary way, which must not flush them.
	for _, s := range sockets {
		s.discardOnClose()
	}
	l.cancel(why)
	l.mu.Unlock()
	for _, s := range sockets {
		_ = s.Close()
	}
}
