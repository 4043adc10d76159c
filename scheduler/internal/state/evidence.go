package state

import (
	"cmp"
	"slices"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// revokeKeepingEvidence is addHold for a revoke whose VMs are captured first. The first revoke of a
// session stands, so a later one can neither save its evidence nor destroy it.
func (s *State) revokeKeepingEvidence(hold *pb.Hold) (*Stop, error) {
	scope := fleet.ScopeOf(hold.GetScope())
	if err := s.checkScope(scope); err != nil {
		return nil, err
	}
	order := &wire.Termination{Revoke: true, KeepEvidence: true}
	for _, session := range slices.SortedFunc(s.sessionsIn(scope, s.reach(scope)), bySequence) {
		if session.phase == wire.Phase_PHASE_PLACED && outranks(order, session.Termination) {
			session.Evidence = api.EvidenceCapturing
			s.terminate(session, order, Account(ForTenants(hold)))
		}
	}
	stop, err := s.addHold(hold)
	if err == nil {
		stop.KeepEvidence = true
	}
	return stop, err
}

// settleEvidence takes the node's account, or nil if there will be none.
func (s *Session) settleEvidence(outcome *wire.Outcome) {
	switch {
	case s.Evidence != api.EvidenceCapturing:
	case outcome.GetEvidenceKept():
		s.Evidence = api.EvidenceKept
	case outcome != nil && outcome.GetEvidenceFailure() == "" && !s.Started():
		s.Evidence = "" // Nothing of the tenant's has run.
	default:
		s.Evidence = api.EvidenceFailed
		s.Reason += "; no evidence was kept: " + cmp.Or(outcome.GetEvidenceFailure(), "its node reported no capture")
	}
}

// Capturing counts the sessions that keep a node from confirming a receipt although it has carried out
// the rest: those of a revoke's scope whose VMs wait to be captured.
func (s *State) Capturing(node string, receipt *pb.Receipt) (sessions uint32) {
	if receipt.GetAction() != api.ActionRevoke || s.nodes[node] == nil {
		return 0
	}
	for _, session := range s.nodes[node].sessions {
		if session.Evidence == api.EvidenceCapturing && session.in(fleet.ScopeOf(receipt.GetScope())) {
			sessions++
		}
	}
	return sessions
}
