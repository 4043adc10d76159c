package state

import (
	"bytes"
	"fmt"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// lingers reports whether a session is lost, and its node has yet to confirm that the VM is gone.
func (s *Session) lingers() bool { return s.phase == wire.Phase_PHASE_LOST && s.Termination != nil }

// onNode reports whether a session has cores, and so whether there may be a VM.
func (s *Session) onNode() bool { return s.phase == wire.Phase_PHASE_PLACED || s.lingers() }

// HasLive reports whether the node has any session that is not lost already.
func (n *Node) HasLive() bool {
	for _, session := range n.sessions {
		if !session.Ended() {
			return true
		}
	}
	return false
}

// loseNode compares no times: the leader has counted the absence on a clock that does not step.
func (s *State) loseNode(command *wire.LoseNode) {
	node := s.nodes[command.GetName()]
	if node == nil || !bytes.Equal(node.KeyHash, command.GetKeyHash()) {
		return
	}
	for _, session := range node.sortedSessions() {
		s.lose(session, fmt.Sprintf("node %s was not heard from for %s", node.Name, command.GetAfter().AsDuration()))
	}
	s.retireIn(node.scope(), "its node was not heard from")
}

// lose ends a session for its users. A placed one keeps its cores, since its VM may still be there,
// and its node is ordered to destroy that without a thaw.
func (s *State) lose(session *Session, reason string) {
	switch {
	case session.Ended():
		return
	case session.Pending():
		s.endSession(session, wire.Phase_PHASE_LOST, reason)
		return
	case session.Termination != nil:
		reason = session.Reason + "; then " + reason
	}
	s.closeSession(session, wire.Phase_PHASE_LOST, reason)
	session.Termination = &wire.Termination{Revoke: true, Lost: true, KeepEvidence: session.Termination.GetKeepEvidence()}
	s.ordered[session] = true
}
