package state

import (
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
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
	case node == nil || onlyServersSee(event) || event.GetNode() != "" && event.GetNode() != name:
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
	return !onlyServersSee(event) && (session == nil || session.fits(event))
}

func (s *Session) fits(event *pb.AuditEvent) bool {
	return event.GetPool() == s.Spec.GetPool() || event.GetPool() == "" && event.GetTenant() == ""
}

// onlyServersSee is true of what is asked of the API, and of what the state machine does.
func onlyServersSee(event *pb.AuditEvent) bool {
	switch action := event.GetAction(); event.GetKind() {
	case audit.KindCall, audit.KindExec, audit.KindIdentity, audit.KindApproval, audit.KindDrill:
		return true
	case audit.KindSession:
		return action == "create" || action == "end"
	case audit.KindPlacement:
		return action == "place"
	case audit.KindStop:
		return slices.Contains([]string{api.ActionPause, api.ActionResume, api.ActionRevoke, api.ActionSupervise, api.ActionUnsupervise}, action)
	case audit.KindDropped:
		return action == "retention"
	}
	return false
}
