package state_test

import (
	"fmt"
	"math"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

func (m *model) recover(command *wire.Recover) {
	m.seen["recovered"]++
	clear(m.grants)
	m.retire("recovery", m.warm...)
	for _, node := range m.nodes {
		node.unheard, node.suspended = true, node.partition.Tenancy == "claimable"
	}
	number := 0
	for _, pool := range poolNames {
		if m.pool(pool) == nil {
			continue
		}
		scope, standing := "pool "+pool, uint32(0)
		for _, hold := range m.holds[scope] {
			if hold.kind == api.HoldRestore {
				standing++
			}
		}
		if number++; standing < m.limits.HoldsPerScope {
			m.holds[scope] = append(m.holds[scope], &modelHold{id: fmt.Sprint("h-", command.Operator.Name, "-", number), kind: api.HoldRestore, born: m.tick()})
		}
	}
	for _, s := range m.live {
		if s.started || s.revoked || s.lost {
			continue
		}
		m.seen["lost in a recovery"]++
		delete(m.holds, "session "+s.id)
		if s.lost = true; s.place == nil {
			m.end(s, api.SessionLost)
		}
	}
}

func (m *model) raiseEpoch(command *wire.RaiseEpoch, after *state.State) {
	if node := m.nodes[command.Node]; node != nil && node.unheard {
		node.unheard = false
		m.seen["first word"]++
	}
	m.require(command.Seen.Compare(after.Position()) <= 0 && after.Position().Epoch < math.MaxInt64, "a node has seen %v, and the state is at %v", command.Seen, after.Position())
}

func (m *model) confirmNode(command *wire.ConfirmNode) {
	node := m.nodes[command.Name]
	if command.ClaimedBy != "" && command.ClaimedBy != node.claimedBy {
		m.require(node.suspended && node.claimedBy == "", "P1: node %s of %q was given to %s", command.Name, node.claimedBy, command.ClaimedBy)
		node.claimedBy = command.ClaimedBy
	}
	node.suspended = false
}

func (m *model) compareRecovery(s *state.State) {
	for _, node := range s.Nodes() {
		want := m.nodes[node.Name]
		unheard, _ := s.CheckSeen(node.Name, nil, 0)
		m.require(s.Suspended(node) == want.suspended && unheard == want.unheard, "that node %s is suspended is %t, and unheard %t; want %+v", node.Name, s.Suspended(node), unheard, want)
	}
}

// recovery mostly confirms the pools at once, or the rest of the history would have little to do.
func (g *generator) recovery() (commands []*wire.Command) {
	if g.oneIn(2) {
		g.ids++
		commands = append(commands, recoverFleet(fmt.Sprint("recovery", g.ids)))
		for _, pool := range poolNames {
			if !g.oneIn(6) {
				commands = append(commands, resume("pool "+pool))
			}
		}
	}
	epoch := g.epoch()
	for _, name := range nodeNames {
		commands = append(commands,
			raiseEpoch(pick(g, nodeNames...), pick(g, 0, epoch, epoch+3, epoch*2, math.MaxUint64), pick[uint64](g, 1, math.MaxUint64)),
			confirmNode(pick(g, name, name, name, "n1"), pick(g, "", "a", "a", "b", "b")))
	}
	return commands
}
