package state

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"maps"
	"slices"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

const (
	maxJoinGrants = 100_000
	// joinRepeatWindow is how long a lost answer can be asked for again. After that a node's first key
	// is worth nothing, even with the token.
	joinRepeatWindow = time.Hour
)

// Identity is what the node's certificates say. It follows from the join alone, so a new key needs no
// entry in the log, and is known to any backup that knows the node.
func (n *Node) Identity() pki.Node {
	return pki.Node{Name: n.Name, Enrolment: enrolment(n.Joined, n.KeyHash)}
}

func enrolment(joined int64, keyHash []byte) string {
	sum := sha256.Sum256(append(binary.BigEndian.AppendUint64(nil, uint64(joined)), keyHash...))
	return hex.EncodeToString(sum[:16])
}

// JoinGrant returns what the join token with this hash still allows, or nil.
func (s *State) JoinGrant(hash []byte) *wire.JoinGrant { return s.joinGrants[string(hash)] }

// JoinGrants returns the grants that have not expired, in no order. They never change.
func (s *State) JoinGrants(now int64) []*wire.JoinGrant {
	return slices.DeleteFunc(slices.Collect(maps.Values(s.joinGrants)), func(g *wire.JoinGrant) bool { return g.GetExpiresUnixNano() <= now })
}

// joinTokenID names a token by the start of its hash.
func joinTokenID(grant *wire.JoinGrant) string {
	hash := grant.GetTokenHash()
	return "j-" + hex.EncodeToString(hash[:min(len(hash), 8)])
}

// DescribeJoinToken returns all of a token but its secret.
func DescribeJoinToken(grant *wire.JoinGrant) *pb.JoinToken {
	return &pb.JoinToken{
		Id: joinTokenID(grant), Partition: grant.GetPartition(), ExpiresAt: timestamp(grant.GetExpiresUnixNano()),
		Nodes: max(grant.GetNodes(), 1), Joined: grant.GetJoined(), MaxCpus: grant.GetMaxCpus(), MaxMemoryMib: grant.GetMaxMemoryMib(),
		CreatedBy: grant.GetCreatedBy(), Gateway: grant.GetGateway(),
	}
}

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
		bytes.Equal(existing.Grant.GetTokenHash(), join.GetTokenHash()) && now-existing.Joined < int64(joinRepeatWindow) {
		return true, nil
	}
	if grant := s.JoinGrant(join.GetTokenHash()); grant == nil || grant.GetExpiresUnixNano() <= now {
		return false, transport.Errorf(connect.CodeUnauthenticated, "the join token is revoked, unknown, used or expired; make another with `bulkhead node token`")
	}
	if s.JoinGrant(join.GetTokenHash()).GetGateway() {
		return false, transport.Errorf(connect.CodeUnauthenticated, "the join token is a gateway's; make one for a node with `bulkhead node token`")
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
	s.spendJoinGrant(node.Grant)
	s.forgetRelease(node.Name)
	s.addNode(node)
	s.touchNode(node)
	return nil
}

// spendJoinGrant changes a copy, since nodes and snapshots share the grant.
func (s *State) spendJoinGrant(grant *wire.JoinGrant) {
	spent := proto.CloneOf(grant)
	if spent.Joined++; spent.GetJoined() < spent.GetNodes() {
		s.joinGrants[string(grant.GetTokenHash())] = spent
	} else {
		delete(s.joinGrants, string(grant.GetTokenHash()))
	}
}

func (s *State) revokeJoinGrant(revoke *wire.RevokeJoinGrant) error {
	before := len(s.joinGrants)
	maps.DeleteFunc(s.joinGrants, func(_ string, g *wire.JoinGrant) bool { return joinTokenID(g) == revoke.GetId() })
	if len(s.joinGrants) == before {
		return notFound("join token", revoke.GetId(), "`bulkhead node token list` shows those that can still be used")
	}
	return nil
}
