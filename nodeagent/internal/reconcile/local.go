package reconcile

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/local"
)

// maxReportedHolds bounds a renewal. Every hold is enforced, reported or not.
const maxReportedHolds = 64

var errHostHeld = errors.New("a local hold covers the whole host; `bulkhead node local list` there says why")

// readLocalHolds may wait for the disk, so it is called without the lock.
func (r *Reconciler) readLocalHolds() {
	r.reading.Lock()
	defer r.reading.Unlock()
	view := r.Local.View()
	r.update(func() { r.takeLocalHolds(view) })
}

func (r *Reconciler) takeLocalHolds(view local.View) {
	if !slices.EqualFunc(view.Holds, r.local.Holds, func(a, b local.Hold) bool { return a.GetId() == b.GetId() }) {
		r.Log.Warn().Int("holds", len(view.Holds)).Msg("the local holds have changed")
	}
	r.local, r.heldLocally = view, map[fleet.Scope]bool{}
	for _, hold := range view.Holds {
		r.heldLocally[fleet.ScopeOf(hold.GetScope())] = true
	}
}

func (r *Reconciler) isHeldLocally(s *session) bool {
	return s.isUnder(r.heldLocally, local.Host.Name)
}

func (r *Reconciler) localProblem() error {
	if r.heldLocally[local.Host] {
		return errHostHeld
	}
	return nil
}

// HeldLocally reports whether a local hold covers a session that has not ended.
func (r *Reconciler) HeldLocally(id string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.liveAndHeldLocally(id)
}

// AwaitHeldLocally returns once HeldLocally would say want.
func (r *Reconciler) AwaitHeldLocally(ctx context.Context, id string, want bool) error {
	return r.await(ctx, func() bool {
		// A session that ends under a hold has not been resumed.
		return r.liveAndHeldLocally(id) == want && r.sessions[id] != nil && r.sessions[id].vm != nil
	})
}

func (r *Reconciler) liveAndHeldLocally(id string) bool {
	s := r.sessions[id]
	return s != nil && s.outcome == nil && r.isHeldLocally(s)
}

// Describe adds to a renewal what only this node knows: its local holds, its pulls, and whom it has run.
func (r *Reconciler) Describe(request *wire.RenewRequest) {
	request.ClaimedBy = r.admission.claimedBy()
	pulls := r.Host.Pulls()
	for _, pull := range pulls[:min(len(pulls), wire.MaxPulls)] {
		request.Pulls = append(request.Pulls, &wire.ImagePull{Tenant: pull.Tenant, Image: pull.Reference, FetchedBytes: uint64(pull.Fetched), TotalBytes: uint64(pull.Total)})
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, hold := range r.local.Holds[:min(len(r.local.Holds), maxReportedHolds)] {
		reported := proto.CloneOf(hold.Hold)
		reported.Scope.Name = cmp.Or(reported.Scope.Name, r.Node.Name)
		request.LocalHolds = append(request.LocalHolds, reported)
	}
	if problem := r.localProblem(); problem != nil {
		request.Problem = problem.Error()
	}
}
