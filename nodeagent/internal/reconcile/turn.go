package reconcile

import (
	"context"
	"slices"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// A turn is one stay of a VM on some cores. The zero turn is none.
type turn struct {
	wakes uint64
	cpus  []uint32
}

func turnOf(assignment *wire.Assignment) turn {
	return turn{assignment.GetWakes(), assignment.GetPlacement().GetCpus()}
}

func (t turn) hasCores() bool     { return len(t.cpus) > 0 }
func (t turn) is(other turn) bool { return t.wakes == other.wakes && slices.Equal(t.cpus, other.cpus) }

// seat says how a VM stands to the cores of its turn. Unless it is seated, nothing thaws it.
type seat int

const (
	seated seat = iota
	// moving is on its way off the cores or, for a warm VM that was claimed, onto them.
	moving
	// parked has left them for good, and the servers may be told.
	parked
)

// onItsCores reports whether the node and the servers agree that the VM has cores, and which.
func (s *session) onItsCores() bool { return s.seat == seated && s.turn.is(turnOf(s.assignment)) }

// vacating reports whether a VM has yet to let go of cores that the servers have taken from it.
func (r *Reconciler) vacating() bool {
	for _, s := range r.sessions {
		if s.outcome == nil && s.seat != parked && s.turn.hasCores() && !s.turn.is(turnOf(s.assignment)) {
			return true
		}
	}
	return false
}

// mayTakeCores also waits for the VMs that must go or move: theirs may be the very cores that this one was given.
func (r *Reconciler) mayTakeCores(s *session) bool {
	return r.leased() && r.problem == nil && !r.isHeld(s) && !r.destroying() && !r.keepingUnlisted() && !r.vacating()
}

// takeFirstTurn waits until the session may start, and admits it to the cores that it has by then.
func (w *worker) takeFirstTurn(ctx context.Context) (first turn, err error) {
	if w.pool, err = fleet.CompilePool(w.assignment.GetPool()); err != nil {
		return first, err
	}
	err = w.r.await(ctx, func() bool {
		if !w.r.mayTakeCores(w.s) {
			return false
		}
		first = turnOf(w.s.assignment)
		w.s.turn = first
		return true
	})
	if err != nil {
		return first, err
	}
	if w.assignment.GetWarm() && !first.hasCores() {
		return first, errNotWarm
	}
	return first, w.admit(first)
}

func (w *worker) admit(t turn) error {
	id := w.assignment.GetSession()
	request := w.pool.Request(id, w.assignment.GetSpec())
	if w.assignment.GetWarm() {
		request = w.pool.WarmRequest(id)
	}
	// Admission has only the VMs that have cores, so it knows of no warm VM to claim.
	place := w.assignment.GetPlacement().Decode()
	place.CPUs, place.WarmVM = wire.Convert[int](t.cpus), ""
	return w.r.admission.admit(request, place)
}
