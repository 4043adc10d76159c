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
			s.preserve(session)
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

// CountCaptures qualifies the confirmations of a revoke, none of which waits for a capture: it sets how
// many of the VMs that the revoke covered are still there, frozen for good, on each node that has confirmed.
func (s *State) CountCaptures(receipt *pb.Receipt) {
	if receipt.GetAction() != api.ActionRevoke {
		return
	}
	scope, acknowledged := fleet.ScopeOf(receipt.GetScope()), receipt.GetAcknowledgedAt().AsTime().UnixNano()
	for _, party := range receipt.GetParties() {
		node := s.nodes[party.GetName()]
		if party.GetKind() != api.PartyNode || !party.GetConfirmed() || node == nil {
			continue
		}
		for _, session := range node.sessions {
			if session.Evidence == api.EvidenceCapturing && session.created <= acknowledged && session.in(scope) {
				party.Capturing++
			}
		}
	}
}
