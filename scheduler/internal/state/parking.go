package state

import (
	"cmp"
	"maps"
	"slices"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// parking is how a session stands with its cores. Its node alone decides when it parks, and when it
// wants to wake; the servers decide which cores it then gets.
type parking struct {
	// wakes numbers its turns on cores, so that a late word of an earlier one frees nothing.
	wakes uint64
	// since is zero unless it is parked.
	since int64
	// wakeSequence is its place among those that wait for cores, or zero.
	wakeSequence uint64
}

// Parked reports whether the session is on a node and has no cores there.
func (s *Session) Parked() bool { return s.onNode() && len(s.Placement.CPUs) == 0 }

// Waking reports whether the session is parked and wants cores.
func (s *Session) Waking() bool { return s.parking.wakeSequence != 0 }

// mayRunAgain is false once an order has left the session no time to finish in.
func (s *Session) mayRunAgain() bool {
	order := s.Termination
	return order == nil || !order.GetRevoke() && !order.GetWithoutThaw() && order.GetGrace().AsDuration() > 0
}

// MayWake reports whether the session wants cores, and no hold keeps it from them.
func (s *State) MayWake(session *Session) bool { return session.Waking() && !s.Held(session) }

// Waking returns the sessions that may wake, those that have waited longest first.
func (s *State) Waking() []*Session {
	waking := slices.DeleteFunc(slices.Collect(maps.Values(s.waking)), s.Held)
	slices.SortFunc(waking, func(a, b *Session) int { return cmp.Compare(a.parking.wakeSequence, b.parking.wakeSequence) })
	return waking
}

func (n *Node) countParked() (parked int) {
	for _, session := range n.sessions {
		if session.Parked() {
			parked++
		}
	}
	return parked
}

func (s *Session) hasParkingNews(status *wire.SessionStatus) bool {
	word := status.GetParked()
	if word == nil || word.GetWakes() != s.parking.wakes || s.Ended() || !s.Pool.Parks(s.Spec) || !s.Started() && !status.GetStarted() {
		return false
	}
	return !s.Parked() || word.GetWake() && !s.Waking() && s.mayRunAgain()
}

func (s *State) reportParked(session *Session, word *wire.Parked) {
	if !session.Parked() {
		s.parkSession(session)
	}
	if word.GetWake() {
		s.askWake(session)
	}
	s.wakeToStop(session)
	s.touchSession(session)
}

func (s *State) parkSession(session *Session) {
	s.witnessCores(session, "park")
	s.placer.Park(session.ID)
	session.Placement.CPUs, session.parking.since = nil, s.now
}

func (s *State) askWake(session *Session) {
	if session.Parked() && !session.Waking() && session.mayRunAgain() {
		session.parking.wakeSequence, s.waking[session.ID] = s.nextSequence(), session
	}
}

func (s *State) cancelWake(session *Session) {
	session.parking.wakeSequence = 0
	delete(s.waking, session.ID)
}

// wakeToStop lets a parked session use its grace, if it has any.
func (s *State) wakeToStop(session *Session) {
	switch {
	case !session.mayRunAgain():
		s.cancelWake(session)
	case session.Termination != nil:
		s.askWake(session)
	}
}

// wakeSession takes no heed of a drain, under which sessions run to their end.
func (s *State) wakeSession(planned *wire.PlacedSession) bool {
	session, place := s.sessions[planned.GetSession()], planned.GetPlacement().Decode()
	if session == nil || !s.MayWake(session) || place.Node != session.Placement.Node || s.placer.Wake(session.ID, place.CPUs) != nil {
		return false
	}
	s.preserve(session)
	s.cancelWake(session)
	session.Placement.CPUs, session.parking = place.CPUs, parking{wakes: session.parking.wakes + 1}
	s.touchSession(session)
	s.witnessCores(session, "wake")
	return true
}
