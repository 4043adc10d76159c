package state_test

import (
	"maps"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// model follows the commands that the state accepted, and judges each by the promises. It shares no
// code with the state or the placer, and recounts everything from its list of sessions.
type model struct {
	t        tester
	limits   *wire.Limits
	fleet    *pb.Fleet
	grants   map[string]*pb.Partition
	nodes    map[string]*modelNode
	live     map[string]*modelSession
	endings  map[string]string
	holds    map[string][]*modelHold
	receipts map[string]*modelReceipt
	lease    time.Duration
	clock    int            // orders the births of sessions and holds
	seen     map[string]int // how often each interesting thing happened
	keyedIDs map[string][]string
	erased   map[string]bool
	// supervised has the kinds of each pool's supervisions, oldest first.
	supervised map[string][]string
	warm       []*modelSession // oldest first
}

type modelNode struct {
	partition *pb.Partition
	capacity  *wire.Capacity
	claimedBy string
	unfit     bool
	revoked   bool
	drain     *modelDrain
	// These two follow a recovery.
	unheard, suspended bool
}

type modelSession struct {
	id                        string
	spec                      *pb.SessionSpec
	pool                      *pb.Pool // nil until it is placed
	place                     *wire.Placement
	started, stopped, revoked bool
	// withoutThaw is set if it was stopped as it was resumed.
	withoutThaw bool
	// A lost session stays among the live for as long as it has its cores.
	lost bool
	born int
	// asked is set if it is parked and its node has asked to wake it, and graceless if a stop gave it no time.
	warm, asked, graceless bool
	wakes                  uint64
}

func newModel(t tester, seen map[string]int) *model {
	return &model{
		t: t, seen: seen, grants: map[string]*pb.Partition{}, nodes: map[string]*modelNode{}, live: map[string]*modelSession{},
		endings: map[string]string{}, keyedIDs: map[string][]string{}, erased: map[string]bool{},
		holds: map[string][]*modelHold{}, receipts: map[string]*modelReceipt{},
	}
}

func (m *model) require(ok bool, format string, args ...any) {
	if !ok {
		m.t.Helper()
		m.t.Fatalf(format, args...)
	}
}

func (s *modelSession) tenant() string { return strings.Split(s.spec.Pool, "/")[0] }

func (s *modelSession) scopes() []string {
	return []string{"fleet", "tenant " + s.tenant(), "pool " + s.spec.Pool, "node " + s.place.GetNode(), "session " + s.id}
}

func (m *model) pool(name string) *pb.Pool {
	for _, pool := range m.fleet.GetPools() {
		if pool.Tenant+"/"+pool.Name == name {
			return pool
		}
	}
	return nil
}

func (m *model) on(node string) (sessions []*modelSession) {
	for _, id := range slices.Sorted(maps.Keys(m.live)) {
		if s := m.live[id]; s.place != nil && s.place.Node == node {
			sessions = append(sessions, s)
		}
	}
	return sessions
}

func (m *model) word(s *modelSession) string {
	switch {
	case s.lost:
		return api.SessionLost
	case s.place == nil:
		return api.SessionPending
	case s.stopped || s.revoked:
		return api.SessionStopping
	case len(m.holdsOver(s)) > 0:
		return api.SessionPaused
	case s.parked():
		return api.SessionParked
	case s.started:
		return api.SessionRunning
	}
	return api.SessionStarting
}

// accept follows one command that was not refused. after is the state at the end of its batch.
func (m *model) accept(command *wire.Command, result state.Result, after *state.State) {
	switch kind := command.GetKind().(type) {
	case *wire.Command_Bootstrap:
		m.require(m.limits == nil, "the fleet was set up twice")
		m.limits, m.lease = kind.Bootstrap.Cluster.Limits, kind.Bootstrap.Cluster.Lease.AsDuration()
	case *wire.Command_SetLease:
		m.lease = kind.SetLease.Lease.AsDuration()
	case *wire.Command_SetFleet:
		m.fleet = kind.SetFleet.Fleet
		m.retireOutdated()
	case *wire.Command_AddJoinGrant:
		m.grants[string(kind.AddJoinGrant.TokenHash)] = kind.AddJoinGrant.Partition
	case *wire.Command_JoinNode:
		if token, name := string(kind.JoinNode.TokenHash), kind.JoinNode.Name; m.nodes[name] == nil {
			m.require(m.grants[token] != nil, "node %s joined with a used token", name)
			m.nodes[name] = &modelNode{partition: m.grants[token]}
			delete(m.grants, token)
			delete(m.erased, name)
		}
	case *wire.Command_RegisterNode:
		actual, _ := after.Node(kind.RegisterNode.Name)
		if node := m.nodes[actual.Name]; actual.Problem == "" {
			node.capacity, node.unfit = kind.RegisterNode.Offer.Capacity, false
		} else {
			node.unfit = true
			m.seen["capacity refused"]++
		}
	case *wire.Command_RemoveNode:
		m.removeNode(kind.RemoveNode.Name, kind.RemoveNode.Unreachable)
	case *wire.Command_CreateSessions:
		m.create(kind.CreateSessions, result.Sessions)
	case *wire.Command_PlaceSessions:
		m.applyPlan(kind.PlaceSessions, result, after)
	case *wire.Command_ReportSessions:
		m.report(kind.ReportSessions)
	case *wire.Command_StopSession:
		if s := m.live[kind.StopSession.Session]; s != nil {
			s.graceless = s.graceless || kind.StopSession.Grace.AsDuration() == 0
			if s.stopped = true; s.place == nil {
				m.end(s, api.SessionExited)
			}
		}
	case *wire.Command_AddHold:
		if !m.repeats(kind.AddHold.Ticket, kind.AddHold.Hold.Scope, result) {
			m.addHold(kind.AddHold.Hold, result.Stop)
		}
	case *wire.Command_LiftHolds:
		if !m.repeats(kind.LiftHolds.Ticket, kind.LiftHolds.Scope, result) {
			m.liftHolds(kind.LiftHolds, result.Stop)
		}
	case *wire.Command_Supervise, *wire.Command_Unsupervise:
		m.changeSupervision(command, result)
	case *wire.Command_AdvanceRamp:
		m.advanceRamp(kind.AdvanceRamp)
	case *wire.Command_ConfirmReceipts:
		m.confirmReceipts(kind.ConfirmReceipts)
	case *wire.Command_Recover:
		m.recover(kind.Recover)
	case *wire.Command_RaiseEpoch:
		m.raiseEpoch(kind.RaiseEpoch, after)
	case *wire.Command_ConfirmNode:
		m.confirmNode(kind.ConfirmNode)
	case *wire.Command_LoseNode:
		m.loseNode(kind.LoseNode)
	default:
		m.acceptDrain(command)
	}
}

func (m *model) end(s *modelSession, word string) {
	if s.lost {
		word = api.SessionLost
	} else if s.revoked {
		word = api.SessionRevoked
	}
	m.endings[s.id] = word
	m.seen[word]++
	delete(m.live, s.id)
	delete(m.holds, "session "+s.id)
}

func (m *model) removeNode(name string, unreachable bool) {
	for _, s := range m.on(name) {
		m.require(m.nodes[name].revoked || unreachable || s.lost, "node %s was removed from under session %s", name, s.id)
		m.end(s, api.SessionLost)
	}
	for _, receipt := range m.receipts {
		if receipt.parties[name] == "open" {
			receipt.parties[name] = "removed"
			m.seen["party removed"]++
		}
	}
	m.dropWarm(m.warmIn("node " + name)...)
	delete(m.nodes, name)
	delete(m.holds, "node "+name)
}

func (m *model) create(command *wire.CreateSessions, ids []string) {
	if first := m.keyedIDs[command.Key]; first != nil {
		m.require(slices.Equal(ids, first), "key %s stands for %v, and gave %v", command.Key, first, ids)
		m.seen["create repeated"]++
		return
	}
	if command.Key != "" {
		m.keyedIDs[command.Key] = ids
	}
	for i, id := range ids {
		s := &modelSession{id: id, spec: command.Specs[i], born: m.tick()}
		m.require(m.live[id] == nil && len(m.holdsOver(s)) == 0, "session %s was created twice, or under a hold", id)
		m.require(m.nodes[s.spec.Node] == nil || m.nodes[s.spec.Node].drain == nil, "session %s was created for a node that has a drain", id)
		m.live[id] = s
		delete(m.endings, id)
	}
	total, count, size := 0, map[string]uint32{}, map[string]uint64{}
	for _, s := range m.live {
		if tenant := s.tenant(); s.place == nil {
			total, count[tenant], size[tenant] = total+1, count[tenant]+1, size[tenant]+uint64(proto.Size(s.spec))
			m.require(total <= int(m.limits.Pending) && count[tenant] <= m.limits.PendingPerTenant && size[tenant] <= m.limits.PendingBytesPerTenant,
				"the queue is over its limits %v", m.limits)
		}
	}
}

func (m *model) place(plan *wire.PlaceSessions, accepted []string) {
	m.seen["placement refused"] += len(plan.Sessions) - len(accepted)
	for _, id := range accepted {
		s := m.live[id]
		m.require(s != nil && s.place == nil, "session %s was placed though it was not pending", id)
		at := slices.IndexFunc(plan.Sessions, func(p *wire.PlacedSession) bool { return p.Session == id })
		s.pool, s.place = m.pool(s.spec.Pool), plan.Sessions[at].Placement
		if s.place.WarmVm != "" {
			m.claim(s)
		}
		m.admit(s)
		m.seen["placed"]++
	}
}

// admit judges a session or warm VM that has just been placed.
func (m *model) admit(s *modelSession) {
	node := m.nodes[s.place.Node]
	m.require(len(m.holdsOver(s)) == 0 && !s.parked(), "%s was placed with no cores, or while %v held", s.id, m.holdsOver(s))
	m.require(node != nil && !node.revoked && !node.unfit && !node.suspended && node.drain == nil, "%s was placed on a node that takes no work", s.id)
	claims := node.partition.Tenancy == "claimable" && node.claimedBy == ""
	if claims {
		node.claimedBy = s.tenant()
		m.seen["node claimed"]++
	}
	m.checkNode(s.place.Node)
	m.checkBudget(s, claims)
}

func (m *model) report(report *wire.ReportSessions) {
	for _, status := range report.Sessions {
		m.reportWarm(report.Node, status)
		s := m.live[status.GetSession()]
		if s == nil || s.place == nil || s.place.Node != report.Node {
			continue
		}
		s.started = s.started || status.Started && !s.lost
		switch {
		case status.Outcome == nil:
			m.reportParked(s, status.Parked)
		case s.stopped || status.Outcome.ExitCode != nil:
			m.end(s, api.SessionExited)
		default:
			m.end(s, api.SessionFailed)
		}
	}
}
