package proxy

import (
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/internal/crashpoint"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/policy"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// A grant is what one session may do at one destination, as of one update. It never changes.
type grant struct {
	*destination
	session *wire.EgressSession
	tools   []string
	// supervised says that only reads go ahead without a person's approval.
	supervised bool
}

func (g *grant) subject() policy.Subject {
	return policy.Subject{User: g.session.GetUser(), Params: g.session.GetParams(), Tools: g.tools, Now: time.Now()}
}

func (g *grant) expired() *refusal {
	if expires := g.Spec().GetExpires(); expires != nil && !time.Now().Before(expires.AsTime()) {
		return refuse(policy.RuleExpired, "destination %s expired at %s; ask its owner, %s, to extend it",
			g.Spec().GetName(), expires.AsTime().Format(time.RFC3339), g.Spec().GetOwner())
	}
	return nil
}

// sameOrigin reports whether connections that were made under one grant are good under the other.
func (g *grant) sameOrigin(other *grant) bool {
	a, b := g.Spec(), other.Spec()
	return a.GetUrl() == b.GetUrl() && a.GetCa() == b.GetCa() &&
		slices.Equal(a.GetPrivateRanges(), b.GetPrivateRanges()) && proto.Equal(a.GetCredential(), b.GetCredential())
}

// grant returns what the session may now do at a destination.
func (s *state) grant(session *session, name string) (*grant, *refusal) {
	if s.holds(session) && !crashpoint.Removed("gateway-holds") {
		return nil, refuseHeld()
	}
	pool := session.spec.GetPool()
	g := &grant{s.destinations[[2]string{session.tenant, name}], session.spec, s.tools[pool][name], s.supervised[pool]}
	if decoy, ok := session.decoys[name]; ok {
		g.destination, g.tools = decoy.destination, decoy.tools
	}
	if g.destination == nil || len(g.tools) == 0 {
		return nil, refuse(ruleGrant, "pool %s is not granted destination %s", pool, name)
	}
	return g, g.expired()
}

func refuseHeld() *refusal { return refuse(ruleHeld, "this session is paused or revoked") }

// Extend lets the proxy forward until a time on host.Uptime's clock.
func (p *Proxy) Extend(until time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.leaseEnd.Store(int64(until))
	p.state.lapsed = false
}

func (p *Proxy) checkLease() *refusal {
	if host.Uptime() >= time.Duration(p.leaseEnd.Load()) {
		return refuse(ruleLease, "the gateway is out of touch with the servers, so it forwards nothing; try again")
	}
	return nil
}

// sweep cuts what time has ended. Every write checks the time for itself; this is for quiet streams.
func (p *Proxy) sweep() {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := &p.state
	lapsed := p.checkLease() != nil
	if (lapsed && !s.lapsed) || (!s.nextExpiry.IsZero() && !time.Now().Before(s.nextExpiry)) {
		p.reviewAll()
	}
	s.lapsed = lapsed
}

func (p *Proxy) reviewAll() {
	s, now := &p.state, time.Now()
	s.nextExpiry = time.Time{}
	for _, d := range s.destinations {
		if expires := d.Spec().GetExpires().AsTime(); expires.After(now) && (s.nextExpiry.IsZero() || expires.Before(s.nextExpiry)) {
			s.nextExpiry = expires
		}
	}
	for _, session := range s.sessions {
		p.review(session)
	}
}

// review brings a session's links up to date, and cuts those that would not be allowed now.
func (p *Proxy) review(session *session) {
	if session == nil {
		return
	}
	p.state.rearm(session)
	for name, l := range session.links {
		g, why := p.state.grant(session, name)
		if why == nil {
			why = p.checkLease()
		}
		if why == nil {
			why = l.regrant(g)
		}
		if why != nil {
			l.cut(why)
			delete(session.links, name)
		}
	}
}
