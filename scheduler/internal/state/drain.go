package state

import (
	"bytes"
	"iter"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// keptReleases is how many confirmed releases can be asked about after their nodes are gone.
const keptReleases = 1024

// DrainOf returns the node's drain, or nil.
func (s *State) DrainOf(node *Node) *wire.DrainRecord { return s.drains[node.Name] }

// Drains yields every drain, in no order.
func (s *State) Drains() iter.Seq[*wire.DrainRecord] { return maps.Values(s.drains) }

// DrainState returns the word for the state of a node that has a drain.
func (s *State) DrainState(node *Node) string {
	switch {
	case s.DrainOf(node).GetReleasing():
		return api.NodeReleasing
	case node.Empty():
		return api.NodeDrained
	}
	return api.NodeDraining
}

func describeDrain(drain *wire.DrainRecord) *pb.Drain {
	if drain == nil {
		return nil
	}
	return &pb.Drain{Who: drain.GetWho(), StartedAt: timestamp(drain.GetStartedUnixNano()), Deadline: drain.GetDeadline(), Expired: drain.GetExpired()}
}

func refuseDraining(drain *wire.DrainRecord) error {
	fix := ", or run `bulkhead node drain " + drain.GetNode() + " --cancel`"
	if drain.GetReleasing() {
		fix = ""
	} else if drain.GetByNomad() {
		return refuse(api.RefusalNodeDraining, "cannot create a session on node %s: Nomad has drained it; choose another node, or make it eligible in Nomad", drain.GetNode())
	}
	return refuse(api.RefusalNodeDraining, "cannot create a session on node %s: an operator has drained it; choose another node%s", drain.GetNode(), fix)
}

// checkDrainable refuses to change the drain of a node that will never take work again.
func (s *State) checkDrainable(name string) error {
	node, err := s.Node(name)
	switch {
	case err != nil:
		return err
	case node.Revoked:
		return refuseRevoked(node)
	case s.DrainOf(node).GetReleasing():
		return refuse(api.RefusalNodeReleasing, "node %s is being released, and may have begun to erase itself; `bulkhead node release %[1]s` waits for that", name)
	}
	return nil
}

func (s *State) drainNode(command *wire.DrainNode) error {
	if err := s.checkDrainable(command.GetName()); err != nil {
		return err
	}
	s.drains[command.GetName()] = &wire.DrainRecord{
		Node: command.GetName(), Sequence: s.nextSequence(), Who: command.GetWho(), StartedUnixNano: s.now,
		Deadline: command.GetDeadline(), Grace: command.GetGrace(),
	}
	s.retireIn(s.nodes[command.GetName()].scope(), "its node is being drained")
	return nil
}

func (s *State) cancelDrain(name string) error {
	if err := s.checkDrainable(name); err != nil {
		return err
	}
	delete(s.drains, name)
	return nil
}

// expireDrain compares no times: the leader has counted the deadline on a clock that does not step.
// It spares held sessions, which may be evidence.
func (s *State) expireDrain(command *wire.ExpireDrain) {
	drain := s.drains[command.GetName()]
	if drain.GetDeadline() == nil || drain.GetExpired() || drain.GetSequence() != command.GetSequence() {
		return
	}
	drain = proto.CloneOf(drain)
	drain.Expired, s.drains[drain.GetNode()] = true, drain
	order := &wire.Termination{Grace: drain.GetGrace()}
	for _, session := range s.nodes[drain.GetNode()].sortedSessions() {
		if !s.Held(session) {
			s.terminate(session, order, drainReason(drain))
		}
	}
}

// stopOverdue stops the sessions on these nodes that only a hold had kept past a drain's deadline.
// It is part of the resume, so that no node hears of the one without the other.
func (s *State) stopOverdue(nodes map[string]int) {
	order := &wire.Termination{WithoutThaw: true}
	for _, name := range slices.Sorted(maps.Keys(nodes)) {
		if !s.drains[name].GetExpired() {
			continue
		}
		for _, session := range s.nodes[name].sortedSessions() {
			if session.Termination == nil && !s.Held(session) {
				s.terminate(session, order, drainReason(s.drains[name]))
			}
		}
	}
}

func drainReason(drain *wire.DrainRecord) string {
	return "stopped at the deadline of an operator's drain of node " + drain.GetNode()
}

// ReleaseOf returns the release of a node, under way or lately confirmed, or nil.
func (s *State) ReleaseOf(name string) *pb.NodeRelease {
	if node := s.nodes[name]; node != nil && !node.Revoked && s.DrainOf(node).GetReleasing() {
		return &pb.NodeRelease{Name: name, Partition: node.Grant.GetPartition(), ClaimedBy: s.claimOf(node)}
	}
	if at := slices.IndexFunc(s.releases, func(r *pb.NodeRelease) bool { return r.GetName() == name }); at >= 0 {
		return s.releases[at]
	}
	return nil
}

// forgetRelease keeps a node's erasure from being taken for that of the next one of its name.
func (s *State) forgetRelease(name string) {
	s.releases = slices.DeleteFunc(s.releases, func(r *pb.NodeRelease) bool { return r.GetName() == name })
}

func (s *State) releaseNode(name string) error {
	if s.ReleaseOf(name) != nil {
		return nil
	}
	node, err := s.Node(name)
	switch {
	case err != nil:
		return err
	case node.Revoked:
		return refuseRevoked(node)
	case s.DrainOf(node) == nil:
		return refuse(api.RefusalNotDrained, "cannot release node %s: it is not drained; run `bulkhead node drain %[1]s` first", name)
	case !node.Empty():
		return refuse(api.RefusalNotDrained, "cannot release node %s: it still has sessions; wait for them to end, or run `bulkhead node drain %[1]s --deadline 0s` to stop them", name)
	case s.NodeHeld(node): // Its logs may be evidence, and its removal would take the hold with it.
		return refuseHeld("release node "+name, s.holdsOnNode(name))
	}
	drain := proto.CloneOf(s.DrainOf(node))
	drain.Releasing, s.drains[name] = true, drain
	s.touchNode(node)
	return nil
}

// CheckErasure refuses the confirmation of any node but one that was released.
func (s *State) CheckErasure(erasure *wire.RecordErasure) error {
	node, err := s.Node(erasure.GetName())
	switch {
	case err != nil:
		return err
	case node.Revoked:
		return refuseRevoked(node)
	case !s.DrainOf(node).GetReleasing() || !bytes.Equal(node.KeyHash, erasure.GetKeyHash()):
		return refuse(api.RefusalNotDrained, "node %s is not being released; run `bulkhead node drain %[1]s`, then `bulkhead node release %[1]s`", node.Name)
	}
	return nil
}

func (s *State) recordErasure(erasure *wire.RecordErasure) error {
	if err := s.CheckErasure(erasure); err != nil {
		return err
	}
	release := s.ReleaseOf(erasure.GetName())
	if err := s.removeNode(&wire.RemoveNode{Name: erasure.GetName()}); err != nil {
		return err
	}
	release.ErasedAt = timestamp(s.now)
	s.releases = append(s.releases[max(0, len(s.releases)+1-keptReleases):], release)
	return nil
}
