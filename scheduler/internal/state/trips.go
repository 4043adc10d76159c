package state

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// TripIsNews reports whether a trip is the reporter's to tell and, if it is a stop, has yet to be taken.
// A node speaks only for its own sessions. They may have ended: to exit quickly hides nothing.
func (s *State) TripIsNews(reporter string, report *wire.TripReport) bool {
	session := s.sessions[report.GetSession()]
	if session == nil || session.Pool == nil || !slices.Contains(fleet.TripwireNames(), report.GetTripwire()) {
		return false
	}
	if report.GetStopped() && (report.GetRound() < session.trips[report.GetTripwire()] || report.GetRound() == math.MaxUint32) {
		return false
	}
	if node := s.nodes[reporter]; node != nil {
		return !node.Revoked && session.Placement.Node == reporter
	}
	return slices.ContainsFunc(s.Gateways(), func(gateway *wire.GatewayRecord) bool {
		return GatewayKey(gateway.GetName()) == reporter && !gateway.GetRevoked() && !gateway.GetSuspended()
	})
}

// DescribeTrip returns a trip that is news as the operator is told of it, if it is only logged.
func (s *State) DescribeTrip(reporter string, report *wire.TripReport, now time.Time) *pb.Trip {
	session := s.sessions[report.GetSession()]
	return &pb.Trip{
		Id: "t-" + report.GetId(), Time: timestamp(now.UnixNano()), Tripwire: report.GetTripwire(), Action: api.ActionLog, Reason: report.GetReason(),
		Session: session.ID, Pool: session.Spec.GetPool(), Node: session.Placement.Node, SeenBy: reporter,
		Traceparent: session.Spec.GetTraceparent(), Drill: session.Spec.GetDrill(),
	}
}

// takeTrips raises each count in the same entry that places the hold, so that whoever learns of the one has the other.
func (s *State) takeTrips(command *wire.TakeTrips) (taken []*pb.Trip) {
	for _, report := range command.GetTrips() {
		if !report.GetStopped() || !s.TripIsNews(command.GetReporter(), report) {
			continue
		}
		session := s.sessions[report.GetSession()]
		settings := s.tripwiresOf(session.Spec.GetPool())
		fresh := s.isFreshlyTripped(session, settings)
		counts := map[string]uint32{}
		maps.Copy(counts, session.trips) // Snapshots and streams may have the old map.
		counts[report.GetTripwire()] = report.GetRound() + 1
		s.preserve(session)
		session.trips = counts
		s.touchSession(session)

		// The pool decides how hard the stop is. If it has since gone back to logging, the stop still stands.
		setting, trip := fleet.TripwireOf(settings, report.GetTripwire()), s.DescribeTrip(command.GetReporter(), report, time.Unix(0, s.now))
		if trip.Action = api.ActionPause; setting.Stops() {
			trip.Action = setting.Action
		}
		s.holdForTrip(trip, fleet.Scope{Kind: api.ScopeSession, Name: session.ID}, report.GetId(), command)
		taken = append(taken, trip)

		if setting.Stops() && fresh && s.completesCount(session, settings) {
			id, wide := report.GetId()+"p", proto.CloneOf(trip)
			wide.Id, wide.Tripwire, wide.Action = "t-"+id, api.TripwirePool, api.ActionPause
			wide.Reason = fmt.Sprintf("within %s, tripwires stopped %d of its sessions", settings.GetPausePoolWithin().AsDuration(), settings.GetPausePoolAfter())
			s.holdForTrip(wide, fleet.Scope{Kind: api.ScopePool, Name: wide.GetPool()}, id, command)
			taken = append(taken, wide)
		}
	}
	return taken
}

func (s *State) holdForTrip(trip *pb.Trip, scope fleet.Scope, id string, command *wire.TakeTrips) {
	who := "tripwire " + trip.GetTripwire()
	result := s.applyAddHold(&wire.AddHold{
		Hold:   &pb.Hold{Id: "h-" + id, Scope: scope.Proto(), Action: trip.GetAction(), Kind: api.HoldTripwire, Who: who, Reason: trip.GetReason()},
		Ticket: &wire.Ticket{Receipt: "r-" + id, Kind: api.HoldTripwire, Who: who, Reason: trip.GetReason(), Margin: command.GetMargin()},
	})
	trip.Receipt = result.Receipt.GetHead().GetId()
}

// isFreshlyTripped reports whether a stop now would count toward the pool's pause. A hostile node must
// not be able to pause a pool again and again with sessions that are stopped already, or long over.
func (s *State) isFreshlyTripped(session *Session, settings *pb.Tripwires) bool {
	if session.Ended() {
		return len(session.trips) == 0 && time.Duration(s.now-session.ended) < settings.GetPausePoolWithin().AsDuration()
	}
	return !s.heldByTripwire(fleet.Scope{Kind: api.ScopeSession, Name: session.ID})
}

func (s *State) heldByTripwire(scope fleet.Scope) bool {
	return slices.ContainsFunc(s.holds[scope], func(record *wire.HoldRecord) bool { return record.GetHold().GetKind() == api.HoldTripwire })
}

// completesCount counts a stopped session toward its pool's pause. The count begins anew once that is lifted.
func (s *State) completesCount(session *Session, settings *pb.Tripwires) bool {
	pool := session.Spec.GetPool()
	if settings.GetPausePoolAfter() == 0 || session.Spec.GetDrill() || s.heldByTripwire(fleet.Scope{Kind: api.ScopePool, Name: pool}) {
		return false
	}
	counted := slices.DeleteFunc(slices.Clone(s.poolTrips[pool].GetSessions()), func(earlier *wire.TrippedSession) bool {
		return earlier.GetSession() == session.ID || time.Duration(s.now-earlier.GetUnixNano()) >= settings.GetPausePoolWithin().AsDuration()
	})
	counted = append(counted, &wire.TrippedSession{Session: session.ID, UnixNano: s.now})
	if len(counted) >= int(settings.GetPausePoolAfter()) {
		delete(s.poolTrips, pool)
		return true
	}
	s.poolTrips[pool] = &wire.PoolTrips{Pool: pool, Sessions: counted}
	return false
}

func (s *State) tripwiresOf(name string) *pb.Tripwires {
	if pool := s.fleet.Pools[name]; pool != nil {
		return pool.Spec.GetTripwires()
	}
	return nil
}

// dropPoolTrips forgets the counts of pools that are gone, or count no more.
func (s *State) dropPoolTrips() {
	maps.DeleteFunc(s.poolTrips, func(pool string, _ *wire.PoolTrips) bool { return s.tripwiresOf(pool).GetPausePoolAfter() == 0 })
}
