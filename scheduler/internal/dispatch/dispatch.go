// Package dispatch is the leader's loop that moves sessions from the queue onto nodes. It only
// proposes: the state machine checks each placement again before it counts.
package dispatch

import (
	"context"
	"sync"
	"sync/atomic"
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
	// maxPlan bounds one pass, which keeps the state locked, and so how long it can delay a stop:
	// about as long as the largest create does.
	maxPlan = 2048
	// retryPeriod catches what no event announces: a failed commit, or a reserved node that went away.
	retryPeriod = time.Second
	maxRest     = 100 * time.Millisecond
	// giveWayRest is how many times as long as it took to look for warm VMs in the way passes before the next look.
	giveWayRest = 20
)

// Dispatcher places waiting sessions, and says why it has not.
type Dispatcher struct {
	state    *state.Store
	raft     *raftstore.Store
	presence *nodesync.Presence
	log      zerolog.Logger

	mu      sync.Mutex // taken before the state's lock
	planner *queue.Planner
	// planningAhead is set from when Create plans for a session until its entry has been applied.
	planningAhead atomic.Bool

	// The rest is Run's alone.
	warmRetries warmRetries
	nextGiveWay time.Time
	// giveWayDue is nil unless the last pass has put that off.
	giveWayDue <-chan time.Time
}

// New returns a dispatcher that does nothing until Run.
func New(store *state.Store, raft *raftstore.Store, presence *nodesync.Presence, log zerolog.Logger) *Dispatcher {
	return &Dispatcher{state: store, raft: raft, presence: presence, log: log, planner: queue.NewPlanner(), warmRetries: warmRetries{}}
}

// Run plans again after every change, until ctx ends.
func (d *Dispatcher) Run(ctx context.Context) {
	retry := time.NewTicker(retryPeriod)
	defer retry.Stop()
	for {
		began := time.Now()
		plan, changed := d.plan()
		// Each pass costs by the length of the queue. One that leaves no work undone is followed by as
		// long a rest, so that a stream of small changes cannot keep a whole CPU busy.
		rested := time.Now()
		if plan.Len() < maxPlan {
			rested = rested.Add(time.Since(began))
		}
		if plan.Len() > 0 {
			result, err := d.raft.Propose(ctx, Command(plan, newWarmID))
			d.log.Debug().Err(err).Int("planned", plan.Len()).Strs("placed", result.Sessions).Msg("proposed placements")
			if result.Accepted == 0 {
				// Its own entry is a change, so a plan that keeps being refused would otherwise spin.
				changed = d.state.Read(func(*state.State) {})
			}
		}
		select {
		case <-changed:
		case <-d.presence.Improved():
		case <-d.giveWayDue:
		case <-retry.C:
		case <-ctx.Done():
			return
		}
		time.Sleep(min(time.Until(rested), maxRest))
	}
}

func (d *Dispatcher) plan() (plan queue.Plan, changed <-chan struct{}) {
	d.mu.Lock()
	defer d.mu.Unlock()
	// The queue may change while it is gathered. What is then planned in vain is refused, and planned again.
	changed = d.state.Read(func(*state.State) {})
	round := d.planner.Gather(d.waiting)
	d.state.Exclusive(func(s *state.State) {
		began := time.Now()
		idle := queue.Idle{Wakes: d.wakes(s), Shortfalls: d.shortfalls(s, began), GiveWay: !s.HasWarm() || !began.Before(d.nextGiveWay)}
		plan = round.Plan(s.Placer(), d.exclude(s), maxPlan, idle)
		if idle.GiveWay {
			d.nextGiveWay, d.giveWayDue = began.Add(min(giveWayRest*time.Since(began), retryPeriod)), nil
		} else {
			d.giveWayDue = time.After(time.Until(d.nextGiveWay))
		}
	})
	return plan, changed
}

// Command returns a plan as the log has it. NewID names each new warm VM.
func Command(plan queue.Plan, newID func() string) *wire.Command {
	encode := func(decisions []queue.Decision) []*wire.PlacedSession {
		encoded := make([]*wire.PlacedSession, len(decisions))
		for i, decision := range decisions {
			encoded[i] = &wire.PlacedSession{Session: decision.Session, Placement: wire.NewPlacement(decision.Placement)}
		}
		return encoded
	}
	command := &wire.PlaceSessions{Wakes: encode(plan.Wakes), Sessions: encode(plan.Sessions), Retire: plan.Retire}
	for _, vm := range plan.Warm {
		command.Warm = append(command.Warm, &wire.PlacedWarmVM{Id: newID(), Pool: vm.Pool, Placement: wire.NewPlacement(vm.Placement)})
	}
	return &wire.Command{Kind: &wire.Command_PlaceSessions{PlaceSessions: command}}
}

func (d *Dispatcher) waiting(yield func(queue.Entry) bool) {
	for s, session := range d.state.WalkPending() {
		if !s.Held(session) && !yield(entryOf(s, session)) {
			return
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
