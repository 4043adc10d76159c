package state

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

// recover withdraws whatever a lost write could have withdrawn, until an operator confirms it.
func (s *State) recover(command *wire.Recover) error {
	operator := command.GetOperator()
	if !s.isNewToken(operator) {
		return transport.Errorf(connect.CodeInvalidArgument, "cannot recover the fleet without a new operator's token")
	}
	// The clock tells apart two recoveries from one backup.
	s.setEpoch(max(s.cluster.GetEpoch()+1, uint64(max(s.now, 0)/int64(time.Millisecond))))
	s.ledger.noteRestore(s.cluster.GetEpoch())

	for _, token := range s.Tokens("") {
		token = proto.CloneOf(token)
		token.Suspended = true
		s.putToken(token)
	}
	s.putToken(operator)
	clear(s.joinGrants)
	clear(s.serverGrants)
	clear(s.drills)
	s.suspendGateways()

	for name, node := range s.nodes {
		claimable := node.Grant.GetPartition().GetTenancy() == placement.Claimable
		s.recoveries[name] = &wire.RecoveryRecord{Node: name, Unheard: true, Suspended: claimable}
	}
	for i, name := range slices.Sorted(maps.Keys(s.fleet.Pools)) {
		scope := fleet.Scope{Kind: api.ScopePool, Name: name}
		s.recordHold(scope, &pb.Hold{
			Id: fmt.Sprintf("h-%s-%d", operator.GetName(), i+1), Scope: scope.Proto(),
			Action: api.ActionPause, Kind: api.HoldRestore, Who: operator.GetName(), Reason: command.GetReason(),
		})
	}
	s.changes.holds = true
	s.retireIn(fleet.Scope{Kind: api.ScopeFleet}, "it may have been claimed since the last write that was recovered")

	for session := range s.Sessions(0) {
		if !session.Started() && !session.Termination.GetRevoke() {
			s.lose(session, "it had not started by the last write that was recovered, and may have run since")
		}
	}
	return nil
}

func (s *State) isNewToken(token *wire.Token) bool {
	_, unknown := s.TokenNamed(token.GetName())
	return unknown != nil && len(token.GetHash()) > 0 && s.Token(token.GetHash()) == nil
}

// addRescueToken differs from addToken in that no token vouches for it, and no limit stands in its way.
func (s *State) addRescueToken(token *wire.Token) error {
	if !s.isNewToken(token) {
		return transport.Errorf(connect.CodeAborted, "the token does not have a new name and secret; try again")
	}
	s.putToken(token)
	return nil
}

// setEpoch tells every node, since a lease counts only for one that has applied the present epoch.
func (s *State) setEpoch(epoch uint64) {
	s.cluster = proto.CloneOf(s.cluster)
	s.cluster.Epoch = epoch
	for _, node := range s.Nodes() {
		s.touchNode(node)
	}
}

// CheckSeen judges the latest position that a node says it has acted on, and reports whether that is
// its first word since a recovery. Only that word can raise the epoch, so a hostile node gets one entry
// in the log for each recovery, and servers that were given up cannot win back a node that they knew.
func (s *State) CheckSeen(node string, seen *wire.Position, now int64) (first bool, err error) {
	first = s.recoveries[node].GetUnheard()
	switch {
	case seen.Compare(s.Position()) <= 0:
		return first, nil
	case !first:
		return false, transport.Errorf(connect.CodeFailedPrecondition,
			"node %s has followed a later history than this server's; if the fleet was recovered elsewhere, wipe this server, and if its files were put back from a copy, run `bulkhead server recover`", node)
	// This ceiling is far from overflow, and rises, so no lie puts the other nodes beyond a later recovery's reach.
	case seen.GetEpoch() >= uint64(max(now, 0)):
		return false, transport.Errorf(connect.CodeFailedPrecondition, "node %s reports epoch %d, which no fleet can have reached; check the server's clock, or revoke the node", node, seen.GetEpoch())
	}
	return true, nil
}

func (s *State) raiseEpoch(command *wire.RaiseEpoch) error {
	name, seen := command.GetNode(), command.GetSeen()
	if first, err := s.CheckSeen(name, seen, s.now); !first {
		return err
	}
	if seen.Compare(s.Position()) > 0 {
		s.setEpoch(seen.GetEpoch() + 1)
	}
	s.keepRecovery(&wire.RecoveryRecord{Node: name, Suspended: s.recoveries[name].GetSuspended()})
	return nil
}

func (s *State) keepRecovery(record *wire.RecoveryRecord) {
	if record.GetUnheard() || record.GetSuspended() {
		s.recoveries[record.GetNode()] = record
	} else {
		delete(s.recoveries, record.GetNode())
	}
}

// Suspended reports whether a claimable node waits to be confirmed after a restore or recovery.
func (s *State) Suspended(node *Node) bool { return s.recoveries[node.Name].GetSuspended() }

// confirmNode can add a claim, and never removes or replaces one.
func (s *State) confirmNode(command *wire.ConfirmNode) error {
	node, err := s.Node(command.GetName())
	if err != nil {
		return err
	}
	recorded := s.claimOf(node)
	switch tenant := cmp.Or(command.GetClaimedBy(), recorded); {
	case node.Revoked:
		return refuseRevoked(node)
	case tenant == recorded:
	case recorded != "":
		return refuse(api.RefusalInUse, "cannot give node %s to tenant %s: it is claimed by %s; drain and release it first", node.Name, tenant, recorded)
	case !s.Suspended(node):
		return transport.Errorf(connect.CodeFailedPrecondition, "cannot give node %s to tenant %s: it is not suspended, so it has lost no claim", node.Name, tenant)
	case s.fleet.Tenants[tenant] == nil:
		return notFound("tenant", tenant, "if the recovery lost it, add it again with `bulkhead apply`")
	default:
		if err := s.offerCapacity(node, node.Offer.GetCapacity(), tenant); err != nil {
			return transport.Errorf(connect.CodeFailedPrecondition, "cannot give node %s to tenant %s: %w; wait until its agent has registered", node.Name, tenant, err)
		}
	}
	s.keepRecovery(&wire.RecoveryRecord{Node: node.Name, Unheard: s.recoveries[node.Name].GetUnheard()})
	return nil
}
