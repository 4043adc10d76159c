// Package statetest gives the tests of a leader's loops a real state, and a log that commits at once.
package statetest

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// The settings of a Fleet.
const (
	Pool     = "acme/web"
	Lease    = 10 * time.Second
	Receipts = 50

	memoryMiB = 128
	plenty    = 1 << 20
)

// Fleet is a state with one pool.
type Fleet struct {
	State *state.Store

	t       *testing.T
	mu      sync.Mutex
	index   uint64
	failure error
}

// New returns a fleet that has no node.
func New(t *testing.T) *Fleet {
	f := &Fleet{State: state.NewStore(), t: t}
	limits := &wire.Limits{
		Pending: plenty, PendingPerTenant: plenty, PendingBytesPerTenant: plenty, EndedSessions: plenty, HoldsPerScope: 1, Receipts: Receipts, ReceiptLines: plenty,
	}
	f.Must(&wire.Command{Kind: &wire.Command_Bootstrap{Bootstrap: &wire.Bootstrap{
		Cluster:  &wire.Cluster{TrustDomain: "fleet.test", Epoch: 1, Lease: durationpb.New(Lease), Limits: limits},
		Operator: &wire.Token{Hash: []byte("operator"), Name: "operator", Role: api.RoleOperator},
	}}})
	f.Must(&wire.Command{Kind: &wire.Command_SetFleet{SetFleet: &wire.SetFleet{Fleet: &pb.Fleet{
		Tenants: []*pb.Tenant{{Name: "acme"}},
		Pools: []*pb.Pool{{
			Tenant: "acme", Name: "web", Sensitivity: "internal", Image: "builtin:busybox",
			Vcpus: 1, Memory: "128MiB", Disk: "1GiB", CpuIsolation: "core", Overcommit: 1,
		}},
	}}}})
	return f
}

// Propose applies a command as an entry of its own, at the present time.
func (f *Fleet) Propose(_ context.Context, command *wire.Command) (state.Result, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.failure != nil {
		return state.Result{}, f.failure
	}
	f.index++
	results, err := f.State.Apply(f.index, &wire.Batch{Version: state.LogVersion, UnixNano: time.Now().UnixNano(), Commands: []*wire.Command{proto.CloneOf(command)}})
	if err != nil {
		return state.Result{}, err
	}
	return results[0], results[0].Err
}

// Must is Propose for a command that has to succeed.
func (f *Fleet) Must(command *wire.Command) state.Result {
	f.t.Helper()
	result, err := f.Propose(f.t.Context(), command)
	if err != nil {
		f.t.Fatalf("%v was refused: %v", command, err)
	}
	return result
}

// Fail makes every proposal fail with err, or none if that is nil.
func (f *Fleet) Fail(err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.failure = err
}

// Entries counts the entries of the log.
func (f *Fleet) Entries() uint64 {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.index
}

// AddNode joins a node, and places on it sessions named NODE-0, NODE-1 and so on.
func (f *Fleet) AddNode(name string, sessions uint32) {
	f.t.Helper()
	token := fmt.Append(nil, name, f.Entries())
	f.Must(&wire.Command{Kind: &wire.Command_AddJoinGrant{AddJoinGrant: &wire.JoinGrant{
		TokenHash: token, Partition: &pb.Partition{Sensitivity: "internal", Tenancy: "shared"},
		ExpiresUnixNano: time.Now().Add(time.Hour).UnixNano(), MaxCpus: plenty, MaxMemoryMib: plenty,
	}}})
	f.Must(&wire.Command{Kind: &wire.Command_JoinNode{JoinNode: &wire.JoinNode{TokenHash: token, Name: name, KeyHash: token}}})
	if sessions == 0 {
		return
	}

	capacity := &wire.Capacity{Memory: []*wire.Memory{{Mib: sessions * memoryMiB}}}
	create, plan := &wire.CreateSessions{}, &wire.PlaceSessions{}
	for cpu := range sessions {
		id := fmt.Sprint(name, "-", cpu)
		capacity.Cpus = append(capacity.Cpus, &wire.CPU{Id: cpu, Core: cpu})
		create.Ids, create.Specs = append(create.Ids, id), append(create.Specs, &pb.SessionSpec{Pool: Pool})
		plan.Sessions = append(plan.Sessions, &wire.PlacedSession{
			Session: id, Placement: &wire.Placement{Node: name, Cpus: []uint32{cpu}, Memory: []*wire.Memory{{Mib: memoryMiB}}},
		})
	}
	offer := &wire.RegisterRequest{Address: name + ".test:1", Isolation: api.IsolationKVM, Capacity: capacity}
	f.Must(&wire.Command{Kind: &wire.Command_RegisterNode{RegisterNode: &wire.RegisterNode{Name: name, Offer: offer}}})
	f.Must(&wire.Command{Kind: &wire.Command_CreateSessions{CreateSessions: create}})
	if placed := f.Must(&wire.Command{Kind: &wire.Command_PlaceSessions{PlaceSessions: plan}}).Sessions; len(placed) != len(create.Ids) {
		f.t.Fatalf("only %v were placed on node %s", placed, name)
	}
}

// Count returns how many sessions are in a state.
func (f *Fleet) Count(word string) (sessions int) {
	f.State.Read(func(s *state.State) {
		for session := range s.Sessions(0) {
			if s.StateOf(session) == word {
				sessions++
			}
		}
	})
	return sessions
}

// Run runs a loop until the test ends, or stop is called.
func Run(t *testing.T, loop func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { loop(ctx) })
	stop = func() {
		cancel()
		running.Wait()
	}
	t.Cleanup(stop)
	return stop
}
