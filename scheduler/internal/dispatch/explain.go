package dispatch

import (
	"fmt"
	"strings"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/placement"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// ruleNoNodes is the obstacle in a fleet where no node offers anything.
const ruleNoNodes = "no_nodes"

// Explain says what is in a session's way, by the same rules that a plan follows.
func (d *Dispatcher) Explain(caller authz.Caller, id string) (*pb.Explanation, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return state.Query(d.state, func(s *state.State) (*pb.Explanation, error) {
		session, err := caller.Session(s, id)
		if err != nil {
			return nil, err
		}
		explanation := &pb.Explanation{Id: id, State: s.StateOf(session)}
		for _, hold := range s.HoldsOver(session) {
			explanation.Obstacles = append(explanation.Obstacles, &pb.Obstacle{Rule: api.RefusalHeld, Detail: describeHold(caller, hold)})
		}
		if session.Pending() {
			d.explainWait(s, session, explanation)
		} else if s.MayWake(session) {
			d.explainWake(s, session, explanation)
		}
		explanation.Summary = d.summarize(s, session, explanation)
		return explanation, nil
	})
}

func describeHold(caller authz.Caller, hold *pb.Hold) string {
	if caller.Confined() {
		hold = state.ForTenants(hold)
	}
	return fmt.Sprintf("%s is held, %s", fleet.ScopeOf(hold.GetScope()), state.Account(hold))
}

func (d *Dispatcher) explainWait(s *state.State, session *state.Session, explanation *pb.Explanation) {
	for other := range s.Pending() {
		if other == session {
			break
		}
		if other.Tenant() == session.Tenant() {
			explanation.QueuedAhead++
		}
	}
	addObstacles(explanation, d.planner.Explain(s.Placer(), entryOf(s, session), d.exclude(s)))
}

func addObstacles(explanation *pb.Explanation, verdict placement.Explanation) {
	explanation.NodesConsidered = uint32(verdict.Nodes)
	if verdict.Nodes == 0 {
		explanation.Obstacles = append(explanation.Obstacles, &pb.Obstacle{
			Rule: ruleNoNodes, Detail: "no node offers any capacity; see `bulkhead node list`, or join one",
		})
	}
	if verdict.Fits {
		return
	}
	for _, obstacle := range verdict.Obstacles {
		explanation.Obstacles = append(explanation.Obstacles, &pb.Obstacle{
			Rule: string(obstacle.Rule), Nodes: uint32(obstacle.Nodes), Detail: obstacle.Rule.Describe(),
		})
	}
}

func describePull(node string, pull *wire.ImagePull) string {
	if pull.GetFetchedBytes() >= pull.GetTotalBytes() {
		return fmt.Sprintf("node %s is unpacking its image", node)
	}
	const mebibyte = 1 << 20
	return fmt.Sprintf("node %s is pulling its image: %.1f of %.1f MiB", node, float64(pull.GetFetchedBytes())/mebibyte, float64(pull.GetTotalBytes())/mebibyte)
}

func causesOf(explanation *pb.Explanation) (causes []string) {
	for _, obstacle := range explanation.GetObstacles() {
		cause := obstacle.GetDetail()
		if obstacle.GetNodes() > 0 {
			cause = fmt.Sprintf("%d of %d nodes: %s", obstacle.GetNodes(), explanation.GetNodesConsidered(), cause)
		}
		causes = append(causes, cause)
	}
	return causes
}

func (d *Dispatcher) summarize(s *state.State, session *state.Session, explanation *pb.Explanation) string {
	switch causes := causesOf(explanation); {
	case len(causes) > 0:
		return strings.Join(causes, ". ")
	case session.Pending():
		return "it fits, and waits for its turn"
	case s.MayWake(session):
		return "it is waking on node " + session.Placement.Node
	case explanation.GetState() == api.SessionParked:
		return fmt.Sprintf("it is parked on node %s; an exec, a copy, a forward or `bulkhead session wake %s` wakes it", session.Placement.Node, session.ID)
	case session.Ended() || session.Termination != nil:
		return s.Fate(session)
	case explanation.GetState() == api.SessionStarting:
		if pull := d.presence.PullOf(session.Placement.Node, session.Tenant(), session.Pool.Spec.GetImage()); pull != nil {
			return describePull(session.Placement.Node, pull)
		}
	}
	return fmt.Sprintf("it is %s on node %s", explanation.GetState(), session.Placement.Node)
}
