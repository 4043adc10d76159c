package dispatch

import (
	"cmp"
	"math"
	"strings"

	"connectrpc.com/connect"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/placement"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/queue"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// PlanNomadTask finds room on the spec's node for a session that cannot wait in the queue, or says why
// there is none. It follows the same rules as a plan, and takes nothing that is kept for a waiting session.
func (d *Dispatcher) PlanNomadTask(id string, spec *pb.SessionSpec) (placement.Placement, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return state.Query(d.state, func(s *state.State) (placement.Placement, error) {
		if err := s.CheckNomadTask(spec); err != nil {
			return placement.Placement{}, err
		}
		youngest := queue.Entry{Seq: math.MaxUint64, Request: s.Request(&state.Session{ID: id, Spec: spec})}
		if where, ok := d.planner.Place(s.Placer(), youngest, d.exclude(s)); ok {
			return where, nil
		}
		return placement.Placement{}, refuseRoom(spec, d.planner.Explain(s.Placer(), youngest, d.exclude(s)))
	})
}

// refuseRoom says nothing of the other nodes, which the caller has no right to know of.
func refuseRoom(spec *pb.SessionSpec, verdict placement.Explanation) error {
	code, causes := connect.CodeResourceExhausted, []string{}
	for _, obstacle := range verdict.Obstacles {
		switch obstacle.Rule {
		case placement.RuleRequiredNode:
			continue
		case placement.RuleCores, placement.RuleMemory, placement.RuleCPUIsolation, placement.RuleNodeReserved, placement.RuleNodeWaking, placement.RuleParked,
			placement.RuleQuotaSessions, placement.RuleQuotaVCPUs, placement.RuleQuotaCores, placement.RuleQuotaMemory,
			placement.RuleQuotaClaimedNodes, placement.RuleQuotaReserved:
		default:
			code = connect.CodeFailedPrecondition
		}
		causes = append(causes, obstacle.Rule.Describe())
	}
	return transport.Errorf(code, "cannot place a session of pool %s on node %s: %s", spec.GetPool(), spec.GetNode(),
		cmp.Or(strings.Join(causes, ". "), "the node offers no capacity; see `bulkhead node show`"))
}
