package state_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

type modelDrain struct {
	// sequence is learnt at the end of the drain's batch. No expiry drawn before then can name it.
	sequence                  uint64
	timed, expired, releasing bool
}

func (n *modelNode) releasing() bool { return n.drain != nil && n.drain.releasing }

func (m *model) acceptDrain(command *wire.Command) {
	switch kind := command.GetKind().(type) {
	case *wire.Command_DrainNode:
		node := m.nodes[kind.DrainNode.Name]
		m.require(!node.revoked && !node.releasing(), "a revoked or released node was drained")
		node.drain = &modelDrain{timed: kind.DrainNode.Deadline != nil}
		m.retire("drain", m.warmIn("node "+kind.DrainNode.Name)...)
	case *wire.Command_CancelDrain:
		node := m.nodes[kind.CancelDrain.Name]
		m.require(!node.releasing(), "a node that may be half erased was given back to its tenant")
		if node.drain != nil {
			m.seen["drain cancelled"]++
		}
		node.drain = nil
	case *wire.Command_ExpireDrain:
		node, sequence := m.nodes[kind.ExpireDrain.Name], kind.ExpireDrain.Sequence
		if node == nil || node.drain == nil || !node.drain.timed || sequence == 0 || node.drain.sequence != sequence {
			m.seen["stale expiry"]++
			return
		}
		node.drain.expired = true
		m.stopOverdue(false)
	case *wire.Command_ReleaseNode:
		name := kind.ReleaseNode.Name
		if node := m.nodes[name]; !m.erased[name] {
			m.require(node.drain != nil && len(m.vmsOn(name)) == 0 && !node.revoked && (node.releasing() || m.holds["node "+name] == nil),
				"node %s was released though it was not drained and empty, or was held", name)
			node.drain.releasing = true
		}
	case *wire.Command_RecordErasure:
		name := kind.RecordErasure.Name
		m.require(m.nodes[name].releasing() && !m.nodes[name].revoked && string(kind.RecordErasure.KeyHash) == name, "node %s left without being released", name)
		m.removeNode(name, false)
		m.erased[name] = true
		m.seen["node erased"]++
	}
}

// stopOverdue keeps the promise that past a deadline a session is either held or stopping.
func (m *model) stopOverdue(resumed bool) {
	for name, node := range m.nodes {
		for _, s := range m.on(name) {
			switch {
			case node.drain == nil || !node.drain.expired || s.stopped || s.revoked || s.lost:
			case len(m.holdsOver(s)) > 0:
				m.seen["spared by a drain"]++
			case resumed:
				s.stopped, s.withoutThaw = true, true
				m.seen["stopped on resume"]++
			default:
				s.stopped = true
				m.seen["stopped by a drain"]++
			}
		}
	}
}

func (m *model) compareDrains(s *state.State) {
	m.require(len(s.Nodes()) == len(m.nodes), "there are %d nodes, want %d", len(s.Nodes()), len(m.nodes))
	for _, node := range s.Nodes() {
		got, want := s.DrainOf(node), m.nodes[node.Name].drain
		m.require((got == nil) == (want == nil), "node %s has drain %v, want %+v", node.Name, got, want)
		if want != nil {
			want.sequence = got.Sequence
			m.require(*want == modelDrain{got.Sequence, got.Deadline != nil, got.Expired, got.Releasing}, "node %s has drain %v, want %+v", node.Name, got, want)
		}
	}
	for _, name := range nodeNames {
		m.require((s.ReleaseOf(name).GetErasedAt() != nil) == m.erased[name], "the release of node %s is %v", name, s.ReleaseOf(name))
	}
}

// expiry is what the leader would propose for the one drain that there is.
func (r *rig) expiry() (command *wire.Command) {
	r.store.Read(func(s *state.State) {
		for standing := range s.Drains() {
			command = expire(standing.GetNode(), standing.GetSequence())
		}
	})
	return command
}

func TestOnlyTheExpiryOfTheStandingDrainStopsSessions(t *testing.T) {
	r := newFleet(t, roomy())
	r.run("s", "a/x")
	r.must(drain("n1", new(time.Minute)))
	replaced := r.expiry()
	r.must(drain("n1", new(time.Hour)))
	cancelled := r.expiry()
	r.now = r.now.AddDate(1, 0, 0)
	r.must(replaced, cancelDrain("n1"), cancelled, drain("n1", nil))
	r.must(r.expiry())
	r.expect("s:running")

	r.must(drain("n1", new(time.Hour)))
	r.must(r.expiry(), cancelDrain("n1"))
	r.expect("s:stopping")
}

func TestADrainEndsAHeldSessionOnlyWhenItsLastHoldIsLifted(t *testing.T) {
	r := newFleet(t, roomy())
	r.run("held", "a/x")
	r.run("free", "b/x")
	r.must(pause("session held"), pause("tenant a"), drain("n1", new(time.Minute)))
	r.must(r.expiry(), resume("tenant a"))
	r.expect("held:paused free:stopping")

	r.store = restored(t, encode(t, r.store.Snapshot()))
	r.must(resume("session held"))
	var told follower
	r.store.Read(func(s *state.State) { told.catchUp(s, s.Nodes()[0]) })
	if held, free := told.assignments["held"].GetTermination(), told.assignments["free"].GetTermination(); !held.GetWithoutThaw() || free.GetGrace().AsDuration() != 10*time.Second {
		t.Errorf("the orders are %v and %v, want one without a thaw and one that keeps its grace", held, free)
	}
}

func TestTheOldestReleasesAreForgotten(t *testing.T) {
	r := newFleet(t, roomy())
	for i := range 1025 {
		name := fmt.Sprint("old", i)
		r.addNode(name, "claimable")
		r.must(drain(name, nil), release(name), erased(name, name))
	}
	r.refused(api.RefusalNotDrained, release("n1"))
	restored(t, encode(t, r.store.Snapshot())).Read(func(s *state.State) {
		if s.ReleaseOf("old0") != nil || s.ReleaseOf("old1").GetErasedAt() == nil {
			t.Error("the releases that are kept are not the latest 1024")
		}
	})
}
