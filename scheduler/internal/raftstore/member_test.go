package raftstore

import (
	"bytes"
	"context"
	"fmt"
	"math"
	"sync"
	"testing"

	"github.com/hashicorp/raft"
	"github.com/rs/zerolog"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// member is a Store on a real directory and the in-memory transport.
type member struct {
	*Store
	t      *testing.T
	config Config
	peers  *raft.InmemTransport
	state  *state.Store
	// wait returns what Run did, and stop ends it first.
	wait, stop func() error
}

func newMembers(t *testing.T, count int) (members []*member) {
	var founders []raft.Server
	for i := range count {
		id := raft.ServerID(fmt.Sprint("server-", i+1))
		address, peers := raft.NewInmemTransport(raft.ServerAddress(id))
		founders = append(founders, raft.Server{ID: id, Address: address})
		members = append(members, &member{t: t, peers: peers, config: Config{Dir: t.TempDir(), ID: id, Transport: peers, Log: zerolog.Nop()}})
	}
	for _, m := range members {
		m.config.Founders = founders
		m.connect(members)
	}
	return members
}

func (m *member) connect(members []*member) {
	for _, other := range members {
		m.peers.Connect(other.peers.LocalAddr(), other.peers)
		other.peers.Connect(m.peers.LocalAddr(), m.peers)
	}
}

func (m *member) isolate(members []*member) {
	m.peers.DisconnectAll()
	for _, other := range members {
		other.peers.Disconnect(m.peers.LocalAddr())
	}
}

func idle(context.Context) {}

// start opens the member's directory with an empty state.
func (m *member) start(lead func(context.Context)) {
	m.t.Helper()
	m.state = state.NewStore()
	store, err := Open(m.config, m.state)
	if err != nil {
		m.t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error, 1)
	go func() { ended <- store.Run(ctx, lead) }()
	wait := sync.OnceValue(func() error { return <-ended })
	m.Store, m.wait = store, wait
	m.stop = func() error { cancel(); return wait() }
	m.t.Cleanup(func() { cancel(); _ = wait() })
}

func awaitLeader(t *testing.T, members ...*member) (leader *member) {
	t.Helper()
	testkit.Eventually(t, func() (err error) {
		for _, leader = range members {
			if err = leader.ConfirmLeader(t.Context()); err == nil {
				break
			}
		}
		return err
	})
	return leader
}

// newSingle returns a cluster of one that has been set up.
func newSingle(t *testing.T) *member {
	m := newMembers(t, 1)[0]
	m.start(idle)
	awaitLeader(t, m).must(setUp()...)
	return m
}

func (m *member) must(commands ...*wire.Command) {
	m.t.Helper()
	for _, command := range commands {
		if _, err := m.Propose(m.t.Context(), command); err != nil {
			m.t.Fatal(err)
		}
	}
}

func (m *member) shutDown() {
	m.t.Helper()
	if err := m.stop(); err != nil {
		m.t.Fatal(err)
	}
}

// compact takes a snapshot, and drops all of the log before it but one entry.
func (m *member) compact() {
	m.t.Helper()
	settings := m.raft.ReloadableConfig()
	settings.TrailingLogs = 1
	if err := m.raft.ReloadConfig(settings); err != nil {
		m.t.Fatal(err)
	}
	if err := m.raft.Snapshot().Error(); err != nil {
		m.t.Fatal(err)
	}
}

// batches reads the log from disk.
func (m *member) batches(after uint64) (batches []*wire.Batch) {
	m.t.Helper()
	for index := after + 1; index <= m.raft.AppliedIndex(); index++ {
		var entry raft.Log
		if err := m.logs.GetLog(index, &entry); err != nil {
			m.t.Fatal(err)
		}
		if batch := (&wire.Batch{}); entry.Type == raft.LogCommand {
			if err := proto.Unmarshal(entry.Data, batch); err != nil {
				m.t.Fatal(err)
			}
			batches = append(batches, batch)
		}
	}
	return batches
}

func (m *member) encoded() []byte {
	m.t.Helper()
	var snapshot bytes.Buffer
	if err := m.state.Snapshot().Encode(&snapshot); err != nil {
		m.t.Fatal(err)
	}
	return snapshot.Bytes()
}

// setUp makes a fleet with pool a/x and node n1, which has three cores.
func setUp() []*wire.Command {
	limits := &wire.Limits{Pending: 10_000, PendingPerTenant: 10_000, PendingBytesPerTenant: 64 << 20, EndedSessions: 10_000, HoldsPerScope: 4}
	pool := &pb.Pool{Tenant: "a", Name: "x", Sensitivity: "internal", Vcpus: 1, Memory: "128MiB", Disk: "1GiB"}
	capacity := &wire.Capacity{Cpus: []*wire.CPU{{}, {Id: 1, Core: 1}, {Id: 2, Core: 2}}, Memory: []*wire.Memory{{Mib: 4096}}}
	return []*wire.Command{
		{Kind: &wire.Command_Bootstrap{Bootstrap: &wire.Bootstrap{Cluster: &wire.Cluster{Epoch: 1, Limits: limits}, Operator: &wire.Token{Hash: []byte("o")}}}},
		{Kind: &wire.Command_SetFleet{SetFleet: &wire.SetFleet{Fleet: &pb.Fleet{Tenants: []*pb.Tenant{{Name: "a"}}, Pools: []*pb.Pool{pool}}}}},
		{Kind: &wire.Command_AddJoinGrant{AddJoinGrant: &wire.JoinGrant{
			TokenHash: []byte("t"), Partition: &pb.Partition{Sensitivity: "internal", Tenancy: "shared"},
			ExpiresUnixNano: math.MaxInt64, MaxCpus: 3, MaxMemoryMib: 4096,
		}}},
		{Kind: &wire.Command_JoinNode{JoinNode: &wire.JoinNode{TokenHash: []byte("t"), Name: "n1"}}},
		{Kind: &wire.Command_RegisterNode{RegisterNode: &wire.RegisterNode{Name: "n1", Offer: &wire.RegisterRequest{Capacity: capacity}}}},
	}
}

// create uses the id as the idempotency key, so that it can be retried.
func create(id string) *wire.Command {
	return &wire.Command{Kind: &wire.Command_CreateSessions{CreateSessions: &wire.CreateSessions{
		Key: id, Ids: []string{id}, Specs: []*pb.SessionSpec{{Pool: "a/x"}},
	}}}
}

func pauseNode() *wire.Command {
	return &wire.Command{Kind: &wire.Command_AddHold{AddHold: &wire.AddHold{Hold: &pb.Hold{Scope: &pb.Scope{Kind: api.ScopeNode, Name: "n1"}, Action: api.ActionPause}}}}
}

func resumeNode() *wire.Command {
	return &wire.Command{Kind: &wire.Command_LiftHolds{LiftHolds: &wire.LiftHolds{Scope: &pb.Scope{Kind: api.ScopeNode, Name: "n1"}}}}
}
