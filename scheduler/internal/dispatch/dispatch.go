// Package dispatch is the leader's loop that moves sessions from the queue onto nodes. It only
// proposes: the state machine checks each placement again before it counts.
package dispatch

import (
	"context"
	"iter"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/placement"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/nodesync"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/queue"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/raftstore"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	// maxPlan bounds one pass, which keeps the state locked, and so how long it can delay a stop.
	maxPlan = 1024
	// retryPeriod catches what no event announces: a failed commit, or a reserved node that went away.
	retryPeriod = time.Second
)

// Dispatcher places waiting sessions, and says why it has not.
type Dispatcher struct {
	state    *state.Store
	raft     *raftstore.Store
	presence *nodesync.Presence
	log      zerolog.Logger

	mu      sync.Mutex // taken before the state's lock
	planner *queue.Planner
}

// New returns a dispatcher that does nothing until Run.
func New(store *state.Store, raft *raftstore.Store, presence *nodesync.Presence, log zerolog.Logger) *Dispatcher {
	return &Dispatcher{state: store, raft: raft, presence: presence, log: log, planner: queue.NewPlanner()}
}

// Run plans again after every change, until ctx ends.
func (d *Dispatcher) Run(ctx context.Context) {
	retry := time.NewTicker(retryPeriod)
	defer retry.Stop()
	for {
		plan, changed := d.plan()
		if len(plan.GetSessions()) > 0 {
			result, err := d.raft.Propose(ctx, &wire.Command{Kind: &wire.Command_PlaceSessions{PlaceSessions: plan}})
			d.log.Debug().Err(err).Int("planned", len(plan.GetSessions())).Strs("placed", result.Sessions).Msg("proposed placements")
			if len(result.Sessions) == 0 {
				// Its own entry is a change, so a plan that keeps being refused would otherwise spin.
				changed = d.state.Read(func(*state.State) {})
			}
		}
		select {
		case <-changed:
		case <-d.presence.Improved():
		case <-retry.C:
		case <-ctx.Done():
			return
		}
	}
}

func (d *Dispatcher) plan() (*wire.PlaceSessions, <-chan struct{}) {
	d.mu.Lock()
	defer d.mu.Unlock()
	var decisions []queue.Decision
	changed := d.state.Exclusive(func(s *state.State) {
		decisions = d.planner.Plan(s.Placer(), waiting(s), d.exclude(s), maxPlan)
	})
	plan := &wire.PlaceSessions{}
	for _, decision := range decisions {
		plan.Sessions = append(plan.Sessions, &wire.PlacedSession{Session: decision.Session, Placement: wire.NewPlacement(decision.Placement)})
	}
	return plan, changed
}

func waiting(s *state.State) iter.Seq[queue.Entry] {
	return func(yield func(queue.Entry) bool) {
		for session := range s.Pending() {
			if !s.Held(session) && !yield(entryOf(s, session)) {
				return
			}
		}
	}
}

func entryOf(s *state.State, session *state.Session) queue.Entry {
	return queue.Entry{Seq: session.Sequence, Request: s.Request(session)}
}

var exclusions = map[string]placement.Rule{
	api.NodeRevoked:     placement.RuleNodeHeld,
	api.NodeSuspended:   placement.RuleNodeHeld,
	api.NodePaused:      placement.RuleNodeHeld,
	api.NodeDraining:    placement.RuleNodeDraining,
	api.NodeDrained:     placement.RuleNodeDraining,
	api.NodeReleasing:   placement.RuleNodeDraining,
	api.NodeUnreachable: placement.RuleNodeUnreachable,
	api.NodeUnfit:       placement.RuleNodeUnfit,
}

func (d *Dispatcher) exclude(s *state.State) placement.Exclude {
	return func(name string) placement.Rule {
		node, err := s.Node(name)
		if err != nil {
			return placement.RuleNodeUnreachable
		}
		word, _ := d.presence.StateOf(s, node)
		return exclusions[word]
	}
}
