package state

import (
	"maps"
	"slices"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// egressFeed is what has lately changed of the things that gateways enforce. It is no part of the
// replicated state. Unlike the watchers' list, it is not emptied by a wide hold, so that a pause costs
// a gateway nothing for each session.
type egressFeed struct {
	// index is that of the last batch that gateways must hear of, and holdsIndex of the last that
	// changed a hold wider than a session.
	index, holdsIndex uint64
	// owners have changed.
	owners tail[Owner]
	// cluster and fleet are as they were at index.
	cluster *wire.Cluster
	fleet   *fleet.Compiled
}

// feedGateways is called at the end of each batch.
func (s *State) feedGateways() {
	f, c := s.feed, &s.changes
	if len(c.sessions)+len(c.secrets) == 0 && !c.holds && !c.wideHolds && !c.gateways && f.cluster == s.cluster && f.fleet == s.fleet {
		return
	}
	f.index, f.cluster, f.fleet = s.index, s.cluster, s.fleet
	if c.wideHolds {
		f.holdsIndex = s.index
	}
	if c.ramps { // Any number of sessions may be held now, or no longer.
		f.owners.skip()
		return
	}
	for _, owner := range c.secrets {
		f.owners.add(owner)
	}
	for _, id := range c.sessions {
		f.owners.add(Owner{Session: id})
	}
}

func (s *State) noteHolds(scope fleet.Scope, records ...*wire.HoldRecord) {
	s.changes.meters.noteHolds(scope, records)
	s.changes.wideHolds = s.changes.wideHolds || scope.Kind != api.ScopeSession && len(records) > 0
	s.changes.ramps = s.changes.ramps || slices.ContainsFunc(records, isRamp)
}

// GatewayLeasePosition is what a gateway must have applied for a lease to count: it covers every stop so far.
func (s *State) GatewayLeasePosition() *wire.Position { return s.positionAt(s.feed.index) }

// EgressCursor marks how much of the changes one gateway's stream has seen. The zero value has seen nothing.
type EgressCursor struct {
	feed  *egressFeed
	index uint64
	next  uint64
	held  []*pb.Scope
}

// EgressNews is what a gateway may have to be told. All of it may be kept after the read.
type EgressNews struct {
	Position *wire.Position
	Cluster  *wire.Cluster
	Fleet    *fleet.Compiled
	// Held lists the held scopes that are wider than a session.
	Held []*pb.Scope
	// Supervised lists the pools that are, by name.
	Supervised []string
	// Entries may have changed, and may repeat. If Whole is set, they are all that there are.
	Entries []EgressEntry
	Whole   bool
}

// EgressEntry is a tenant or a session as gateways need to know it. It has only its owner if they must forget it.
type EgressEntry struct {
	Owner   Owner
	Secrets []*wire.SealedSecret
	// The rest is set for a session that may use a gateway, unless it is held.
	Spec  *pb.SessionSpec
	Node  string
	Held  bool
	Trips map[string]uint32
}

// EgressSince returns what has changed since the cursor, or nil, and advances it. It only gathers
// pointers, so that a stop waits little even for a snapshot.
func (s *State) EgressSince(cursor *EgressCursor) *EgressNews {
	f := s.feed
	fresh := cursor.feed != f
	if !fresh && f.index <= cursor.index {
		return nil
	}
	if fresh || f.holdsIndex > cursor.index {
		cursor.held = s.wideHolds()
	}
	owners, listed := f.owners.since(cursor.next)
	news := &EgressNews{Position: s.Position(), Cluster: s.cluster, Fleet: s.fleet, Held: cursor.held, Whole: fresh || !listed}
	news.Supervised = slices.Sorted(maps.Keys(s.supervisions))
	if news.Whole {
		news.Entries = s.allEgress()
	} else {
		for _, owner := range owners {
			news.Entries = append(news.Entries, s.egressOf(owner))
		}
	}
	cursor.feed, cursor.index, cursor.next = f, s.index, f.owners.next
	return news
}

func (s *State) wideHolds() (held []*pb.Scope) {
	for scope := range s.holds {
		if scope.Kind != api.ScopeSession && s.stopped(scope) {
			held = append(held, scope.Proto())
		}
	}
	slices.SortFunc(held, func(a, b *pb.Scope) int { return byKindAndName(fleet.ScopeOf(a), fleet.ScopeOf(b)) })
	return held
}

func (s *State) allEgress() []EgressEntry {
	size := len(s.fleet.Tenants)
	for pool := range s.grants {
		size += s.livePerPool[pool]
	}
	entries := make([]EgressEntry, 0, size)
	for _, tenant := range s.fleet.Spec.GetTenants() {
		entries = append(entries, s.egressOf(Owner{Tenant: tenant.GetName()}))
	}
	for session := range s.Sessions(0) {
		if s.hasEgress(session) {
			entries = append(entries, s.sessionEgress(session))
		}
	}
	return entries
}

func (s *State) egressOf(owner Owner) EgressEntry {
	switch session := s.sessions[owner.Session]; {
	case owner.Session == "":
		return EgressEntry{Owner: owner, Secrets: s.Secrets(owner)}
	case session != nil && s.hasEgress(session):
		return s.sessionEgress(session)
	}
	return EgressEntry{Owner: owner}
}

// hasEgress spares a session that was asked to stop, which may use its grace to finish. Revoking a
// node revokes its sessions.
func (s *State) hasEgress(session *Session) bool {
	return session.phase == wire.Phase_PHASE_PLACED && !session.Termination.GetRevoke() && !session.Termination.GetWithoutThaw() &&
		(len(s.grants[session.Spec.GetPool()]) > 0 || session.Spec.GetDecoy() != "")
}

func (s *State) sessionEgress(session *Session) EgressEntry {
	owner := Owner{Session: session.ID}
	return EgressEntry{Owner: owner, Secrets: s.Secrets(owner), Spec: session.Spec, Node: session.Placement.Node, Held: s.heldAlone(session), Trips: session.trips}
}
