// Package tripwire arms a node's sessions. It plants their canaries, shows each one's trip.Watch what
// the gate sees, and keeps a session that has tripped closed and frozen, with or without the servers
// and from one agent to the next.
package tripwire

import (
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/internal/policy"
	"github.com/bulkhead-fleet/bulkhead/internal/trip"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/egress"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/reconcile"
)

// denials are the gate's rules that say what a guest may not do. The rest are about load, or our own
// failures, and a gateway counts its refusals itself.
var denials = []string{egress.RuleHost, egress.RuleAddress, egress.RulePort, egress.RuleProtocol, egress.RuleIPv6}

// Service is a reconcile.Listener. It must come before the egress that it observes.
type Service struct {
	Reporter *trip.Reporter
	// AlsoMetadata counts as the clouds' metadata addresses do.
	AlsoMetadata []netip.Prefix
	Log          zerolog.Logger

	sessions sync.Map
}

// session is a reconcile.Holder and an egress.Observer.
type session struct {
	service *Service
	id      string
	watch   *trip.Watch
}

// Bind plants a new session's canary, and takes up the stops that are pending on an adopted one.
func (s *Service) Bind(bound reconcile.Bound) (reconcile.Follower, error) {
	assignment, file := bound.Run.GetAssignment(), pendingFileIn(bound.Dir)
	pending, err := file.load()
	if err != nil {
		return nil, err
	}
	pending = slices.DeleteFunc(pending, func(r *wire.TripReport) bool { return r.GetRound() < assignment.GetTrips()[r.GetTripwire()] })
	armed, spec := &session{service: s, id: assignment.GetSession()}, assignment.GetSpec()
	if canary := assignment.GetTripwires().GetCanary(); canary != nil && !bound.Adopted {
		// First, so that it replaces no variable of the session's own.
		bound.Run.Env = slices.Insert(bound.Run.Env, 0, canary.GetVariable()+"="+trip.Canary(armed.id))
	}
	subject := trip.Subject{Session: armed.id, Pool: spec.GetPool(), Node: assignment.GetPlacement().GetNode(), Traceparent: spec.GetTraceparent()}
	armed.watch = s.Reporter.Watch(subject, pending, func() {
		err := file.save(armed.watch.Pending)
		bound.Converge()
		if err != nil {
			s.Log.Error().Err(err).Str("session", armed.id).Msg("cannot record a trip; it is enforced, but a restart before it is reported would lose it")
		}
	})
	armed.Change(assignment, false)
	s.sessions.Store(armed.id, armed)
	return armed, nil
}

// Observer is an egress.Config.Observer, for a session that is bound.
func (s *Service) Observer(id string) egress.Observer {
	armed, _ := s.sessions.Load(id)
	return armed.(*session)
}

func (s *session) Change(assignment *wire.Assignment, open bool) (settle func()) {
	s.watch.Follow(assignment.GetTripwires(), assignment.GetTrips(), open)
	return nil
}

func (s *session) Holds(assignment *wire.Assignment) bool {
	return s.watch.Holds(assignment.GetTrips())
}

func (s *session) End() { s.service.sessions.Delete(s.id) }

func (s *session) LookedUp(name string) { s.watch.LookedUp(time.Now(), name) }

func (s *session) Sending(bytes int) { s.watch.Sent(time.Now(), bytes) }

func (s *session) Refused(r egress.Refusal) {
	now := time.Now()
	switch {
	case r.Dropped > 0: // Packets came too fast to be read.
		s.watch.Denied(now, r.Dropped)
		return
	case r.Destination != "" || !slices.Contains(denials, r.Rule):
		return
	case policy.ReachesMetadata(r.Address, s.service.AlsoMetadata):
		s.watch.ProbedMetadata(now, r.Address.String())
	case r.Host == "" && r.Address.IsValid() && !r.Address.IsMulticast():
		s.watch.Probed(now, netip.AddrPortFrom(r.Address, r.Port))
	}
	s.watch.Denied(now, 1)
}
