package reconcile

import (
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// Apply takes the servers' word, unless it is older than the last. When it returns, every held or
// revoked VM is frozen or freezing.
func (r *Reconciler) Apply(update *wire.FollowResponse) {
	r.update(func() {
		if update.GetPosition().Compare(r.seen) < 0 {
			return
		}
		r.seen, r.applied, r.held = update.GetPosition(), update.GetPosition(), map[fleet.Scope]bool{}
		for _, scope := range update.GetHeld() {
			r.held[fleet.ScopeOf(scope)] = true
		}
		listed := map[string]bool{}
		for _, assignment := range update.GetAssignments() {
			listed[assignment.GetSession()] = true
			r.assign(assignment)
		}
		for _, id := range update.GetRemovedSessions() {
			r.unlist(id)
		}
		for id := range r.sessions {
			if update.GetSnapshot() && !listed[id] {
				r.unlist(id)
			}
		}
		// Even with nothing new: a server that has restarted knows nothing of this node's progress.
		r.announce()
	})
}

func (r *Reconciler) assign(assignment *wire.Assignment) {
	s := r.sessions[assignment.GetSession()]
	if s == nil {
		s = &session{assignment: assignment}
		r.launch(s, &worker{claimed: r.claim(s)})
	}
	if !proto.Equal(assignment.GetTimeout(), s.assignment.GetTimeout()) {
		s.timeoutFrom = s.elapsed
	}
	// A restore may list a session again. It stays condemned, and its end is reported anew.
	s.assignment, s.unlisted = assignment, false
	switch order := assignment.GetTermination(); {
	case order.GetLost():
		s.condemn(errLost)
	case order.GetRevoke():
		s.condemn(errRevoked)
	case order.GetWithoutThaw(), order != nil && assignment.GetWarm():
		s.condemn(errStopped)
	}
	s.takeKeepOrder()
}

func (r *Reconciler) unlist(id string) {
	if s := r.sessions[id]; s != nil {
		s.unlisted = true
		s.condemn(errUnknown)
	}
}

// keepPosition writes the position behind Apply's back, so that no stop waits for the disk.
func (r *Reconciler) keepPosition(tried *wire.Position) {
	moved := func() bool {
		was := tried
		tried = r.seen
		return tried.Compare(was) != 0
	}
	for r.await(r.lifetime, moved) == nil {
		if err := r.records.savePosition(tried); err != nil {
			r.Log.Warn().Err(err).Msg("cannot record how far the node has followed")
		}
		// A busy node writes it no more often than this.
		transport.Sleep(r.lifetime, positionPeriod)
	}
}
