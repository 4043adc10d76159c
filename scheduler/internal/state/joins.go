package state

import (
	"bytes"
	"maps"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

const maxJoinGrants = 100_000

// JoinGrant returns what the unused join token with this hash allows, or nil.
func (s *State) JoinGrant(hash []byte) *wire.JoinGrant { return s.joinGrants[string(hash)] }

func (s *State) addJoinGrant(grant *wire.JoinGrant) error {
	if len(s.joinGrants) >= maxJoinGrants {
		maps.DeleteFunc(s.joinGrants, func(_ string, g *wire.JoinGrant) bool { return g.GetExpiresUnixNano() <= s.now })
	}
	if len(s.joinGrants) >= maxJoinGrants {
		return transport.Errorf(connect.CodeResourceExhausted, "%d join tokens are unused, which is the limit; wait for some to expire", maxJoinGrants)
	}
	s.joinGrants[string(grant.GetTokenHash())] = grant
	return nil
}

// CheckJoin says whether a join may go ahead, and whether it only repeats one that did.
func (s *State) CheckJoin(join *wire.JoinNode, now int64) (repeat bool, err error) {
	if join.GetName() == "" { // Every pending session would count as being on it.
		return false, transport.Errorf(connect.CodeInvalidArgument, "cannot join a node without a name")
	}
	existing := s.nodes[join.GetName()]
	if existing != nil && !existing.Revoked && bytes.Equal(existing.KeyHash, join.GetKeyHash()) &&
		bytes.Equal(existing.Grant.GetTokenHash(), join.GetTokenHash()) {
		return true, nil
	}
	if grant := s.JoinGrant(join.GetTokenHash()); grant == nil || grant.GetExpiresUnixNano() <= now {
		return false, transport.Errorf(connect.CodeUnauthenticated, "the join token is unknown, used or expired; make another with `bulkhead node token`")
	}
	if existing != nil {
		return false, transport.Errorf(connect.CodeAlreadyExists, "a node named %s has already joined; choose another name, or run `bulkhead node remove %[1]s`", join.GetName())
	}
	return false, nil
}

func (s *State) joinNode(join *wire.JoinNode) error {
	if repeat, err := s.CheckJoin(join, s.now); repeat || err != nil {
		return err
	}
	node := &Node{Name: join.GetName(), KeyHash: join.GetKeyHash(), Grant: s.JoinGrant(join.GetTokenHash()), Joined: s.now}
	delete(s.joinGrants, string(join.GetTokenHash()))
	s.forgetRelease(node.Name)
	s.addNode(node)
	s.touchNode(node)
	return nil
}

func (s *State) revokeJoinGrant(*wire.RevokeJoinGrant) error {
	return transport.Errorf(connect.CodeUnimplemented, "PLACEHOLDER")
}
