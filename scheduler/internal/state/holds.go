package state

import (
	"cmp"
	"slices"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// maxRemainingHolds bounds the list in a resume's receipt; ListHolds has them all.
const maxRemainingHolds = 100

// Stop is what adding or lifting a hold covered: the makings of its receipt.
type Stop struct {
	Position *wire.Position
	// Nodes counts the sessions in scope on each node that has any.
	Nodes map[string]int
	// Sessions counts those, and the pending ones.
	Sessions int

	Hold              *pb.Hold
	Lifted, Remaining []*pb.Hold
}

// Held reports whether any hold covers a live session.
func (s *State) Held(session *Session) bool {
	if len(s.holds) == 0 || session.Ended() {
		return false
	}
	scopes := session.scopes()
	return slices.ContainsFunc(scopes[:], func(scope fleet.Scope) bool { return len(s.holds[scope]) > 0 })
}

// NodeHeld reports whether a hold names this node.
func (s *State) NodeHeld(node *Node) bool {
	return len(s.holds[fleet.Scope{Kind: api.ScopeNode, Name: node.Name}]) > 0
}

// HoldsOver returns the holds that cover a live session, widest first.
func (s *State) HoldsOver(session *Session) []*pb.Hold {
	if session.Ended() {
		return nil
	}
	return s.holdsOn(session.scopes())
}

func (s *State) holdsOn(scopes [5]fleet.Scope) (holds []*pb.Hold) {
	for _, scope := range scopes {
		for _, record := range s.holds[scope] {
			holds = append(holds, record.GetHold())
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
	slices.SortFunc(all, func(a, b *wire.HoldRecord) int { return cmp.Compare(a.GetSequence(), b.GetSequence()) })
	return all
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
	stop := s.announceStop(scope)
	if scope.Kind == api.ScopeSession && s.sessions[scope.Name].Ended() {
		return stop, nil
	}
	stop.Hold = s.recordHold(scope, hold)
	if hold.GetAction() == api.ActionRevoke {
		s.revoke(scope, stop, Account(hold))
	}
	return stop, nil
}

// recordHold returns a standing hold in place of the new one if that repeats it, or the scope is full.
func (s *State) recordHold(scope fleet.Scope, hold *pb.Hold) *pb.Hold {
	full := len(s.holds[scope]) >= int(s.cluster.GetLimits().GetHoldsPerScope())
	for _, record := range slices.Backward(s.holds[scope]) {
		standing := record.GetHold()
		if standing.GetKind() == hold.GetKind() && standing.GetAction() == hold.GetAction() && (full || Account(standing) == Account(hold)) {
			return standing
		}
	}
	hold = proto.CloneOf(hold)
	hold.CreatedAt = timestamp(s.now)
	s.holds[scope] = append(s.holds[scope], &wire.HoldRecord{Sequence: s.nextSequence(), Hold: hold})
	return hold
}

// revoke marks the sessions themselves, so that lifting the hold later revives none.
func (s *State) revoke(scope fleet.Scope, stop *Stop, reason string) {
	covered := s.pendingIn(scope)
	for name := range stop.Nodes {
		for _, session := range s.nodes[name].sessions {
			if session.in(scope) {
				covered = append(covered, session)
			}
		}
	}
	slices.SortFunc(covered, bySequence)
	order := &wire.Termination{Revoke: true}
	for _, session := range covered {
		s.terminate(session, order, reason)
	}
	if scope.Kind == api.ScopeNode {
		s.nodes[scope.Name].Revoked = true
		s.touchNode(s.nodes[scope.Name])
	}
}

func (s *State) liftHolds(scope fleet.Scope) (*Stop, error) {
	// A hold outlives the pool or tenant that it names, so that deleting and re-creating lifts nothing.
	if err := s.checkScope(scope); err != nil && len(s.holds[scope]) == 0 {
		return nil, err
	}
	if scope.Kind == api.ScopeNode && s.nodes[scope.Name].Revoked {
		return nil, refuseRevoked(s.nodes[scope.Name])
	}
	if session := s.sessions[scope.Name]; scope.Kind == api.ScopeSession && (session.Ended() || session.Termination.GetRevoke()) {
		return nil, refuse(api.RefusalNotRunning, "cannot resume session %s: it is %s, and nothing undoes that; create a new one", session.ID, s.StateOf(session))
	}
	stop := s.announceStop(scope)
	for _, record := range s.holds[scope] {
		stop.Lifted = append(stop.Lifted, record.GetHold())
	}
	delete(s.holds, scope)
	s.stopOverdue(stop.Nodes)
	for _, record := range s.Holds() {
		if len(stop.Remaining) < maxRemainingHolds && s.overlap(scope, fleet.ScopeOf(record.GetHold().GetScope())) {
			stop.Remaining = append(stop.Remaining, record.GetHold())
		}
	}
	return stop, nil
}

// announceStop has every node in scope confirm, even if the holds turn out not to change.
func (s *State) announceStop(scope fleet.Scope) *Stop {
	stop := &Stop{Position: s.Position(), Nodes: s.reach(scope), Sessions: len(s.pendingIn(scope))}
	for name, sessions := range stop.Nodes {
		stop.Sessions += sessions
		s.touchNode(s.nodes[name])
	}
	if scope.Kind == api.ScopeSession {
		s.changes.sessions = append(s.changes.sessions, scope.Name)
	} else {
		s.changes.holds = true
	}
	return stop
}

func (s *Session) in(scope fleet.Scope) bool {
	scopes := s.scopes()
	return slices.Contains(scopes[:], scope)
}

func (s *State) pendingIn(scope fleet.Scope) (sessions []*Session) {
	if scope.Kind == api.ScopeSession { // The commonest stop must not cost the length of the queue.
		if session := s.sessions[scope.Name]; session.Pending() {
			sessions = append(sessions, session)
		}
		return sessions
	}
	for session := range s.Pending() {
		if session.in(scope) {
			sessions = append(sessions, session)
		}
	}
	return sessions
}

// reach counts the placed sessions in a scope by node. It costs by nodes, not by sessions.
func (s *State) reach(scope fleet.Scope) map[string]int {
	reach := map[string]int{}
	if scope.Kind == api.ScopeSession {
		if session := s.sessions[scope.Name]; session.phase == wire.Phase_PHASE_PLACED {
			reach[session.Placement.Node] = 1
		}
		return reach
	}
	for _, node := range s.nodes {
		if sessions := node.sessionsIn(scope); sessions > 0 {
			reach[node.Name] = sessions
		}
	}
	return reach
}

// sessionsIn counts the node's sessions in a scope that is wider than one session.
func (n *Node) sessionsIn(scope fleet.Scope) (total int) {
	for pool, sessions := range n.perPool {
		if scopes := fleet.ScopesOver("", pool, n.Name); slices.Contains(scopes[:], scope) {
			total += sessions
		}
	}
	return total
}

// overlap reports whether a hold on one scope covers all or part of the other.
func (s *State) overlap(a, b fleet.Scope) bool {
	if b.Kind == api.ScopeSession || b.Kind == api.ScopeNode && a.Kind != api.ScopeSession {
		a, b = b, a
	}
	switch {
	case a.Kind == api.ScopeFleet || b.Kind == api.ScopeFleet:
		return true
	case a.Kind == api.ScopeSession:
		return s.sessions[a.Name].in(b)
	case a.Kind == api.ScopeNode:
		return s.nodes[a.Name].sessionsIn(b) > 0
	}
	return a.Kind != b.Kind && fleet.TenantOf(a.Name) == fleet.TenantOf(b.Name)
}
