package state

import (
	"bytes"
	"encoding/binary"
	"maps"
	"slices"
	"sync"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// View remembers what one stream has told its node. The zero View has told it nothing.
type View struct {
	index uint64
	// told are the ids of the node's sessions and warm VMs.
	told []string
	// pools are those of the node's live sessions and warm VMs, and heldAlone the sessions that it must be told
	// of by name. With these, a wide pause or resume is passed on without a look at any session.
	pools     map[string]bool
	heldAlone []fleet.Scope
	// resumes is the mark of what the node has from an earlier stream.
	resumes []byte
}

// ResumeView is the View of a node that has been told everything up to a mark. If nothing has changed
// for it since, it is spared the snapshot, which after a failover every node would want at once.
func ResumeView(mark []byte) View { return View{resumes: mark} }

// mark has the time as well as the index, which another history has too after a restore.
func (n *Node) mark() []byte {
	return binary.AppendVarint(binary.AppendUvarint(nil, n.changedIndex), n.changedAt)
}

// Next returns what the node has yet to be told, or nil.
func (v *View) Next(s *State, node *Node) *wire.FollowResponse {
	first := v.pools == nil
	if !first && node.changedIndex <= v.index {
		return nil
	}
	update := &wire.FollowResponse{Position: s.Position(), Snapshot: first, Released: s.DrainOf(node).GetReleasing(), Mark: node.mark()}
	if first {
		v.pools = map[string]bool{}
		if bytes.Equal(v.resumes, update.Mark) {
			update.Snapshot, v.index = false, s.index
		}
	}
	if first || node.sessionsIndex > v.index {
		v.addSessions(s, node, update)
	}
	update.Held, v.index = v.held(s, node), s.index
	return update
}

var spareAssignments = sync.Pool{New: func() any { return &wire.Assignment{Placement: &wire.Placement{}} }}

// Recycle lets later updates use the messages of one that Next returned, which nothing may refer to any more.
func (*View) Recycle(update *wire.FollowResponse) {
	for _, assignment := range update.GetAssignments() {
		spareAssignments.Put(assignment)
	}
}

// addSessions puts in the update those that have changed or gone.
func (v *View) addSessions(s *State, node *Node, update *wire.FollowResponse) {
	clear(v.pools)
	for _, id := range v.told {
		if node.sessions[id] == nil && node.warm[id] == nil {
			update.RemovedSessions = append(update.RemovedSessions, id)
		}
	}
	slices.Sort(update.RemovedSessions)
	v.heldAlone, v.told = nil, slices.Grow(v.told[:0], len(node.sessions)+len(node.warm))
	const usualSessions = 128
	changed := make([]*Session, 0, usualSessions)
	for id, session := range node.sessions {
		if update.Snapshot || session.changedIndex > v.index {
			changed = append(changed, session)
		}
		if v.told = append(v.told, id); !session.Ended() {
			v.pools[session.Pool.Name] = true
		}
		if s.heldAlone(session) {
			v.heldAlone = append(v.heldAlone, fleet.Scope{Kind: api.ScopeSession, Name: id})
		}
	}
	slices.SortFunc(changed, bySequence)
	update.Assignments = slices.Grow(update.Assignments, len(changed))
	for _, session := range changed {
		update.Assignments = append(update.Assignments, s.assignmentOf(session))
	}
	for _, vm := range oldestFirst(maps.Values(node.warm)) {
		v.told, v.pools[vm.Pool.Name] = append(v.told, vm.ID), true
		if update.Snapshot || vm.changedIndex > v.index {
			update.Assignments = append(update.Assignments, vm.assignment())
		}
	}
}

// held lists the held scopes that the node has anything in.
func (v *View) held(s *State, node *Node) (held []*pb.Scope) {
	if len(s.holds) == 0 {
		return nil
	}
	scopes := slices.Clone(v.heldAlone)
	for pool := range v.pools {
		for _, scope := range wideScopes(pool, node.Name) {
			if s.stopped(scope) && !slices.Contains(scopes[len(v.heldAlone):], scope) {
				scopes = append(scopes, scope)
			}
		}
	}
	slices.SortFunc(scopes, byKindAndName)
	for _, scope := range scopes {
		held = append(held, scope.Proto())
	}
	return held
}
