package state

import (
	"maps"
	"slices"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// A supervision has the form of a hold, and like one it outlives its pool. It is kept apart from the
// holds, since it freezes nothing and no resume lifts it. A pool has at most one of each kind.

// Supervised reports whether a pool's execs and writes wait for approval.
func (s *State) Supervised(pool string) bool { return len(s.supervisions[pool]) > 0 }

// supervisionsOf returns a pool's supervisions, oldest first.
func (s *State) supervisionsOf(pool string) (holds []*pb.Hold) {
	for _, record := range s.supervisions[pool] {
		holds = append(holds, record.GetHold())
	}
	return holds
}

// Supervisions returns those of every pool, oldest first.
func (s *State) Supervisions() []*wire.HoldRecord {
	all := slices.Concat(slices.Collect(maps.Values(s.supervisions))...)
	slices.SortFunc(all, byAge)
	return all
}

// HoldsAndSupervisions returns both together, oldest first.
func (s *State) HoldsAndSupervisions() []*wire.HoldRecord {
	all := append(s.Holds(), s.Supervisions()...)
	slices.SortFunc(all, byAge)
	return all
}

// CheckUnsupervised refuses a session of a supervised pool something that no approval could cover.
func (s *State) CheckUnsupervised(session *Session, action, instead string) error {
	if pool := session.Spec.GetPool(); s.Supervised(pool) {
		return transport.Refuse(connect.CodePermissionDenied, &pb.Refusal{Reason: api.RefusalSupervised},
			"cannot %s session %s while pool %s is supervised; %s", action, session.ID, pool, instead)
	}
	return nil
}

func (s *State) supervisionsOver(session *Session) []*wire.HoldRecord {
	if session.Ended() {
		return nil
	}
	return s.supervisions[session.Spec.GetPool()]
}

// supervisionsIn returns those over a session or a pool, and none for a wider scope.
func (s *State) supervisionsIn(scope fleet.Scope) []*pb.Hold {
	if session := s.sessions[scope.Name]; scope.Kind == api.ScopeSession && !session.Ended() {
		return s.supervisionsOf(session.Spec.GetPool())
	}
	if scope.Kind == api.ScopePool {
		return s.supervisionsOf(scope.Name)
	}
	return nil
}

func (s *State) keepSupervision(record *wire.HoldRecord) {
	pool := record.GetHold().GetScope().GetName()
	s.supervisions[pool] = append(s.supervisions[pool], record)
}

// CheckSupervisable refuses any scope but a pool. One that is gone passes, if it has a supervision left to lift.
func (s *State) CheckSupervisable(scope fleet.Scope) error {
	if scope.Kind != api.ScopePool {
		return transport.Errorf(connect.CodeInvalidArgument, "only a pool can be supervised; give a scope of kind %q", api.ScopePool)
	}
	if s.Supervised(scope.Name) {
		return nil
	}
	return s.checkScope(scope)
}

func (s *State) supervise(command *wire.AddHold) Result {
	hold := command.GetHold()
	return s.changeSupervision(command.GetTicket(), api.ActionSupervise, hold.GetScope(), func(pool string, stop *Stop) {
		standing := s.supervisionsOf(pool)
		if i := slices.IndexFunc(standing, func(other *pb.Hold) bool { return other.GetKind() == hold.GetKind() }); i >= 0 {
			stop.Hold = standing[i]
			return
		}
		stop.Hold = proto.CloneOf(hold)
		stop.Hold.Action, stop.Hold.CreatedAt = api.ActionSupervise, timestamp(s.now)
		s.keepSupervision(&wire.HoldRecord{Sequence: s.nextSequence(), Hold: stop.Hold})
	})
}

func (s *State) unsupervise(command *wire.LiftHolds) Result {
	return s.changeSupervision(command.GetTicket(), api.ActionUnsupervise, command.GetScope(), func(pool string, stop *Stop) {
		records := s.supervisions[pool]
		delete(s.supervisions, pool)
		for _, record := range records {
			if slices.Contains(command.GetKinds(), record.GetHold().GetKind()) {
				stop.Lifted = append(stop.Lifted, record.GetHold())
			} else {
				s.keepSupervision(record)
			}
		}
	})
}

// changeSupervision has every gateway confirm. Nodes have a part only if the pool's guests may fetch
// their own SVIDs, which a supervised one may not.
func (s *State) changeSupervision(ticket *wire.Ticket, action string, over *pb.Scope, change func(pool string, stop *Stop)) Result {
	return s.once(ticket, action, over, func() (*Stop, error) {
		scope := fleet.ScopeOf(over)
		if err := s.CheckSupervisable(scope); err != nil {
			return nil, err
		}
		stop := s.survey(scope)
		if pool := s.fleet.Pools[scope.Name]; pool == nil || !pool.Spec.GetWorkloadApi() {
			stop.Nodes = nil
		}
		change(scope.Name, stop)
		stop.Supervisions = s.supervisionsOf(scope.Name)
		s.announce(scope, stop)
		for _, session := range slices.SortedFunc(s.sessionsIn(scope, stop.Nodes), bySequence) {
			if !session.Pending() {
				s.preserve(session)
				s.touchSession(session)
			}
		}
		return stop, nil
	})
}
