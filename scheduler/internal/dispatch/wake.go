package dispatch

import (
	"fmt"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/placement"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/queue"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// wakes leaves out a node that is not in touch, whose sessions would be charged for cores that they cannot use.
func (d *Dispatcher) wakes(s *state.State) (wakes []queue.Wake) {
	for _, session := range s.Waking() {
		if node := session.Placement.Node; d.presence.InTouch(node) {
			wakes = append(wakes, queue.Wake{Request: session.Pool.Request(session.ID, session.Spec), Node: node})
		}
	}
	return wakes
}

func (d *Dispatcher) explainWake(s *state.State, session *state.Session, explanation *pb.Explanation) {
	node := session.Placement.Node
	for _, other := range s.Waking() {
		if other == session {
			break
		}
		if other.Placement.Node == node {
			explanation.QueuedAhead++
		}
	}
	_, rule := s.Placer().PlaceWake(session.ID)
	switch {
	case !d.presence.InTouch(node):
		rule = placement.RuleNodeUnreachable
	case rule == "" && explanation.GetQueuedAhead() > 0:
		rule = placement.RuleNodeWaking
	case rule == "":
		return
	}
	detail := rule.Describe()
	if rule == placement.RuleCores {
		detail = "too few of its cores are free; the next ones that a session parks or ends on go to parked sessions, before any new one"
	}
	explanation.NodesConsidered = 1
	explanation.Obstacles = append(explanation.Obstacles, &pb.Obstacle{
		Rule: string(rule), Detail: fmt.Sprintf("it is parked, and waits to wake on node %s: %s", node, detail),
	})
}
