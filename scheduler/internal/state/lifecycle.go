package state

import (
	"cmp"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// addSession enters a new or restored session in every index, by its phase.
func (s *State) addSession(session *Session) {
	s.sessions[session.ID] = session
	s.all.add(session)
	if key := s.keysBySession[session.ID]; key != nil {
		key.kept++
	}
	if session.Ended() && !session.lingers() {
		s.ended = append(s.ended, session)
		return
	}
	count(s.livePerPool, session.Spec.GetPool(), +1)
	if session.Pending() {
		s.pending.add(session)
		s.backlogs[session.Tenant()] = s.backlogs[session.Tenant()].plus(session.Spec, +1)
		count(s.queuedPerPool, session.Spec.GetPool(), +1)
	} else {
		s.enterNode(session)
	}
}

func (s *State) enterNode(session *Session) {
	node := s.nodes[session.Placement.Node]
	node.sessions[session.ID] = session
	node.count(session, +1)
	if session.Termination != nil {
		s.ordered[session] = true
	}
	if session.Waking() {
		s.waking[session.ID] = session
	}
}

func (n *Node) count(session *Session, change int) {
	if count(n.perPool, session.Pool.Name, change); session.Pool.KeepRunning {
		count(n.keepRunning, session.Pool.Name, change)
	}
}

// leaveQueue is called once the session's phase has moved on.
func (s *State) leaveQueue(session *Session) {
	s.pending.left()
	count(s.queuedPerPool, session.Spec.GetPool(), -1)
	tenant := session.Tenant()
	if s.backlogs[tenant] = s.backlogs[tenant].plus(session.Spec, -1); s.backlogs[tenant].sessions == 0 {
		delete(s.backlogs, tenant)
	}
}

func count(counts map[string]int, key string, change int) {
	if counts[key] += change; counts[key] == 0 {
		delete(counts, key)
	}
}

func (s *State) touchSession(session *Session) {
	session.changedIndex = s.index
	s.changes.sessions = append(s.changes.sessions, session.ID)
	if node := s.nodes[session.Placement.Node]; node != nil {
		s.touchNode(node)
	}
}

// applyPlan trusts nothing in the plan, which was made on an older state. What it does not accept is
// left for the next plan.
func (s *State) applyPlan(plan *wire.PlaceSessions) (result Result) {
	accept := func(accepted bool) {
		if accepted {
			result.Accepted++
		}
	}
	for _, wake := range plan.GetWakes() {
		accept(s.wakeSession(wake))
	}
	result.Sessions = s.placeSessions(plan)
	result.Accepted += len(result.Sessions)
	for _, id := range plan.GetRetire() {
		accept(s.retire(s.warm[id], "it gave way, or its node had no cores for a session"))
	}
	for _, planned := range plan.GetWarm() {
		accept(s.placeWarm(planned))
	}
	return result
}

// placeSessions returns the ids that it accepted.
func (s *State) placeSessions(command *wire.PlaceSessions) (placed []string) {
	placed = slices.Grow(placed, len(command.GetSessions()))
	for _, planned := range command.GetSessions() {
		session, place := s.sessions[planned.GetSession()], planned.GetPlacement().Decode()
		node := s.nodes[place.Node]
		if session == nil || !session.Pending() || s.Held(session) || node == nil || !s.takesWork(node) {
			continue
		}
		if s.placer.Assign(s.Request(session), place) != nil {
			continue
		}
		place.Node = node.Name // The command's copy can then be collected.
		s.preserve(session)
		session.phase, session.Pool, session.Placement = wire.Phase_PHASE_PLACED, s.fleet.Pools[session.Spec.GetPool()], place
		if vm := s.warm[place.WarmVM]; vm != nil {
			s.dropWarm(vm)
		}
		s.leaveQueue(session)
		s.enterNode(session)
		s.touchSession(session)
		s.witnessPlacement(session)
		placed = append(placed, session.ID)
	}
	return placed
}

func (s *State) takesWork(node *Node) bool {
	return !node.Revoked && node.Problem == "" && !s.NodeHeld(node) && s.DrainOf(node) == nil && !s.Suspended(node)
}

// IsNews reports whether a status would change anything. A node speaks only for its own sessions.
func (s *State) IsNews(node string, status *wire.SessionStatus) bool {
	if vm := s.warm[status.GetSession()]; vm != nil {
		return vm.Placement.Node == node && vm.isNews(status)
	}
	session := s.sessions[status.GetSession()]
	if session == nil || !session.onNode() || session.Placement.Node != node {
		return false
	}
	return status.GetOutcome() != nil || status.GetStarted() && !session.Started() && !session.Ended() || session.hasParkingNews(status)
}

func (s *State) reportSessions(report *wire.ReportSessions) {
	for _, status := range report.GetSessions() {
		if !s.IsNews(report.GetNode(), status) {
			continue
		}
		if vm := s.warm[status.GetSession()]; vm != nil {
			s.reportWarm(vm, status)
			continue
		}
		session := s.sessions[status.GetSession()]
		s.preserve(session)
		if status.GetStarted() && !session.Started() && !session.Ended() {
			session.started, session.Isolation = s.now, status.GetIsolation()
			session.meter.bootMS = session.meter.unheldMS(s.ledger.now)
			s.touchSession(session)
		}
		if outcome := status.GetOutcome(); outcome != nil {
			s.conclude(session, outcome)
		} else if session.hasParkingNews(status) {
			s.reportParked(session, status.GetParked())
		}
	}
}

// conclude lets an order outrank the node's account: a revoked session is revoked, however it ended.
func (s *State) conclude(session *Session, outcome *wire.Outcome) {
	session.settleEvidence(outcome)
	if session.lingers() {
		s.vacate(session)
		return
	}
	if session.Termination.GetRevoke() {
		s.endSession(session, wire.Phase_PHASE_REVOKED, session.Reason)
		return
	}
	s.recordArtifacts(session, outcome.GetArtifacts())
	session.ExitCode = outcome.ExitCode
	if session.Termination != nil || outcome.ExitCode != nil {
		s.endSession(session, wire.Phase_PHASE_EXITED, session.Reason)
		return
	}
	s.endSession(session, wire.Phase_PHASE_FAILED, cmp.Or(outcome.GetFailure(), "its node gave no reason"))
}

func (s *State) stopSession(command *wire.StopSession) error {
	session, err := s.Session(command.GetSession())
	if err != nil {
		return err
	}
	s.terminate(session, &wire.Termination{Grace: command.GetGrace()}, "stopped by "+command.GetWho())
	return nil
}

// terminate ends a pending session. A placed one keeps its cores until its node confirms.
func (s *State) terminate(session *Session, order *wire.Termination, reason string) {
	switch {
	case session.Pending() && order.GetRevoke():
		s.endSession(session, wire.Phase_PHASE_REVOKED, reason)
	case session.Pending():
		s.endSession(session, wire.Phase_PHASE_EXITED, reason+" before it was placed")
	case !session.Ended() && outranks(order, session.Termination):
		s.preserve(session)
		session.Termination, session.Reason, s.ordered[session] = order, reason, true
		s.wakeToStop(session)
		s.touchSession(session)
	}
}

// outranks lets an order be made harsher, never milder.
func outranks(order, standing *wire.Termination) bool {
	if standing == nil {
		return true
	}
	return !standing.GetRevoke() && (order.GetRevoke() || order.GetGrace().AsDuration() < standing.GetGrace().AsDuration())
}

func (s *State) endSession(session *Session, phase wire.Phase, reason string) {
	s.closeSession(session, phase, reason)
	s.vacate(session)
}

// vacate frees whatever an ended session had, and lets it be pruned.
func (s *State) vacate(session *Session) {
	s.preserve(session)
	session.settleEvidence(nil)
	if node := s.nodes[session.Placement.Node]; node != nil {
		delete(node.sessions, session.ID)
		delete(s.ordered, session)
		node.count(session, -1)
		s.placer.Release(session.ID)
	}
	count(s.livePerPool, session.Spec.GetPool(), -1)
	session.Termination, session.endedSequence = nil, s.nextSequence()
	s.ended = append(s.ended, session)
	s.touchSession(session)
}

// closeSession is the part of an ending that users see.
func (s *State) closeSession(session *Session, phase wire.Phase, reason string) {
	s.preserve(session)
	wasPending := session.Pending()
	session.phase, session.Reason, session.ended = phase, reason, s.now
	if wasPending {
		s.leaveQueue(session)
	}
	s.cancelWake(session)
	session.parking.since = 0
	delete(s.holds, fleet.Scope{Kind: api.ScopeSession, Name: session.ID})
	s.dropSecrets(Owner{Session: session.ID})
	s.touchSession(session)
	s.witnessEnding(session)
	s.closeMeter(session)

	// These may be private and large, and nothing reads them again.
	if len(session.Spec.GetEnv()) > 0 || len(session.Spec.GetFiles()) > 0 {
		session.Spec = proto.CloneOf(session.Spec)
		session.Spec.Env, session.Spec.Files = nil, nil
	}
}

// pruneEnded goes by count, not by age, so that a step of the clock removes nothing. It spares
// those that ended in this batch, however many, so that watchers can see how they ended.
func (s *State) pruneEnded() {
	for len(s.ended) > int(s.cluster.GetLimits().GetEndedSessions()) && s.ended[0].changedIndex != s.index {
		session := s.ended[0]
		s.ended[0], s.ended = nil, s.ended[1:]
		session.pruned = true
		delete(s.sessions, session.ID)
		s.all.left()
		if key := s.keysBySession[session.ID]; key != nil {
			if key.kept--; key.kept == 0 {
				s.dropCreateKey(key)
			}
		}
	}
}
