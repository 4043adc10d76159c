package proxy

import (
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/policy"
	"github.com/bulkhead-fleet/bulkhead/internal/trip"
)

// denials are the rules that say what a guest may not do. The rest are about load, holds, origins or our own failures.
var denials = []string{
	policy.RuleHost, policy.RuleExpired, policy.RuleTool, policy.RuleSpelling, policy.RuleHeader, policy.RuleParam, policy.RuleQuery,
	policy.RuleUser, policy.RuleUpgrade, policy.RuleSize, policy.RuleAddress, policy.RuleMetadata,
}

// watchOf arms a session when it first calls. It needs the proxy's lock held for writing.
func (p *Proxy) watchOf(s *session) *trip.Watch {
	if s.watch == nil {
		subject := trip.Subject{Session: s.spec.GetId(), Pool: s.spec.GetPool(), Node: s.spec.GetNode(), Traceparent: s.spec.GetTraceparent()}
		s.watch = p.config.Trips.Watch(subject, nil, func() {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.review(s)
		})
		p.state.rearm(s)
	}
	return s.watch
}

func (s *state) rearm(session *session) {
	if session.watch != nil {
		session.watch.Follow(s.tripwires[session.spec.GetPool()], session.spec.GetTrips(), !s.holds(session))
	}
}

// tripped reports whether this gateway has stopped the session, and has yet to see the servers' hold.
func (s *session) tripped() bool { return s.watch != nil && s.watch.Holds(s.spec.GetTrips()) }

// record shows the session's tripwires a refusal, whether or not the log has room for it.
func (v *visit) record(e Event) {
	if now := time.Now(); v.watch != nil && e.Kind == KindRefusal && slices.Contains(denials, e.Rule) {
		if e.Rule == policy.RuleMetadata {
			v.watch.ProbedMetadata(now, e.Host)
		}
		v.watch.Denied(now, 1)
	}
	v.proxy.events.record(e)
}

// checkHead looks for the canary in a request's line and headers, even if the request is to be refused.
func (v *visit) checkHead(r *http.Request) *refusal {
	if v.watch == nil {
		return nil
	}
	scan := v.watch.Scanner("a request to " + v.target.Host)
	if scan != nil && scan(time.Now(), fmt.Append(nil, r.Method, r.Host, r.RequestURI, r.Header)) {
		return refuseHeld()
	}
	return nil
}

// scanner is for the meter of what an admitted tunnel sends.
func (v *visit) scanner() func(time.Time, []byte) bool {
	return v.watch.Scanner("what it sent to " + v.target.Host)
}
