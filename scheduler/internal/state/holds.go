package state

import (
	"cmp"
	"iter"
	"slices"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// Stop is what adding or lifting a hold covered: the makings of its receipt.
type Stop struct {
	Position *wire.Position
	// Nodes counts the sessions in scope on each node that has any, or has a warm VM in scope.
	Nodes map[string]int
	// Sessions counts those, and the pending ones.
	Sessions int

	// Hold is the one that a pause or revoke placed, or the ramp that a resume left.
	Hold              *pb.Hold
	Lifted, Remaining []*pb.Hold
	// Supervisions are those that the scope's pool has afterwards.
	Supervisions []*pb.Hold
	// Freed counts the sessions that a resume lets run, at Rate a second unless that is zero.
	Freed int
	Rate  uint32
	// KeepEvidence is set for a revoke whose VMs are captured first.
	KeepEvidence bool
	// NomadJobs are the first of the jobs that a revoke stops, or that those which a resume ends have stopped.
	NomadJobs     []*pb.NomadJob
	NomadJobCount int
}

// Held reports whether any hold covers a live session.
func (s *State) Held(session *Session) bool {
	if len(s.holds) == 0 {
		return false
	}
	for range s.covering(session) {
		return true
	}
	return false
}

// covering yields the holds that cover a live session, widest first.
func (s *State) covering(session *Session) iter.Seq[*wire.HoldRecord] {
	return func(yield func(*wire.HoldRecord) bool) {
		if session.Ended() {
			return
		}
		for _, scope := range session.scopes() {
			for _, record := range s.holds[scope] {
				if covers(record, session) && !yield(record) {
					return
				}
			}
		}
	}
}

// heldAlone reports whether nodes and gateways must be told of a session by name so that they stop it.
// They know nothing of ramps: to them, one is a hold on each session that it has yet to let go.
func (s *State) heldAlone(session *Session) bool {
	if len(s.ramping) == 0 {
		return len(s.holds[fleet.Scope{Kind: api.ScopeSession, Name: session.ID}]) > 0 && !session.Ended()
	}
	for record := range s.covering(session) {
		if isRamp(record) || record.GetHold().GetScope().GetKind() == api.ScopeSession {
			return true
		}
	}
	return false
}

// stopped reports whether a scope has a hold that covers all of it.
func (s *State) stopped(scope fleet.Scope) bool {
	return slices.ContainsFunc(s.holds[scope], coversAll)
}

// NodeHeld reports whether a hold names this node.
func (s *State) NodeHeld(node *Node) bool {
	return len(s.holds[fleet.Scope{Kind: api.ScopeNode, Name: node.Name}]) > 0
}

func (s *State) holdsOnNode(name string) (holds []*pb.Hold) {
	for _, record := range s.holds[fleet.Scope{Kind: api.ScopeNode, Name: name}] {
		holds = append(holds, record.GetHold())
	}
	return holds
}

// HoldsOver returns the holds that cover a live session, widest first.
func (s *State) HoldsOver(session *Session) (holds []*pb.Hold) {
	for record := range s.covering(session) {
		holds = append(holds, record.GetHold())
	}
	return holds
}

// holdsOn leaves out ramps, which forbid nothing new.
func (s *State) holdsOn(scopes [5]fleet.Scope) (holds []*pb.Hold) {
	for _, scope := range scopes {
		for _, record := range s.holds[scope] {
			if !isRamp(record) {
				holds = append(holds, record.GetHold())
			}
		}
	}
	return holds
}

// Holds returns every hold, oldest first.
func (s *State) Holds() []*wire.HoldRecord {
	var all []*wire.HoldRecord
	for _, records := range s.holds {
		all = append(all, records...)
	}
	slices.SortFunc(all, byAge)
	return all
}

func byAge(a, b *wire.HoldRecord) int { return cmp.Compare(a.GetSequence(), b.GetSequence()) }

func (s *State) keepHold(record *wire.HoldRecord) {
	scope := fleet.ScopeOf(record.GetHold().GetScope())
	s.noteHolds(scope, record)
	if s.holds[scope] = append(s.holds[scope], record); isRamp(record) {
		s.ramping[scope] = true
	}
}

func (s *State) dropHolds(scope fleet.Scope, records ...*wire.HoldRecord) {
	s.noteHolds(scope, records...)
	kept := slices.DeleteFunc(slices.Clone(s.holds[scope]), func(record *wire.HoldRecord) bool { return slices.Contains(records, record) })
	if s.holds[scope] = kept; len(kept) == 0 {
		delete(s.holds, scope)
	}
	if !slices.ContainsFunc(kept, isRamp) {
		delete(s.ramping, scope)
	}
}

// refuseHeld is the typed refusal of an action that these holds forbid.
func refuseHeld(action string, holds []*pb.Hold) error {
	first := holds[0]
	scope := fleet.ScopeOf(first.GetScope())
	return transport.Refuse(connect.CodeFailedPrecondition, &pb.Refusal{Reason: api.RefusalHeld, Holds: holds},
		"cannot %s: %s is held, %s", action, scope, Account(first))
}

// Account says who placed a hold and why: "paused by ana (leak)".
func Account(hold *pb.Hold) string {
	text := hold.GetAction() + "d by " + hold.GetWho()
	if hold.GetReason() != "" {
		text += " (" + hold.GetReason() + ")"
	}
	return text
}

func (s *State) checkScope(scope fleet.Scope) (err error) {
	switch scope.Kind {
	case api.ScopeSession:
		_, err = s.Session(scope.Name)
	case api.ScopePool:
		_, err = s.pool(scope.Name)
	case api.ScopeTenant:
		if s.fleet.Tenants[scope.Name] == nil {
			err = notFound("tenant", scope.Name, "`bulkhead tenant list` shows the tenants")
		}
	case api.ScopeNode:
		_, err = s.Node(scope.Name)
	case api.ScopeFleet:
		if scope.Name != "" {
			err = transport.Errorf(connect.CodeInvalidArgument, "the fleet scope takes no name; leave out %q", scope.Name)
		}
	default:
		err = transport.Errorf(connect.CodeInvalidArgument, "%q is no kind of scope; use session, pool, tenant, node or fleet", scope.Kind)
	}
	return err
}

// addHold is never refused for a scope that exists: a stop must not fail for having been made before.
func (s *State) addHold(hold *pb.Hold) (*Stop, error) {
	scope := fleet.ScopeOf(hold.GetScope())
	if err := s.checkScope(scope); err != nil {
		return nil, err
	}
	stop := s.survey(scope)
	s.announce(scope, stop)
	if scope.Kind == api.ScopeSession && s.sessions[scope.Name].Ended() {
		return stop, nil
	}
	stop.Hold = s.recordHold(scope, hold)
	if hold.GetAction() == api.ActionRevoke {
		s.stopNomadJobs(scope, stop)
		s.revoke(scope, stop, Account(ForTenants(hold)))
	}
	return stop, nil
}

// recordHold returns a standing hold in place of the new one if that repeats it, or its share of the
// scope is full. Each kind has a share, and so has each operator's token, so that a lesser role cannot
// take an operator's place in the record.
func (s *State) recordHold(scope fleet.Scope, hold *pb.Hold) *pb.Hold {
	var share []*pb.Hold
	for _, record := range s.holds[scope] {
		if standing := record.GetHold(); standing.GetKind() == hold.GetKind() && (hold.GetKind() != api.HoldOperator || standing.GetWho() == hold.GetWho()) {
			share = append(share, standing)
		}
	}
	full := len(share) >= int(s.cluster.GetLimits().GetHoldsPerScope())
	for _, standing := range slices.Backward(share) {
		if standing.GetAction() == hold.GetAction() && (full || standing.GetWho() == hold.GetWho() && standing.GetReason() == hold.GetReason()) {
			return standing
		}
	}
	hold = proto.CloneOf(hold)
	hold.CreatedAt = timestamp(s.now)
	s.keepHold(&wire.HoldRecord{Sequence: s.nextSequence(), Hold: hold})
	return hold
}

// revoke marks the sessions themselves, so that lifting the hold later revives none.
func (s *State) revoke(scope fleet.Scope, stop *Stop, reason string) {
	order := &wire.Termination{Revoke: true}
	for _, session := range slices.SortedFunc(s.sessionsIn(scope, stop.Nodes), bySequence) {
		s.terminate(session, order, reason)
	}
	s.retireIn(scope, reason)
	if scope.Kind == api.ScopeNode {
		s.nodes[scope.Name].Revoked = true
		s.touchNode(s.nodes[scope.Name])
	}
}

// survey counts what is in a scope.
func (s *State) survey(scope fleet.Scope) *Stop {
	stop := &Stop{Position: s.Position(), Nodes: s.reach(scope), Sessions: s.countPending(scope)}
	for _, sessions := range stop.Nodes {
		stop.Sessions += sessions
	}
	for vm := range s.warmIn(scope) {
		stop.Nodes[vm.Placement.Node] += 0 // One that boots has to be frozen, so its node must confirm.
	}
	return stop
}

// announce has every node in scope confirm, even if the holds turn out not to change.
func (s *State) announce(scope fleet.Scope, stop *Stop) {
	for name := range stop.Nodes {
		if scope.Kind == api.ScopeSession || s.ramping[scope] || stop.Rate > 0 {
			s.touchNode(s.nodes[name])
		} else {
			s.alertNode(s.nodes[name])
		}
	}
	if scope.Kind == api.ScopeSession {
		s.changes.sessions = append(s.changes.sessions, scope.Name)
	} else {
		s.changes.holds = true
	}
}
