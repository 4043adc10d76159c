package egress

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/tunnel"
)

const (
	maxConnections = 256
	// identityTimeout is how long a guest waits for the servers to sign.
	identityTimeout = 10 * time.Second
)

// forward does not wait for the connection to end.
func (s *session) forward(guest *net.TCPConn, host string, port uint16) {
	f := &flow{guest: guest, observer: s.recorder.observer}
	refuse := func(rule, message string) {
		s.recorder.record(Refusal{Rule: rule, Protocol: "tcp", Host: host, Port: port, Destination: f.grant.destination, Message: message})
	}
	if rule, message := s.admit(f, host, port); rule != "" {
		reset(guest)
		refuse(rule, message)
		return
	}
	s.tasks.Go(func() {
		defer s.release(f)
		far, refusal := s.openTunnel(f, tunnel.Request{Host: host, Port: port})
		if refusal != nil && f.ctx.Err() == nil {
			refuse(refusal.Rule, refusal.Message)
			far = refusal.Explainer
		}
		if far == nil {
			f.cut()
			return
		}
		if refusal == nil {
			s.recorder.trail.connected(host, port, f.grant.destination)
		}
		f.tunnel.Store(far.(*tunnel.Conn))
		f.carry(far, func() { s.stopWaiting(f) })
	})
}

func (s *session) admit(f *flow, host string, port uint16) (rule, message string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var granted bool
	switch f.grant, granted = s.grants.find(host, port); {
	case !granted:
		return RuleHost, errNotGranted.Error()
	case !s.open:
		return RuleClosed, "the session is held, or its node has no lease"
	case len(s.flows) >= maxConnections:
		return RuleLimit, fmt.Sprintf("the session has %d connections open", maxConnections)
	}
	f.ctx, f.cancel = context.WithCancel(s.lifetime)
	s.flows[f], s.waiting[f] = true, true
	s.service.flows.Add(1)
	return "", ""
}

func (s *session) release(f *flow) {
	f.cancel()
	s.stopWaiting(f)
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.flows, f)
	s.service.flows.Add(-1)
}

// openTunnel tries each gateway once, until one takes the tunnel or refuses it for all of them.
func (s *session) openTunnel(f *flow, request tunnel.Request) (net.Conn, *tunnel.Refusal) {
	candidates := s.service.gateways.inTurn(time.Now())
	if len(candidates) == 0 {
		return nil, &tunnel.Refusal{Rule: RuleNoGateway, Message: "no gateway is in touch with the servers; see `bulkhead gateway list`"}
	}
	signing, cancel := context.WithTimeout(f.ctx, identityTimeout)
	defer cancel()
	svid, err := s.service.Identities.X509(signing, s.id, f.grant.destination)
	if err == nil && f.grant.inspected {
		request.Leaf, err = s.ca.Leaf(request.Host)
	}
	if err != nil {
		return nil, &tunnel.Refusal{Rule: RuleIdentity, Message: err.Error()}
	}

	var failure error
	for _, gateway := range candidates {
		far, err := gateway.open(f, s.service.Root, svid, request)
		if err == nil {
			return far, nil
		}
		if refusal, ok := errors.AsType[*tunnel.Refusal](err); ok && !refusal.TryAnother {
			return nil, refusal
		}
		failure = fmt.Errorf("no gateway took it; the last to be tried was %s: %w", gateway.Name, err)
		if f.ctx.Err() != nil {
			break
		}
		s.service.gateways.shun(gateway, time.Now())
	}
	return nil, &tunnel.Refusal{Rule: RuleNoGateway, Message: failure.Error()}
}
