// Package state is the replicated state machine. Applying a batch is deterministic: time and ids
// arrive in the batch, nothing depends on map order, and a bad command is refused, never a panic.
//
// Protobuf messages that the state holds are never modified, so readers and snapshots may keep them.
package state

import (
	"errors"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

// LogVersion is the newest version of the log that this release can apply.
const LogVersion = 1

// ErrOtherRelease is in the error for an entry or a snapshot that this release must not interpret.
var ErrOtherRelease = errors.New("run the release that wrote it")

// State is everything that the servers agree on. It is reached through a Store.
type State struct {
	index uint64
	// sequence orders creations, endings, holds, receipts and drains.
	sequence uint64
	cluster  *wire.Cluster

	fleet         *fleet.Compiled
	fleetRevision uint64

	tokens       map[string]*wire.Token     // by hash
	joinGrants   map[string]*wire.JoinGrant // by hash
	nodes        map[string]*Node
	drains       map[string]*wire.DrainRecord // by node
	releases     []*pb.NodeRelease            // the latest that were confirmed, oldest first
	holds        map[fleet.Scope][]*wire.HoldRecord
	sessions     map[string]*Session
	createKeys   map[string]*createKey
	receipts     receiptShelves
	recoveries   map[string]*wire.RecoveryRecord // by node
	serverGrants map[string]*wire.ServerGrant    // by hash
	gateways     map[string]*wire.GatewayRecord
	vault        vault
	anchors      map[string]*pb.AuditAnchor // by producer
	artifacts    artifactShelf
	nomadStops   nomadStops
	supervisions map[string][]*wire.HoldRecord // by pool
	drills       map[string]*wire.DrillRecord  // by pool
	poolTrips    map[string]*wire.PoolTrips    // by pool
	warm         map[string]*WarmVM

	ledger ledger

	// The rest is derived, and rebuilt on restore.
	all, pending  sessionList
	ended         []*Session            // in the order that they ended
	keysBySession map[string]*createKey // until the key goes, so also for sessions that were pruned
	backlogs      map[string]backlog
	livePerPool   map[string]int
	queuedPerPool map[string]int
	ramping       map[fleet.Scope]bool // the scopes that have a ramp
	placer        *placement.Cluster
	grants        map[string][]*wire.Grant // by pool
	feed          *egressFeed
	holdClocks    map[poolOnNode]*holdClock
	waking        map[string]*Session
	ordered       map[*Session]bool // those on a node that have an order to end
	warmPools     []*fleet.Pool     // those that want warm VMs, by name
	warmPerPool   map[string]int    // without those that are retired

	// pasts are those of the snapshots that have yet to be released.
	pasts []*pastSessions

	// now is the time of the batch being applied, and changes is what it has touched.
	now     int64
	changes changes
}

func newState() *State {
	return &State{
		fleet:         &fleet.Compiled{Spec: &pb.Fleet{}},
		tokens:        map[string]*wire.Token{},
		joinGrants:    map[string]*wire.JoinGrant{},
		nodes:         map[string]*Node{},
		drains:        map[string]*wire.DrainRecord{},
		holds:         map[fleet.Scope][]*wire.HoldRecord{},
		sessions:      map[string]*Session{},
		createKeys:    map[string]*createKey{},
		recoveries:    map[string]*wire.RecoveryRecord{},
		serverGrants:  map[string]*wire.ServerGrant{},
		all:           sessionList{member: func(s *Session) bool { return !s.pruned }},
		pending:       sessionList{member: (*Session).Pending},
		keysBySession: map[string]*createKey{},
		backlogs:      map[string]backlog{},
		livePerPool:   map[string]int{},
		queuedPerPool: map[string]int{},
		receipts:      newReceiptShelves(),
		ramping:       map[fleet.Scope]bool{},
		poolTrips:     map[string]*wire.PoolTrips{},
		placer:        placement.NewCluster(),
		gateways:      map[string]*wire.GatewayRecord{},
		vault:         newVault(),
		anchors:       map[string]*pb.AuditAnchor{},
		nomadStops:    nomadStops{},
		supervisions:  map[string][]*wire.HoldRecord{},
		drills:        map[string]*wire.DrillRecord{},
		artifacts:     newArtifactShelf(),
		feed:          &egressFeed{},
		ledger:        ledger{accounts: map[string]*account{}},
		holdClocks:    map[poolOnNode]*holdClock{},
		waking:        map[string]*Session{},
		ordered:       map[*Session]bool{},
		warm:          map[string]*WarmVM{},
		warmPerPool:   map[string]int{},
	}
}

func (s *State) bootstrap(command *wire.Bootstrap) error {
	if s.cluster != nil {
		return transport.Errorf(connect.CodeAlreadyExists, "the fleet is already set up")
	}
	if command.GetCluster() == nil || len(command.GetOperator().GetHash()) == 0 {
		return transport.Errorf(connect.CodeInvalidArgument, "cannot set up the fleet without its settings and an operator's token")
	}
	s.cluster = command.GetCluster()
	s.tokens[string(command.GetOperator().GetHash())] = command.GetOperator()
	return nil
}

func (s *State) setLease(command *wire.SetLease) error {
	if command.GetLease().AsDuration() <= 0 {
		return transport.Errorf(connect.CodeInvalidArgument, "cannot record a lease that is not positive: the deadlines of receipts count on it")
	}
	s.cluster = proto.CloneOf(s.cluster)
	s.cluster.Lease = command.GetLease()
	return nil
}

func (s *State) nextSequence() uint64 {
	s.sequence++
	return s.sequence
}

// Position is that of the last batch applied.
func (s *State) Position() *wire.Position { return s.positionAt(s.index) }

func (s *State) positionAt(index uint64) *wire.Position {
	return &wire.Position{Epoch: s.cluster.GetEpoch(), Index: index}
}

// Cluster is nil until the fleet has been bootstrapped.
func (s *State) Cluster() *wire.Cluster { return s.cluster }

// Placer knows which cores and memory are taken. Only the planner may change it, inside a trial.
func (s *State) Placer() *placement.Cluster { return s.placer }

func notFound(what, name, fix string) error {
	return transport.Errorf(connect.CodeNotFound, "there is no %s %q; %s", what, name, fix)
}

func refuse(reason, format string, args ...any) error {
	return transport.Refuse(connect.CodeFailedPrecondition, &pb.Refusal{Reason: reason}, format, args...)
}
