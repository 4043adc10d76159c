package reconcile

import (
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// record puts what became of a session's VM in the audit trail. A warm VM is no session's yet.
func (r *Reconciler) record(assignment *wire.Assignment, kind, action, reason string) {
	if assignment.GetWarm() {
		return
	}
	event := audit.About(assignment.GetSession(), assignment.GetSpec(), kind, action)
	event.Node, event.Reason = assignment.GetPlacement().GetNode(), reason
	r.Audit.Record(event)
}

func (r *Reconciler) whyFrozen(s *session) string {
	switch {
	case s.doomed:
		return "it is to be destroyed"
	case r.isHeldLocally(s):
		return "a local hold covers it"
	case s.audience.holds(s.assignment):
		return "it has tripped a tripwire"
	case r.isHeld(s):
		return "a hold covers it"
	}
	return "its node has no lease"
}
