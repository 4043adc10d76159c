package reconcile

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rs/zerolog"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/containerdtest"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/cgroup"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/containerd"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/local"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/spool"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/watchdog"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

// The two pools of these tests. Each has a CPU, on which its sessions share one group.
const poolA, poolB = "acme/a", "globex/b"

var scratchRoot string

func TestMain(m *testing.M) {
	containerdtest.Isolate()
	var err error
	if scratchRoot, err = os.MkdirTemp("/var/tmp", "bulkhead-reconcile-test-"); err != nil {
		panic(err)
	}
	defer vm.RemoveTree(scratchRoot) //nolint:errcheck // the tests are over
	m.Run()
}

var buildGuest = sync.OnceValues(func() (string, error) { return testkit.BuildStatic(scratchRoot, "bulkhead-guest") })

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// node is a reconciler with real containers, cgroups and watchdog. The test plays the servers.
type node struct {
	*Reconciler
	t       *testing.T
	runtime containerd.Config
	cpus    []int
	tree    *cgroup.Tree
	guard   *watchdog.Client
	seen    *wire.Position
	// listeners are those of the next restart.
	listeners []Listener
	// reserved are the CPUs that the node keeps for itself after the next restart.
	reserved []int

	// listed and position are the servers' state.
	listed   map[string]*wire.Assignment
	position *wire.Position
	groups   map[string]*cgroup.Group

	// starts and reaps hold up those steps of every VM for as long as the test has them locked.
	starts, reaps sync.RWMutex
}

type stallingRuntime struct {
	vm.Runtime
	n *node
}

func (r stallingRuntime) Start(ctx context.Context, machine vm.Machine) (vm.Monitor, error) {
	r.n.starts.RLock()
	defer r.n.starts.RUnlock()
	return r.Runtime.Start(ctx, machine)
}

func (r stallingRuntime) Reap(ctx context.Context, id string) error {
	r.n.reaps.RLock()
	defer r.n.reaps.RUnlock()
	return r.Runtime.Reap(ctx, id)
}

func (n *node) stall(step *sync.RWMutex) (release func()) {
	step.Lock()
	release = sync.OnceFunc(step.Unlock)
	n.t.Cleanup(release)
	return release
}

func newNode(t *testing.T) *node {
	t.Parallel()
	daemon := containerdtest.Start(t)
	testkit.NeedCommand(t, "busybox")
	guest, err := buildGuest()
	must(t, err)
	name := "bulkhead-test-" + strings.ToLower(rand.Text()[:12])
	n := &node{
		t: t, listed: map[string]*wire.Assignment{}, position: &wire.Position{Epoch: 1, Index: 100}, groups: map[string]*cgroup.Group{},
		runtime: containerd.Config{Handler: containerd.HandlerRunc, Address: daemon.Address, GuestBinary: guest, Name: name, StateDir: filepath.Join(scratchRoot, name)},
	}
	if n.cpus, err = host.AllowedCPUs(); len(n.cpus) < 2 {
		testkit.Missing(t, "two CPUs (%v)", err)
	}
	n.tree, err = cgroup.Open(name)
	must(t, err)

	socket := filepath.Join(n.runtime.StateDir, "watchdog")
	guarding, stop := context.WithCancel(context.Background())
	var guard sync.WaitGroup
	guard.Go(func() { _ = watchdog.Run(guarding, watchdog.Config{Socket: socket, Tree: name}) })
	n.guard = watchdog.NewClient(socket)
	t.Cleanup(func() {
		n.stopAgent()
		stop()
		guard.Wait()
		config := n.hostConfig(nil)
		config.Reaper = containerd.Reaper(config.StateDir, zerolog.Nop())
		must(t, errors.Join(n.guard.Close(), vm.Wipe(context.Background(), config)))
	})
	testkit.Eventually(t, func() error { return n.guard.Extend(t.Context(), 0) })
	n.restart()
	return n
}

func (n *node) hostConfig(runtime vm.Runtime) vm.Config {
	return vm.Config{Name: n.runtime.Name, StateDir: n.runtime.StateDir, RunDir: filepath.Join("/run", n.runtime.Name), Runtime: runtime}
}

func (n *node) stopAgent() {
	if n.Reconciler != nil {
		n.Close()
		must(n.t, n.Host.Close())
		n.Reconciler = nil
	}
}

func (n *node) restart() {
	n.t.Helper()
	n.stopAgent()
	dir := n.runtime.StateDir
	runtime, err := containerd.New(n.t.Context(), n.runtime)
	must(n.t, err)
	machines, err := vm.NewHost(n.hostConfig(stallingRuntime{runtime, n}))
	must(n.t, err)
	logs, err := spool.Open(filepath.Join(dir, "logs"), spool.DefaultLimits)
	must(n.t, err)
	shape := placement.Node{
		Name: "n", Partition: placement.Partition{Sensitivity: placement.Internal, Tenancy: placement.Shared}, Memory: []placement.Memory{{MiB: 4096}},
		CPUs: []placement.CPU{{ID: n.cpus[0], Core: n.cpus[0]}, {ID: n.cpus[1], Core: n.cpus[1]}}, Reserved: n.reserved,
	}
	n.Reconciler, n.seen, err = New(n.t.Context(), Config{
		Dir: filepath.Join(dir, "sessions"), Node: shape, Host: machines, Logs: logs, Watchdog: n.guard, Listeners: n.listeners,
		Local: local.Store{DataDir: dir, RunDir: filepath.Join(dir, "run"), Name: "n"}, Log: zerolog.New(zerolog.NewTestWriter(n.t)),
	})
	must(n.t, err)
}

// place lists a session whose command wants the CPU every few milliseconds.
func (n *node) place(id, pool string) *wire.Assignment {
	tenant, name, _ := strings.Cut(pool, "/")
	cpu := n.cpus[slices.Index([]string{poolA, poolB}, pool)]
	n.listed[id] = &wire.Assignment{
		Session: id,
		Spec:    &pb.SessionSpec{Pool: pool, Group: "g", Command: []string{"sh", "-c", "while :; do sleep 0.02; done"}},
		Pool: &pb.Pool{
			Tenant: tenant, Name: name, Sensitivity: "internal", Image: "builtin:busybox", Vcpus: 1, Memory: "128MiB", Disk: "16MiB",
			CpuIsolation: "core", Overcommit: 8, Ttl: durationpb.New(time.Hour), OnDisconnect: api.OnDisconnectFreeze,
		},
		Placement: wire.NewPlacement(placement.Placement{Node: "n", CPUs: []int{cpu}, Memory: []placement.Memory{{MiB: 128}}}),
	}
	return n.listed[id]
}

// snapshot returns the servers' state at their next position, with these pools held.
func (n *node) snapshot(held ...string) *wire.FollowResponse {
	n.position.Index++
	update := &wire.FollowResponse{Position: n.position, Snapshot: true}
	for _, assignment := range n.listed {
		update.Assignments = append(update.Assignments, assignment)
	}
	for _, pool := range held {
		update.Held = append(update.Held, fleet.Scope{Kind: api.ScopePool, Name: pool}.Proto())
	}
	return proto.CloneOf(update)
}

func (n *node) lease() {
	n.t.Helper()
	must(n.t, n.Extend(n.t.Context(), host.Uptime()+30*time.Minute))
}

func (n *node) endLease() {
	n.t.Helper()
	must(n.t, n.Extend(n.t.Context(), host.Uptime()))
}

func (n *node) until(what string, holds func() bool) {
	n.t.Helper()
	testkit.Eventually(n.t, func() error {
		if !holds() {
			return errors.New("it is not so that " + what)
		}
		return nil
	})
}

func (n *node) status(id string) *wire.SessionStatus {
	for _, status := range n.Report().GetSessions() {
		if status.GetSession() == id {
			return status
		}
	}
	return nil
}

// runAll has the node run whatever is listed.
func (n *node) runAll() {
	n.t.Helper()
	n.Apply(n.snapshot())
	n.lease()
	for id := range n.listed {
		n.awaitStart(id)
	}
}

func (n *node) awaitStart(id string) {
	n.t.Helper()
	n.until(id+" has started or ended", func() bool { return n.status(id) != nil })
	if outcome := n.status(id).GetOutcome(); outcome != nil {
		n.t.Fatalf("%s has ended: %v", id, outcome)
	}
	for machine, run := range RunsByVM(n.Dir) {
		n.groups[run.GetAssignment().GetSession()] = n.tree.Group(machine)
	}
}

func (n *node) wantEnd(id, saying string) {
	n.t.Helper()
	n.until(id+" has ended", func() bool { return n.status(id).GetOutcome() != nil })
	if outcome := n.status(id).GetOutcome(); !strings.Contains(outcome.GetFailure(), saying) {
		n.t.Errorf("%s ended with %v, want %q", id, outcome, saying)
	}
	if n.groups[id] != nil && n.exists(id) {
		n.t.Errorf("the end of %s is reported, and its cgroup is still there", id)
	}
}

func (n *node) awaitForgotten(id string) {
	n.t.Helper()
	n.until(id+" is forgotten", func() bool {
		_, err := os.Stat(n.records.runPath(id))
		return errors.Is(err, os.ErrNotExist) && n.status(id) == nil
	})
}

func (n *node) exists(id string) bool {
	_, err := n.groups[id].Frozen()
	return !errors.Is(err, os.ErrNotExist)
}

func (n *node) frozen(id string) bool {
	n.t.Helper()
	frozen, err := n.groups[id].Frozen()
	must(n.t, err)
	return frozen
}

// passes waits for the reconciler's own passes, in which it would do whatever it is going to.
func (n *node) passes() {
	n.t.Helper()
	for range 3 {
		n.mu.Lock()
		converged := n.converged
		n.mu.Unlock()
		<-converged
	}
}

func (n *node) thaws(id string) int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.sessions[id].thaws
}

func (n *node) elapsed(id string) time.Duration {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.sessions[id].elapsed
}

// wantStill checks that a session is frozen, and returns a check that it has not run since. It goes by
// the scheduler's count for the session's command, which the briefest thaw would move.
func (n *node) wantStill(id string) (sinceThen func()) {
	n.t.Helper()
	if !n.frozen(id) {
		n.t.Fatalf("%s is not frozen", id)
	}
	must(n.t, n.groups[id].Freeze(n.t.Context())) // The freeze may be under way still.
	before := n.turns(id)
	return func() {
		n.t.Helper()
		if after := n.turns(id); !n.frozen(id) || after != before {
			n.t.Errorf("%s has run: its processes had %q turns on a CPU, and now %q", id, before, after)
		}
	}
}

// turns says how often each process of the session's command has been given a CPU.
func (n *node) turns(id string) (turns string) {
	n.t.Helper()
	pids, err := n.groups[id].Pids()
	must(n.t, err)
	for _, pid := range pids {
		name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", pid))
		stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/schedstat", pid))
		if fields := strings.Fields(string(stat)); len(fields) == 3 && !strings.HasPrefix(string(name), "containerd") {
			turns += fmt.Sprintf("%d:%s ", pid, fields[2])
		}
	}
	if turns == "" {
		n.t.Fatalf("none of the processes %v of %s has scheduler statistics", pids, id)
	}
	return turns
}

func (n *node) wantRunning(id string) {
	n.t.Helper()
	before := n.turns(id)
	n.until(id+" runs", func() bool { return !n.frozen(id) && n.turns(id) != before })
}
