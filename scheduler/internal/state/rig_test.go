package state_test

import (
	"bytes"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/queue"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// tester is what testing.T and rapid.T have in common.
type tester interface {
	Helper()
	Fatalf(format string, args ...any)
}

// rig is a store and the log that it has been fed.
type rig struct {
	t     tester
	store *state.Store
	now   time.Time
	log   []*wire.Batch
}

func newRig(t tester) *rig {
	return &rig{t: t, store: state.NewStore(), now: time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)}
}

// newFleet returns a rig with pools a/x, a/y and b/x, and a shared node n1 of two cores.
func newFleet(t tester, limits *wire.Limits) *rig {
	r := newRig(t)
	r.must(bootstrap(limits), setFleet(0, "a/x", "a/y", "b/x"))
	r.addNode("n1", "shared")
	return r
}

func roomy() *wire.Limits {
	return &wire.Limits{Pending: 100, PendingPerTenant: 100, PendingBytesPerTenant: 1 << 20, EndedSessions: 100, HoldsPerScope: 4, Receipts: 100, ReceiptLines: 1000}
}

// apply gives the store its own copy of an entry, as Raft does. The entry at log[i] has index i+1.
func apply(t tester, store *state.Store, i int, batch *wire.Batch) []state.Result {
	t.Helper()
	results, err := store.Apply(uint64(i+1), proto.CloneOf(batch))
	if err != nil {
		t.Fatalf("entry %d halted the state: %v", i+1, err)
	}
	return results
}

func (r *rig) do(commands ...*wire.Command) []state.Result {
	r.t.Helper()
	r.log = append(r.log, &wire.Batch{Version: state.LogVersion, UnixNano: r.now.UnixNano(), Commands: commands})
	// Random histories encode their snapshots late themselves, and long ones would take too long.
	if _, scripted := r.t.(*testing.T); scripted && len(r.log) <= 40 {
		defer unchanged(r.t, r.store.Snapshot())()
	}
	return apply(r.t, r.store, len(r.log)-1, r.log[len(r.log)-1])
}

// unchanged returns a check that later entries have left a snapshot as it was, which then releases it.
func unchanged(t tester, snapshot *state.Snapshot) (check func()) {
	before := encode(t, snapshot)
	return func() {
		if !bytes.Equal(encode(t, snapshot), before) {
			t.Fatalf("an entry changed a snapshot that was taken before it")
		}
		snapshot.Release()
	}
}

// must returns the result of the last command.
func (r *rig) must(commands ...*wire.Command) state.Result {
	r.t.Helper()
	results := r.do(commands...)
	for i, result := range results {
		if result.Err != nil {
			r.t.Fatalf("%v was refused: %v", commands[i], result.Err)
		}
	}
	return results[len(results)-1]
}

func (r *rig) refused(reason string, command *wire.Command) *pb.Refusal {
	r.t.Helper()
	err := r.do(command)[0].Err
	if api.RefusalOf(err).GetReason() != reason {
		r.t.Fatalf("%v: got %v, want a refusal for %q", command, err, reason)
	}
	return api.RefusalOf(err)
}

func (r *rig) addNode(name, tenancy string) {
	r.t.Helper()
	r.must(grant(name, "internal", tenancy, r.now.Add(time.Hour)), join(name, name), register(name, machine(2, 2, 1, 4096)))
}

// plan asks the real planner, and tells it of no hold: only the state machine keeps to them.
func (r *rig) plan() *wire.Command {
	return r.planFor(func(*state.State, *state.Session) bool { return true })
}

func (r *rig) planFor(include func(*state.State, *state.Session) bool) *wire.Command {
	plan := &wire.PlaceSessions{}
	r.store.Exclusive(func(s *state.State) {
		var waiting []queue.Entry
		for session := range s.Pending() {
			if include(s, session) {
				waiting = append(waiting, queue.Entry{Seq: session.Sequence, Request: s.Request(session)})
			}
		}
		for _, d := range queue.NewPlanner().Gather(slices.Values(waiting)).Plan(s.Placer(), nil, 100, queue.Idle{}).Sessions {
			plan.Sessions = append(plan.Sessions, &wire.PlacedSession{Session: d.Session, Placement: wire.NewPlacement(d.Placement)})
		}
	})
	return &wire.Command{Kind: &wire.Command_PlaceSessions{PlaceSessions: plan}}
}

func (r *rig) run(id, pool string) {
	r.t.Helper()
	r.must(create("", pool, id))
	r.must(r.plan(), report("n1", started(id)))
}

// expect compares the sessions with a list like "s1:running s2:pending".
func (r *rig) expect(want string) {
	r.t.Helper()
	var got []string
	r.store.Read(func(s *state.State) {
		for session := range s.Sessions(0) {
			got = append(got, session.ID+":"+s.StateOf(session))
		}
	})
	if got := strings.Join(got, " "); got != want {
		r.t.Fatalf("the sessions are %q, want %q", got, want)
	}
}

func encode(t tester, snapshot *state.Snapshot) []byte {
	t.Helper()
	var encoded bytes.Buffer
	if err := snapshot.Encode(&encoded); err != nil {
		t.Fatalf("cannot encode a snapshot: %v", err)
	}
	return encoded.Bytes()
}

func restored(t tester, snapshot []byte) *state.Store {
	t.Helper()
	store := state.NewStore()
	if err := store.Restore(bytes.NewReader(snapshot)); err != nil {
		t.Fatalf("%v", err)
	}
	return store
}

func bootstrap(limits *wire.Limits) *wire.Command {
	return &wire.Command{Kind: &wire.Command_Bootstrap{Bootstrap: &wire.Bootstrap{
		Cluster:  &wire.Cluster{TrustDomain: "fleet.test", Epoch: 1, Lease: durationpb.New(10 * time.Second), Limits: limits},
		Operator: &wire.Token{Hash: []byte("operator"), Name: "operator", Role: "operator"},
	}}}
}

func setLease(lease time.Duration) *wire.Command {
	return &wire.Command{Kind: &wire.Command_SetLease{SetLease: &wire.SetLease{Lease: durationpb.New(lease)}}}
}

func newPool(fullName string) *pb.Pool {
	tenant, name, _ := strings.Cut(fullName, "/")
	return &pb.Pool{
		Tenant: tenant, Name: name, Sensitivity: "internal", Image: "builtin:busybox",
		Vcpus: 1, Memory: "128MiB", Disk: "1GiB", CpuIsolation: "core", Overcommit: 1,
	}
}

// setFleet declares these pools and their tenants.
func setFleet(revision uint64, pools ...string) *wire.Command {
	f := &pb.Fleet{}
	for _, name := range pools {
		pool := newPool(name)
		f.Pools = append(f.Pools, pool)
		if !slices.ContainsFunc(f.Tenants, func(t *pb.Tenant) bool { return t.Name == pool.Tenant }) {
			f.Tenants = append(f.Tenants, &pb.Tenant{Name: pool.Tenant})
		}
	}
	return &wire.Command{Kind: &wire.Command_SetFleet{SetFleet: &wire.SetFleet{Fleet: f, BaseRevision: revision}}}
}

const grantedCPUs, grantedMiB = 12, 8192

func grant(token, sensitivity, tenancy string, expires time.Time) *wire.Command {
	return &wire.Command{Kind: &wire.Command_AddJoinGrant{AddJoinGrant: &wire.JoinGrant{
		TokenHash: []byte(token), Partition: &pb.Partition{Sensitivity: sensitivity, Tenancy: tenancy},
		ExpiresUnixNano: expires.UnixNano(), MaxCpus: grantedCPUs, MaxMemoryMib: grantedMiB,
	}}}
}

func join(token, name string) *wire.Command {
	return &wire.Command{Kind: &wire.Command_JoinNode{JoinNode: &wire.JoinNode{TokenHash: []byte(token), Name: name, KeyHash: []byte(name)}}}
}

// machine numbers CPUs as Linux does on x86: the first thread of every core, then the second.
func machine(cores, threads, sockets, mib uint32) *wire.Capacity {
	capacity := &wire.Capacity{}
	for id := range cores * threads {
		core := id % cores
		capacity.Cpus = append(capacity.Cpus, &wire.CPU{Id: id, Core: core, Cache: core % sockets, Numa: int32(core % sockets)})
	}
	for socket := range sockets {
		capacity.Memory = append(capacity.Memory, &wire.Memory{Numa: int32(socket), Mib: mib / sockets})
	}
	return capacity
}

func register(name string, capacity *wire.Capacity) *wire.Command {
	offer := &wire.RegisterRequest{Address: name + ".test:1", Runtime: "microvm", Isolation: api.IsolationKVM, Capacity: capacity}
	return &wire.Command{Kind: &wire.Command_RegisterNode{RegisterNode: &wire.RegisterNode{Name: name, Offer: offer}}}
}

func removeNode(name string) *wire.Command {
	return &wire.Command{Kind: &wire.Command_RemoveNode{RemoveNode: &wire.RemoveNode{Name: name}}}
}

// create uses the pool as the digest of the request.
func create(key, pool string, ids ...string) *wire.Command {
	command := &wire.CreateSessions{Key: key, Digest: []byte(pool), Ids: ids}
	for range ids {
		command.Specs = append(command.Specs, &pb.SessionSpec{Pool: pool, Env: map[string]string{"A": "private", "B": "too"}})
	}
	return &wire.Command{Kind: &wire.Command_CreateSessions{CreateSessions: command}}
}

func report(node string, statuses ...*wire.SessionStatus) *wire.Command {
	return &wire.Command{Kind: &wire.Command_ReportSessions{ReportSessions: &wire.ReportSessions{Node: node, Sessions: statuses}}}
}

func started(id string) *wire.SessionStatus {
	return &wire.SessionStatus{Session: id, Started: true, Isolation: api.IsolationKVM}
}

func exited(id string) *wire.SessionStatus {
	return &wire.SessionStatus{Session: id, Outcome: &wire.Outcome{ExitCode: new(int32(0))}}
}

func stop(id string, grace time.Duration) *wire.Command {
	return &wire.Command{Kind: &wire.Command_StopSession{StopSession: &wire.StopSession{Session: id, Grace: durationpb.New(grace), Who: "ana"}}}
}

// scope parses "fleet" or "pool a/x".
func scope(text string) *pb.Scope {
	kind, name, _ := strings.Cut(text, " ")
	return &pb.Scope{Kind: kind, Name: name}
}

func scopeText(s *pb.Scope) string { return strings.TrimSpace(s.GetKind() + " " + s.GetName()) }

func hold(action, over, who string) *wire.Command {
	return &wire.Command{Kind: &wire.Command_AddHold{AddHold: &wire.AddHold{Hold: &pb.Hold{Id: who + "/" + over, Scope: scope(over), Action: action, Kind: "operator", Who: who}}}}
}

func pause(over string) *wire.Command  { return hold(api.ActionPause, over, "ana") }
func revoke(over string) *wire.Command { return hold(api.ActionRevoke, over, "ana") }

func resume(over string) *wire.Command {
	return lift(over, api.HoldOperator, api.HoldTenant, api.HoldHarness, api.HoldRestore)
}

func lift(over string, kinds ...string) *wire.Command {
	return &wire.Command{Kind: &wire.Command_LiftHolds{LiftHolds: &wire.LiftHolds{Scope: scope(over), Kinds: kinds}}}
}

func drain(node string, deadline *time.Duration) *wire.Command {
	command := &wire.DrainNode{Name: node, Who: "ana", Grace: durationpb.New(10 * time.Second)}
	if deadline != nil {
		command.Deadline = durationpb.New(*deadline)
	}
	return &wire.Command{Kind: &wire.Command_DrainNode{DrainNode: command}}
}

func cancelDrain(node string) *wire.Command {
	return &wire.Command{Kind: &wire.Command_CancelDrain{CancelDrain: &wire.CancelDrain{Name: node}}}
}

func expire(node string, sequence uint64) *wire.Command {
	return &wire.Command{Kind: &wire.Command_ExpireDrain{ExpireDrain: &wire.ExpireDrain{Name: node, Sequence: sequence}}}
}

func release(node string) *wire.Command {
	return &wire.Command{Kind: &wire.Command_ReleaseNode{ReleaseNode: &wire.ReleaseNode{Name: node}}}
}

func erased(node, key string) *wire.Command {
	return &wire.Command{Kind: &wire.Command_RecordErasure{RecordErasure: &wire.RecordErasure{Name: node, KeyHash: []byte(key)}}}
}
