package state

import (
	"cmp"
	"iter"
	"slices"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// MaxRemainingHolds bounds the list in a resume's receipt; ListHolds has them all.
const MaxRemainingHolds = 100

// PreviewLift returns what a resume would do, and changes nothing.
func (s *State) PreviewLift(command *wire.LiftHolds) (*Stop, error) {
	scope := fleet.ScopeOf(command.GetScope())
	if err := s.checkLift(scope); err != nil {
		return nil, err
	}
	stop, lifted := s.survey(scope), s.liftable(command)
	for _, record := range lifted {
		stop.Lifted = append(stop.Lifted, record.GetHold())
	}
	stop.Remaining = s.remaining(scope, lifted, command.GetLocalHolds())
	stop.Supervisions = s.supervisionsIn(scope)
	stop.Freed = s.countFreed(scope, stop.Nodes, lifted, command.GetLocalHolds())
	stop.nameJobs(s.nomadStopsEndedBy(lifted))
	// One session needs no ramp.
	if len(lifted) > 0 && stop.Sessions > 0 && scope.Kind != api.ScopeSession {
		stop.Rate = command.GetRate()
	}
	return stop, nil
}

func (s *State) liftHolds(command *wire.LiftHolds) (*Stop, error) {
	stop, err := s.PreviewLift(command)
	if err != nil {
		return nil, err
	}
	scope, lifted := fleet.ScopeOf(command.GetScope()), s.liftable(command)
	s.announce(scope, stop)
	if stop.Rate > 0 {
		stop.Hold = s.beginRamp(command, lifted)
	}
	s.forgetNomadStops(lifted)
	s.dropHolds(scope, lifted...)
	s.stopOverdue(stop.Nodes)
	return stop, nil
}

func (s *State) checkLift(scope fleet.Scope) error {
	// A hold outlives the pool or tenant that it names, so that deleting and re-creating lifts nothing.
	if err := s.checkScope(scope); err != nil && len(s.holds[scope]) == 0 {
		return err
	}
	if scope.Kind == api.ScopeNode && s.nodes[scope.Name].Revoked {
		return refuseRevoked(s.nodes[scope.Name])
	}
	if session := s.sessions[scope.Name]; scope.Kind == api.ScopeSession && (session.Ended() || session.Termination.GetRevoke()) {
		return refuse(api.RefusalNotRunning, "cannot resume session %s: it is %s, and nothing undoes that; create a new one", session.ID, s.StateOf(session))
	}
	return nil
}

// liftable judges a ramp by who began it, so that a tenant cannot hurry an operator's.
func (s *State) liftable(command *wire.LiftHolds) (lifted []*wire.HoldRecord) {
	for _, record := range s.holds[fleet.ScopeOf(command.GetScope())] {
		kind := record.GetHold().GetKind()
		if record.GetRamp() != nil {
			kind = record.GetRamp().GetKind()
		}
		if slices.Contains(command.GetKinds(), kind) {
			lifted = append(lifted, record)
		}
	}
	return lifted
}

// remaining lists, oldest first, the holds that will still cover all or part of a scope.
func (s *State) remaining(scope fleet.Scope, lifted []*wire.HoldRecord, local []*pb.Hold) (holds []*pb.Hold) {
	var records []*wire.HoldRecord
	if scope.Kind == api.ScopeSession {
		records = slices.Collect(s.covering(s.sessions[scope.Name]))
	} else {
		for held, on := range s.holds {
			if s.overlap(scope, held) {
				records = append(records, on...)
			}
		}
	}
	slices.SortFunc(records, byAge)
	for _, record := range records {
		if !slices.Contains(lifted, record) {
			holds = append(holds, record.GetHold())
		}
	}
	if holds = append(holds, local...); len(holds) > MaxRemainingHolds {
		// A crowd of paused sessions must not hide the hold on the whole fleet.
		slices.SortStableFunc(holds, func(a, b *pb.Hold) int { return cmp.Compare(narrowness(a), narrowness(b)) })
		holds = slices.Clone(holds[:MaxRemainingHolds])
	}
	return holds
}

func narrowness(hold *pb.Hold) int {
	scopes := fleet.ScopesOver("", "", "")
	return slices.IndexFunc(scopes[:], func(scope fleet.Scope) bool { return scope.Kind == hold.GetScope().GetKind() })
}

// sessionsIn yields, in no order, the sessions of a scope that are pending or on one of these nodes.
func (s *State) sessionsIn(scope fleet.Scope, nodes map[string]int) iter.Seq[*Session] {
	return func(yield func(*Session) bool) {
		for _, session := range s.pendingIn(scope) {
			if !yield(session) {
				return
			}
		}
		for name := range nodes {
			for _, session := range s.nodes[name].sessions {
				if session.in(scope) && !yield(session) {
					return
				}
			}
		}
	}
}
