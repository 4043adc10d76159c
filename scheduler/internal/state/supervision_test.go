package state_test

import (
	"maps"
	"slices"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// supervision turns the mode on or off. Its receipts have ids of their own, and some repeat an earlier one.
func (g *generator) supervision() []*wire.Command {
	over := pick(g, "pool a/x", "pool a/x", "pool a/x", "pool "+pick(g, poolNames...), g.scope())
	kind, receipt := pick(g, api.HoldOperator, api.HoldTenant), pick(g, "", "", "", "rs1", "rs2")
	on := &wire.Command{Kind: &wire.Command_Supervise{Supervise: ticketed(hold(api.ActionSupervise, over, "ana"), receipt, kind, "ana").GetAddHold()}}
	off := &wire.Command{Kind: &wire.Command_Unsupervise{Unsupervise: ticketed(lift(over, api.HoldTenant, kind), receipt, kind, "ana").GetLiftHolds()}}
	return []*wire.Command{pick(g, on, on, off)}
}

func (m *model) changeSupervision(command *wire.Command, result state.Result) {
	if m.supervised == nil {
		m.supervised = map[string][]string{}
	}
	if add := command.GetSupervise(); add != nil {
		if pool := add.Hold.Scope.Name; !m.repeats(add.Ticket, add.Hold.Scope, result) && !slices.Contains(m.supervised[pool], add.Hold.Kind) {
			m.require(add.Hold.Scope.Kind == api.ScopePool, "%v was supervised", add.Hold.Scope)
			m.supervised[pool] = append(m.supervised[pool], add.Hold.Kind)
			m.seen["supervised"]++
		}
		return
	}
	lift := command.GetUnsupervise()
	if m.repeats(lift.Ticket, lift.Scope, result) {
		return
	}
	pool := lift.Scope.Name
	m.supervised[pool] = slices.DeleteFunc(m.supervised[pool], func(kind string) bool { return slices.Contains(lift.Kinds, kind) })
	m.seen["supervision lifted"] += len(result.Stop.Lifted)
	m.seen["supervision kept"] += len(m.supervised[pool])
	if len(m.supervised[pool]) == 0 {
		delete(m.supervised, pool)
	}
}

// compareSupervisions shows that nothing else changes them: no resume, apply, recovery or restore.
func (m *model) compareSupervisions(s *state.State) {
	got := map[string][]string{}
	for _, record := range s.Supervisions() {
		got[record.Hold.Scope.Name] = append(got[record.Hold.Scope.Name], record.Hold.Kind)
	}
	m.require(maps.EqualFunc(got, m.supervised, slices.Equal), "%v are supervised, want %v", got, m.supervised)
}
