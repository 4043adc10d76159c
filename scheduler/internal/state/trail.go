package state

import (
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// AuditAnchor is nil for a chain that has none.
func (s *State) AuditAnchor(producer string) *pb.AuditAnchor { return s.anchors[producer] }

// AuditAnchors returns a copy of the anchors, by producer.
func (s *State) AuditAnchors() map[string]*pb.AuditAnchor { return maps.Clone(s.anchors) }

// SortedAuditAnchors returns them by name.
func (s *State) SortedAuditAnchors() []*pb.AuditAnchor {
	return slices.SortedFunc(maps.Values(s.anchors), func(a, b *pb.AuditAnchor) int { return strings.Compare(a.GetProducer(), b.GetProducer()) })
}

// anchorTrail only moves anchors on, and forgets only a chain that has expired whole.
func (s *State) anchorTrail(command *wire.AnchorTrail) {
	for _, offered := range command.GetAnchors() {
		standing := s.anchors[offered.GetProducer()]
		anchor := &pb.AuditAnchor{Producer: offered.GetProducer()}
		proto.Merge(anchor, standing)
		if offered.GetSequence() > anchor.GetSequence() {
			anchor.Sequence, anchor.Hash, anchor.Epoch = offered.GetSequence(), offered.GetHash(), s.cluster.GetEpoch()
		}
		anchor.Expired = max(anchor.GetExpired(), min(offered.GetExpired(), anchor.GetSequence()))
		if anchor.GetSequence() > standing.GetSequence() || anchor.GetExpired() > standing.GetExpired() {
			anchor.Time, s.anchors[anchor.GetProducer()] = timestamp(s.now), anchor
		}
	}
	for _, producer := range command.GetForget() {
		if anchor := s.anchors[producer]; anchor.GetExpired() == anchor.GetSequence() {
			delete(s.anchors, producer)
		}
	}
}

// NodeMayRecord reports whether a clean event is about nothing but this node and its own sessions.
func (s *State) NodeMayRecord(name string, event *pb.AuditEvent) bool {
	node, session := s.nodes[name], s.sessions[event.GetSession()]
	switch {
	case node == nil || !nodesSee.has(event) || event.GetNode() != "" && event.GetNode() != name:
		return false
	case event.GetSession() == "":
		return event.GetPool() == "" && event.GetTenant() == "" && event.GetTraceparent() == ""
	}
	// One that ended before the node joined was an earlier host's, perhaps for another tenant.
	return session != nil && session.Placement.Node == name && (!session.Ended() || session.ended >= node.Joined) && session.fits(event)
}

// GatewayMayRecord is NodeMayRecord for a gateway, which serves every session.
func (s *State) GatewayMayRecord(event *pb.AuditEvent) bool {
	session := s.sessions[event.GetSession()]
	return gatewaysSee.has(event) && (session == nil || session.fits(event))
}

func (s *Session) fits(event *pb.AuditEvent) bool {
	return event.GetPool() == s.Spec.GetPool() || event.GetPool() == "" && event.GetTenant() == ""
}

// sight lists the kinds of event that a role can see for itself, each with its actions, or nil for any.
type sight map[string][]string

var (
	nodesSee = sight{
		audit.KindDNS: nil, audit.KindConnection: nil, audit.KindTripwire: nil, audit.KindCapture: nil,
		audit.KindSession: {"boot", "run", "destroy"}, audit.KindPlacement: {"repair"}, audit.KindStop: {"freeze", "thaw"},
		audit.KindDropped: {"events", "refusals", "chain"},
	}
	gatewaysSee = sight{audit.KindConnection: nil, audit.KindRequest: nil, audit.KindTripwire: nil, audit.KindDropped: {"events", "chain"}}
)

// has is false of any event that names a caller, since only servers know who asked.
func (s sight) has(event *pb.AuditEvent) bool {
	actions, seen := s[event.GetKind()]
	return seen && (actions == nil || slices.Contains(actions, event.GetAction())) && event.GetWho() == "" && event.GetRole() == ""
}
