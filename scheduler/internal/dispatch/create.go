package dispatch

import (
	"context"
	"math"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/queue"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// Create commits a create. If that is of one session, and nothing else waits, a plan for it goes in the
// same entry, which saves a commit. Like any other, that plan may be refused, and the session then queues.
func (d *Dispatcher) Create(ctx context.Context, create *wire.CreateSessions) (state.Result, error) {
	var plans []*wire.Command
	// A second such plan would be made on the same state as the first, and so name the same cores.
	if len(create.GetIds()) == 1 && d.planningAhead.CompareAndSwap(false, true) {
		defer d.planningAhead.Store(false)
		if plan := d.planAhead(&state.Session{ID: create.GetIds()[0], Spec: create.GetSpecs()[0]}); plan.Len() > 0 {
			plans = append(plans, Command(plan, newWarmID))
		}
	}
	return d.raft.ProposeWith(ctx, &wire.Command{Kind: &wire.Command_CreateSessions{CreateSessions: create}}, plans...)
}

func (d *Dispatcher) planAhead(session *state.Session) (plan queue.Plan) {
	// This is asked twice, so as not to wait for a pass over a long queue.
	var othersWait bool
	if d.state.Read(func(s *state.State) { othersWait = s.AnyWaiting() }); othersWait {
		return plan
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.state.Read(func(s *state.State) {
		if pools, _ := s.Fleet(); s.AnyWaiting() || pools.Pools[session.Spec.GetPool()] == nil {
			return
		}
		if where, ok := d.planner.Place(s.Placer(), queue.Entry{Seq: math.MaxUint64, Request: s.Request(session)}, d.exclude(s)); ok {
			plan.Sessions = []queue.Decision{{Session: session.ID, Placement: where}}
		}
	})
	return plan
}
