package reconcile

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestclient"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/record"
)

// placeIdle lists a session that does nothing, and parks as soon as a node can tell.
func (n *node) placeIdle(id, pool string) *wire.Assignment {
	assignment := n.place(id, pool)
	assignment.Spec.Command, assignment.Pool.ParkAfter = []string{"sleep", "3600"}, durationpb.New(minSamplePeriod)
	return assignment
}

func (n *node) awaitReport(id string, want *wire.Parked) {
	n.t.Helper()
	n.until(id+" is reported as parked with "+want.String(), func() bool { return proto.Equal(n.status(id).GetParked(), want) })
}

// takeBack plays the servers until they have a session as parked.
func (n *node) takeBack(id string) {
	n.t.Helper()
	assignment := n.listed[id]
	n.awaitReport(id, &wire.Parked{Wakes: assignment.GetWakes()})
	assignment.Started, assignment.Placement.Cpus = !assignment.GetWarm(), nil
	n.Apply(n.snapshot())
	if status := n.status(id); status != nil {
		n.t.Fatalf("the servers know all of %s, and it is still reported as %v", id, status)
	}
}

// give lists a session's next turn.
func (n *node) give(id string, cpu int) {
	assignment := n.listed[id]
	assignment.Wakes++
	assignment.Waking, assignment.Placement.Cpus = false, []uint32{uint32(cpu)}
}

// exec runs a script in the background, and leaves its session busy until the test is over or calls leave.
func (n *node) exec(id, script string) (result func() (string, error), leave func()) {
	ctx, leave := context.WithCancel(n.t.Context())
	var output strings.Builder
	done, reconciler := make(chan error, 1), n.Reconciler
	go func() {
		done <- reconciler.CallUnlessHeld(ctx, id, func(guest *guestclient.Client) error {
			process := guestclient.Process{ID: strings.ToLower(rand.Text()), Argv: []string{"sh", "-c", script}}
			_, err := guest.Start(ctx, process)
			if err == nil {
				_, err = guest.Attach(ctx, process.ID, 0, func(o guestclient.Output) error { output.Write(o.Data); return nil })
			}
			done <- err
			<-ctx.Done()
			return nil
		})
	}()
	return func() (string, error) { err := <-done; return output.String(), err }, leave
}

func (n *node) wantOutput(result func() (string, error), want string) {
	n.t.Helper()
	if got, err := result(); got != want || err != nil {
		n.t.Fatalf("got %q and %v, want %q", got, err, want)
	}
}

// wantOn checks every host process of a VM, its shim too.
func (n *node) wantOn(id string, cpu int) {
	n.t.Helper()
	pids, err := n.groups[id].Pids()
	must(n.t, err)
	if len(pids) < 2 {
		n.t.Fatalf("%s has only the processes %v", id, pids)
	}
	for _, pid := range pids {
		if cpus, err := host.ThreadCPUs(pid); err == nil && !slices.Equal(cpus, []int{cpu}) {
			n.t.Errorf("process %d of %s may run on %v, want %d", pid, id, cpus, cpu)
		}
	}
}

func TestAParkedSessionGivesUpItsCoreAndWakesOnAnother(t *testing.T) {
	n := newNode(t)
	n.placeIdle("a", poolA).Spec.Command = []string{"sh", "-c", "echo kept >/tmp/state; exec sleep 3600"}
	n.listed["a"].Pool.OnDisconnect = api.OnDisconnectKeepRunning
	n.runAll()
	n.takeBack("a")
	still := n.wantStill("a")
	if status := n.Status(); status.Parked != 1 || status.Frozen != 0 {
		t.Errorf("got the status %+v", status)
	}

	n.place("b", poolB).Placement.Cpus = []uint32{uint32(n.cpus[0])}
	n.Apply(n.snapshot())
	n.awaitStart("b")
	if progress := n.Report().GetProgress(); progress.GetFrozen().Compare(n.position) != 0 || progress.GetThawed().Compare(n.position) != 0 {
		t.Errorf("at %v a parked VM holds the progress at %v", n.position, progress)
	}

	result, leave := n.exec("a", "cat /tmp/state")
	n.awaitReport("a", &wire.Parked{Wake: true})
	n.listed["a"].Waking = true
	n.Apply(n.snapshot())
	if status := n.status("a"); status != nil {
		t.Errorf("the servers know that it waits, and it is still reported as %v", status)
	}

	// Whatever the servers say, it does not wake beside a stranger. It hands that turn back, and asks again.
	before := n.elapsed("a")
	n.give("a", n.cpus[0])
	n.Apply(n.snapshot())
	n.awaitReport("a", &wire.Parked{Wakes: 1})
	n.listed["a"].Placement.Cpus = nil
	n.Apply(n.snapshot())
	n.awaitReport("a", &wire.Parked{Wakes: 1, Wake: true})
	still()
	if n.elapsed("a") <= before {
		t.Error("its ttl stood still while it was parked")
	}

	n.give("a", n.cpus[1])
	n.Apply(n.snapshot())
	n.wantOutput(result, "kept\n")
	n.wantOn("a", n.cpus[1])
	leave()
	n.takeBack("a")
}

func TestAWakeOntoACoreThatHasGoneIsHandedBack(t *testing.T) {
	n := newNode(t)
	n.placeIdle("a", poolA)
	n.runAll()
	n.takeBack("a")
	result, _ := n.exec("a", "echo elsewhere")
	n.awaitReport("a", &wire.Parked{Wake: true})

	shrunk := n.Node
	shrunk.CPUs = shrunk.CPUs[:1]
	n.Reshape(shrunk)
	n.give("a", n.cpus[1])
	n.Apply(n.snapshot())
	n.awaitReport("a", &wire.Parked{Wakes: 1})
	n.give("a", n.cpus[0])
	n.Apply(n.snapshot())
	n.wantOutput(result, "elsewhere\n")
}

// Each adopted session runs a pass or two, so a new agent must not freeze all the others in each.
func TestAPassTrustsAFreezeOnlyIfNothingHasRunSince(t *testing.T) {
	n := newNode(t)
	n.place("a", poolA)
	n.runAll()
	n.mu.Lock()
	defer n.mu.Unlock()
	s := n.sessions["a"]
	for range 2 {
		s.seat = moving
		n.converge()
		if !n.frozen("a") {
			t.Fatal("a VM that leaves its cores was not frozen")
		}
		recent := time.Now().Add(time.Hour)
		s.confirmed = recent
		if n.converge(); !s.confirmed.Equal(recent) {
			t.Error("it was frozen again at once")
		}
		s.seat = seated
		n.converge()
	}
}

func TestAParkedVMIsOnTheReservedCPUs(t *testing.T) {
	n := newNode(t)
	n.reserved = n.cpus[:1]
	n.restart()
	n.placeIdle("b", poolB)
	n.runAll()
	n.takeBack("b")
	n.wantOn("b", n.cpus[0])

	result, _ := n.exec("b", "echo here")
	n.awaitReport("b", &wire.Parked{Wake: true})
	n.give("b", n.cpus[1])
	n.Apply(n.snapshot())
	n.wantOutput(result, "here\n")
	n.wantOn("b", n.cpus[1])
}

// waiter has every session wait for something outside, if its name is in waiting.
type waiter struct{ waiting *sync.Map }

type waitingFollower struct {
	waiter
	id string
}

func (w waiter) Bind(bound Bound) (Follower, error) {
	return waitingFollower{w, bound.Run.GetAssignment().GetSession()}, nil
}

func (waitingFollower) Change(*wire.Assignment, bool) func() { return nil }
func (waitingFollower) End()                                 {}

func (f waitingFollower) Busy() (bool, time.Time) {
	_, waits := f.waiting.Load(f.id)
	return waits, time.Time{}
}

func TestOnlyAnIdleSessionParks(t *testing.T) {
	n := newNode(t)
	outside := waiter{&sync.Map{}}
	outside.waiting.Store("waits", true)
	n.listeners = []Listener{outside}
	n.restart()
	n.placeIdle("works", poolB).Spec.Command = []string{"sh", "-c", "while :; do :; done"}
	n.placeIdle("waits", poolA)
	n.placeIdle("talks", poolA).Spec.Command = []string{"sh", "-c", "mkfifo /tmp/f; while :; do echo .; read -t 0.2 <>/tmp/f; done"}
	n.placeIdle("called", poolA).Pool.ParkAfter = durationpb.New(2 * time.Second)
	n.listed["talks"].Pool.ParkAfter = durationpb.New(2 * time.Second)
	n.Apply(n.snapshot())
	n.lease()
	n.awaitStart("called")
	result, _ := n.exec("called", "true")
	n.wantOutput(result, "")
	n.runAll()

	// This one comes last, so that the others have had longer than they need.
	n.placeIdle("idles", poolA).Pool.ParkAfter = durationpb.New(2 * time.Second)
	n.runAll()
	n.takeBack("idles")
	for _, id := range []string{"works", "waits", "talks", "called"} {
		if n.status(id).GetParked() != nil {
			t.Errorf("the session that %s has parked", id)
		}
	}

	outside.waiting.Store("idles", true)
	n.awaitReport("idles", &wire.Parked{Wake: true})
	outside.waiting.Delete("waits")
	n.takeBack("waits")
}

func TestASessionThatCannotBeRecordedDoesNotPark(t *testing.T) {
	n := newNode(t)
	n.placeIdle("a", poolA).Pool.ParkAfter = durationpb.New(time.Second)
	n.runAll()
	_, leave := n.exec("a", "true")
	path := n.records.runPath("a")
	n.until("a directory is in the record's way", func() bool { return errors.Join(os.RemoveAll(path), os.MkdirAll(path+"/x", 0o700)) == nil })
	leave()
	n.until("it has been frozen and thawed again", func() bool { return n.thaws("a") > 0 })
	if parked := n.status("a").GetParked(); parked != nil {
		t.Errorf("it is reported as %v", parked)
	}
	must(t, os.RemoveAll(path))
	n.takeBack("a")
}

func TestNoWakeLiftsAHold(t *testing.T) {
	n := newNode(t)
	n.placeIdle("a", poolA)
	n.runAll()
	n.takeBack("a")
	still := n.wantStill("a")

	result, _ := n.exec("a", "echo late")
	n.awaitReport("a", &wire.Parked{Wake: true})
	n.give("a", n.cpus[1])
	n.Apply(n.snapshot(poolA))
	if _, err := result(); !errors.Is(err, ErrHeld) {
		t.Errorf("the call that waited got %v, want %v", err, ErrHeld)
	}
	before := n.elapsed("a")
	frozen, err := n.Frozen("a")
	must(t, err)
	n.passes()
	must(t, frozen.Undisturbed())
	if after := n.elapsed("a"); after != before {
		t.Errorf("it has used %s of its ttl while it was held", after-before)
	}

	n.endLease()
	n.Apply(n.snapshot())
	still()
	n.lease()
	result, _ = n.exec("a", "echo now")
	n.wantOutput(result, "now\n")
}

// Holds come and go as fast as they can, so that some fall into each step of a park and of a wake.
func TestHoldsRaceWithParksAndWakes(t *testing.T) {
	n := newNode(t)
	a := n.placeIdle("a", poolA)
	n.runAll()
	for turn := range 6 {
		n.until("it parks, or is about to", func() bool {
			n.mu.Lock()
			defer n.mu.Unlock()
			return n.sessions["a"].seat != seated
		})
		n.Apply(n.snapshot(poolA))
		still := n.wantStill("a")
		n.until("it has parked, or gone back", func() bool {
			n.mu.Lock()
			defer n.mu.Unlock()
			return n.sessions["a"].seat != moving
		})
		still()
		n.Apply(n.snapshot())
		n.takeBack("a")

		n.give("a", n.cpus[turn%2])
		n.Apply(n.snapshot())
		time.Sleep(time.Duration(turn) * 300 * time.Microsecond)
		n.Apply(n.snapshot(poolA))
		still = n.wantStill("a")
		time.Sleep(20 * time.Millisecond)
		still()
		n.Apply(n.snapshot())
		result, leave := n.exec("a", "echo on")
		n.wantOutput(result, "on\n")
		n.wantOn("a", int(a.GetPlacement().GetCpus()[0]))
		leave()
	}
}

func TestATurnThatHasEndedStaysEndedAcrossRestarts(t *testing.T) {
	n := newNode(t)
	a := n.placeIdle("a", poolA)
	a.Pool.OnDisconnect = api.OnDisconnectKeepRunning
	n.runAll()
	n.awaitReport("a", &wire.Parked{})
	still := n.wantStill("a")
	parkedRun := &wire.Run{}
	must(t, record.Load(n.records.runPath("a"), parkedRun))

	// The report was lost, or a restore has undone it.
	n.restart()
	n.runAll()
	n.takeBack("a")
	n.restart()
	n.place("b", poolB).Placement.Cpus = []uint32{uint32(n.cpus[0])}
	n.Apply(n.snapshot())
	n.lease()
	n.awaitStart("b")
	still()

	result, _ := n.exec("a", "echo woken")
	n.awaitReport("a", &wire.Parked{Wake: true})
	n.give("a", n.cpus[1])
	n.Apply(n.snapshot())
	n.wantOutput(result, "woken\n")

	// The agent dies before it has recorded the wake.
	records := n.records
	n.stopAgent()
	must(t, records.saveRun(parkedRun))
	n.restart()
	n.wantStill("a")
	result, _ = n.exec("a", "echo again")
	n.Apply(n.snapshot())
	n.lease()
	n.wantOutput(result, "again\n")
	n.wantOn("a", n.cpus[1])
}

func TestARestoreMovesARunningVM(t *testing.T) {
	n := newNode(t)
	a, b := n.place("a", poolA), n.place("b", poolB)
	n.runAll()
	a.Started, b.Started = true, true

	a.Placement, b.Placement = b.Placement, a.Placement
	n.Apply(n.snapshot())
	for id, cpu := range map[string]int{"a": n.cpus[1], "b": n.cpus[0]} {
		result, leave := n.exec(id, "echo moved")
		n.wantOutput(result, "moved\n")
		n.wantOn(id, cpu)
		leave()
	}

	n.place("c", poolB).Placement.Cpus = a.Placement.Cpus
	a.Wakes, a.Placement.Cpus = 7, nil
	n.Apply(n.snapshot())
	still := n.wantStill("a")
	n.awaitStart("c")
	n.exec("a", "true")
	n.awaitReport("a", &wire.Parked{Wakes: 7, Wake: true})
	still()
}

func TestAParkedSessionGetsItsGraceOnlyWithCores(t *testing.T) {
	n := newNode(t)
	for _, id := range []string{"woken", "left"} {
		n.placeIdle(id, poolA).Spec.Command = []string{"sh", "-c", "trap 'exit 7' TERM; sleep 3600 & wait"}
	}
	n.runAll()
	n.takeBack("woken")
	n.takeBack("left")
	n.listed["left"].Termination = &wire.Termination{Grace: durationpb.New(100 * time.Millisecond)}
	n.listed["woken"].Termination = &wire.Termination{Grace: durationpb.New(time.Hour)}
	n.Apply(n.snapshot())
	n.wantEnd("left", "stopped")
	if thaws := n.thaws("left"); thaws != 0 {
		t.Errorf("the one without cores was thawed %d times", thaws)
	}
	n.give("woken", n.cpus[1])
	n.Apply(n.snapshot())
	n.wantEnd("woken", "")
	if code := n.status("woken").GetOutcome().GetExitCode(); code != 7 {
		t.Errorf("the one with cores exited %d, want 7", code)
	}
}
