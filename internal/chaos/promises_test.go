package chaos

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/simnode"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

// These checks judge what the simulated nodes did. They share no code with the placer.

// begins is true of the first event of a session or a warm VM.
func begins(event simnode.Event) bool {
	return event.Kind == simnode.Started || event.Kind == simnode.Booted
}

func takesCores(event simnode.Event) bool { return begins(event) || event.Kind == simnode.Woken }

func checkRunsOnce(events []simnode.Event) error {
	started := map[string]simnode.Event{}
	for _, event := range events {
		if !begins(event) {
			continue
		}
		if first, again := started[event.Session]; again {
			return fmt.Errorf("a session ran twice: %+v, and %+v", first, event)
		}
		started[event.Session] = event
	}
	return nil
}

// checkClaims demands that a session's warm VM was ready on its node, for its pool, and is nobody else's.
func checkClaims(events []simnode.Event) (claims int, err error) {
	ready := map[string]simnode.Event{}
	for _, event := range events {
		switch {
		case event.Kind == simnode.Parked:
			ready[event.Session] = event
		case event.Kind == simnode.Ended && event.Cause == simnode.Revoked:
			delete(ready, event.Session)
		}
		if event.Kind != simnode.Started || event.WarmVM == "" {
			continue
		}
		booted := slices.ContainsFunc(events, func(e simnode.Event) bool { return e.Kind == simnode.Booted && e.Session == event.WarmVM })
		if vm := ready[event.WarmVM]; !booted || vm.Node != event.Node || vm.Pool != event.Pool {
			return claims, fmt.Errorf("a session was given a VM that is used, retired or not its pool's: %+v", event)
		}
		delete(ready, event.WarmVM)
		claims++
	}
	return claims, nil
}

// checkPartitions is P1. A claimable node keeps its first tenant, since no test releases one.
func checkPartitions(events []simnode.Event, nodes []nodeSpec, sensitivityOf func(pool string) string) error {
	for _, node := range nodes {
		owner := node.Tenancy
		for _, event := range events {
			if !begins(event) || event.Node != node.Name {
				continue
			}
			tenant, _, _ := strings.Cut(event.Pool, "/")
			if owner == placement.Claimable {
				owner = tenant
			}
			if sensitivityOf(event.Pool) != node.Sensitivity || owner != placement.Shared && owner != tenant {
				return fmt.Errorf("P1 is broken on a %s node of %s: %+v", node.Sensitivity, owner, event)
			}
		}
	}
	return nil
}

// checkCores is P2. A frozen session still has its cores, and a parked one has none.
func checkCores(events []simnode.Event, nodes []nodeSpec) error {
	for _, node := range nodes {
		alive := map[string]simnode.Event{}
		for _, event := range events {
			switch {
			case event.Node != node.Name:
			case event.Kind == simnode.Ended || event.Kind == simnode.Parked:
				delete(alive, event.Session)
			case takesCores(event) && len(event.CPUs) == 0:
				return fmt.Errorf("P2 is broken by a session with no CPUs of its own: %+v", event)
			case takesCores(event):
				for _, other := range alive {
					related := event.Pool == other.Pool && event.Group == other.Group && event.Group != ""
					if !related && shareACore(node.Topology, event.CPUs, other.CPUs) {
						return fmt.Errorf("P2 is broken: %+v shares a core with %+v", event, other)
					}
				}
				alive[event.Session] = event
			}
		}
	}
	return nil
}

func shareACore(topology simnode.Topology, these, those []int) bool {
	return slices.ContainsFunc(these, func(this int) bool {
		return slices.ContainsFunc(those, func(that int) bool { return topology.CoreOf(this) == topology.CoreOf(that) })
	})
}

// stint is a time during which a session or a warm VM ran.
type stint struct {
	session  string
	from, to time.Duration
}

func stintsByPool(events []simnode.Event) map[string][]*stint {
	pools, open := map[string][]*stint{}, map[string]*stint{}
	for _, event := range events {
		switch event.Kind {
		case simnode.Started, simnode.Booted, simnode.Thawed, simnode.Woken:
			open[event.Session] = &stint{event.Session, event.At, never}
			pools[event.Pool] = append(pools[event.Pool], open[event.Session])
		case simnode.Frozen, simnode.Parked, simnode.Ended:
			if running := open[event.Session]; running != nil {
				running.to = event.At
				delete(open, event.Session)
			}
		}
	}
	return pools
}

// checkStopsHold is P4: from when a receipt is confirmed or its deadline passes, until a resume is
// sent, nothing in the pool runs. It returns how many stops lasted long enough to be judged.
func checkStopsHold(history []operation, events []simnode.Event) (judged int, err error) {
	stints := stintsByPool(events)
	for pool, history := range byPool(history) {
		for _, op := range history {
			if op.outcome != done || op.verb != pause && op.verb != revoke {
				continue
			}
			lifted := firstLift(history, op)
			if min(lifted, host.Uptime()) <= op.inForce {
				continue
			}
			judged++
			for _, ran := range stints[pool] {
				if ran.from < lifted && ran.to > op.inForce {
					return judged, fmt.Errorf("P4 is broken: session %s ran from %.3f to %.3f, though %q held pool %s from %.3f:%s",
						ran.session, ran.from.Seconds(), ran.to.Seconds(), op, pool, op.inForce.Seconds(), describe(history))
				}
			}
		}
	}
	return judged, nil
}
