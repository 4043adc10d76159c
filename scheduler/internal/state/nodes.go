package state

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// Node is a host that has joined.
type Node struct {
	Name string
	// KeyHash is that of the key that the node joined with, which it soon replaces.
	KeyHash []byte
	Grant   *wire.JoinGrant
	Joined  int64
	// Offer is nil until the node has registered. Its capacity is the last one that was accepted.
	Offer *wire.RegisterRequest
	// Problem says why the latest capacity was not.
	Problem string
	Revoked bool

	// changedIndex and changedAt are of the entry that last changed what the node must enforce.
	changedIndex uint64
	changedAt    int64
	// sessionsIndex is of the last such entry that did more than add or lift wide holds.
	sessionsIndex uint64
	sessions      map[string]*Session
	// perPool counts the sessions, and keepRunning those of them that the end of a lease may not freeze.
	perPool, keepRunning map[string]int
	warm                 map[string]*WarmVM
	// warmFailures is by pool. It is replaced, never modified.
	warmFailures map[string]*wire.WarmFailure
}

// Sessions counts those that the node has yet to confirm gone.
func (n *Node) Sessions() int { return len(n.sessions) }

// Empty reports whether the node has confirmed every VM gone, warm ones too.
func (n *Node) Empty() bool { return len(n.sessions)+len(n.warm) == 0 }

func (n *Node) scope() fleet.Scope { return fleet.Scope{Kind: api.ScopeNode, Name: n.Name} }

// Node returns the node of this name, or an error for the caller.
func (s *State) Node(name string) (*Node, error) {
	if node := s.nodes[name]; node != nil {
		return node, nil
	}
	return nil, notFound("node", name, "`bulkhead node list` shows the nodes")
}

// Nodes returns the nodes by name.
func (s *State) Nodes() []*Node {
	return slices.SortedFunc(maps.Values(s.nodes), func(a, b *Node) int { return cmp.Compare(a.Name, b.Name) })
}

func (s *State) addNode(node *Node) {
	node.sessions, node.warm = map[string]*Session{}, map[string]*WarmVM{}
	node.perPool, node.keepRunning = map[string]int{}, map[string]int{}
	s.nodes[node.Name] = node
}

func (s *State) touchNode(node *Node) {
	node.sessionsIndex = s.index
	s.alertNode(node)
}

// alertNode is touchNode for a change that is only to holds which cover whole pools there.
func (s *State) alertNode(node *Node) {
	if node.changedIndex != s.index {
		node.changedIndex, node.changedAt = s.index, s.now
		s.changes.nodes = append(s.changes.nodes, node.Name)
	}
}

func (s *State) claimOf(node *Node) string {
	capacity, _ := s.placer.Capacity(node.Name)
	return capacity.ClaimedBy
}

// ownerOf returns the node's one tenant, or a tenancy that is no tenant's name.
func (s *State) ownerOf(node *Node) string {
	return cmp.Or(s.claimOf(node), node.Grant.GetPartition().GetTenancy())
}

// registerNode records a capacity that it cannot accept as the node's problem, not as a failure:
// the node must still be able to report the sessions that stand in the way.
func (s *State) registerNode(command *wire.RegisterNode) error {
	node, err := s.Node(command.GetName())
	if err != nil {
		return err
	}
	if node.Revoked {
		return refuseRevoked(node)
	}
	offer := cmp.Or(command.GetOffer(), &wire.RegisterRequest{})
	node.Problem = ""
	if err := s.offerCapacity(node, offer.GetCapacity(), s.claimOf(node)); err != nil {
		node.Problem = err.Error()
		offer = proto.CloneOf(offer)
		offer.Capacity = node.Offer.GetCapacity()
	}
	node.Offer = offer
	s.placer.SetRuntime(node.Name, node.runtime())
	return nil
}

func refuseRevoked(node *Node) error {
	return refuse(api.RefusalNodeRevoked, "node %s is revoked, and nothing undoes that; run `bulkhead node remove %[1]s`, wipe the host and join it again", node.Name)
}

func (s *State) offerCapacity(node *Node, capacity *wire.Capacity, claimedBy string) error {
	if capacity == nil {
		return errors.New("it offers no capacity")
	}
	var memoryMiB uint64
	for _, memory := range capacity.GetMemory() {
		memoryMiB += uint64(memory.GetMib())
	}
	if cpus, limit := len(capacity.GetCpus()), int(node.Grant.GetMaxCpus()); cpus > limit {
		return fmt.Errorf("it offers %d CPUs and its join token allows %d; restart it with fewer --cpus", cpus, limit)
	}
	if limit := uint64(node.Grant.GetMaxMemoryMib()); memoryMiB > limit {
		return fmt.Errorf("it offers %d MiB and its join token allows %d; restart it with less --memory", memoryMiB, limit)
	}
	s.changes.meters.noteCapacity(node)
	err := s.placer.SetNode(capacity.Decode(node.Name, node.Grant.GetPartition(), claimedBy))
	s.placer.SetRuntime(node.Name, node.runtime())
	return err
}

func (s *State) removeNode(command *wire.RemoveNode) error {
	name := command.GetName()
	node, err := s.Node(name)
	if err != nil {
		return err
	}
	if !node.Revoked && !command.GetUnreachable() && node.HasLive() {
		return refuse(api.RefusalInUse, "cannot remove node %s: it has %d sessions, and may still hold a lease; stop them, or run `bulkhead node revoke %[1]s`", name, len(node.sessions))
	}
	for _, session := range node.sortedSessions() {
		if !session.Ended() && session.Termination.GetRevoke() {
			s.endSession(session, wire.Phase_PHASE_REVOKED, session.Reason+"; its node was removed before confirming")
			continue
		}
		s.lose(session, "node "+name+" was removed while it was out of reach")
		s.vacate(session)
	}
	for _, vm := range node.warm {
		s.dropWarm(vm)
	}
	s.writeOff(name)
	s.touchNode(node)
	s.placer.RemoveNode(name)
	delete(s.nodes, name)
	delete(s.drains, name)
	delete(s.recoveries, name)
	s.dropHolds(node.scope(), s.holds[node.scope()]...)
	return nil
}

func (n *Node) sortedSessions() []*Session {
	return slices.SortedFunc(maps.Values(n.sessions), bySequence)
}

// LeasePosition is what a node must have applied for a lease to count: it covers every hold so far.
func (s *State) LeasePosition(node *Node) *wire.Position { return s.positionAt(node.changedIndex) }

// DescribeNode returns what the log knows of a node. Its state and problem are left for the caller,
// which also knows whether the node is in touch.
func (s *State) DescribeNode(node *Node) *pb.Node {
	capacity, _ := s.placer.Capacity(node.Name)
	return &pb.Node{
		Name:           node.Name,
		Partition:      node.Grant.GetPartition(),
		ClaimedBy:      capacity.ClaimedBy,
		Address:        node.Offer.GetAddress(),
		Runtime:        node.Offer.GetRuntime(),
		Isolation:      node.Offer.GetIsolation(),
		Cores:          uint32(capacity.Cores),
		FreeCores:      uint32(capacity.FreeCores),
		CoresByPool:    s.placer.CoresByPool(node.Name),
		MemoryMib:      uint32(capacity.MemoryMiB),
		FreeMemoryMib:  uint32(capacity.FreeMemoryMiB),
		Sessions:       uint32(len(node.sessions)),
		ParkedSessions: uint32(node.countParked()),
		WarmVms:        uint32(len(node.warm)),
		JoinedAt:       timestamp(node.Joined),
		Drain:          describeDrain(s.DrainOf(node)),
	}
}
