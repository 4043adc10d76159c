package cgroup

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

func wantFrozen(t *testing.T, g *Group, want bool) {
	t.Helper()
	if got, err := g.Frozen(); got != want || err != nil {
		t.Errorf("got frozen %t (%v), want %t", got, err, want)
	}
}

func TestFrozenGroupGainsNoCPUTime(t *testing.T) {
	eachVersion(t, func(t *testing.T, tree *Tree) {
		g := makeGroup(t, tree, "a")
		w := start(t, g, "count")
		w.progress(t)
		wantFrozen(t, g, false)

		must(t, g.Freeze(t.Context()))
		count := w.count.Load()
		wantFrozen(t, g, true)
		// A thread counts as frozen just before it leaves its CPU, and is charged as it leaves.
		letOthersRun(t, tree)
		before, err := g.CPUTime()
		must(t, err)
		letOthersRun(t, tree)
		if after, err := g.CPUTime(); after != before || before == 0 || w.count.Load() != count {
			t.Errorf("CPU time went from %s to %s (%v), and the count from %d to %d", before, after, err, count, w.count.Load())
		}

		must(t, g.Thaw())
		wantFrozen(t, g, false)
		w.progress(t)
	})
}

func TestProcessFreezesAsItJoins(t *testing.T) {
	eachVersion(t, func(t *testing.T, tree *Tree) {
		g := makeGroup(t, tree, "a")
		must(t, g.Freeze(t.Context()))
		w := start(t, g, "count")
		letOthersRun(t, tree)
		if count := w.count.Load(); count != 0 {
			t.Errorf("the workload counted to %d", count)
		}
		must(t, g.Thaw())
		w.progress(t)
	})
}

func TestFreezeIsRequestedEvenIfTheContextHasEnded(t *testing.T) {
	eachVersion(t, func(t *testing.T, tree *Tree) {
		g := makeGroup(t, tree, "a")
		start(t, g, "count").progress(t)
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		if err := g.Freeze(ctx); err != nil && !errors.Is(err, context.Canceled) {
			t.Fatal(err)
		}
		wantFrozen(t, g, true)
	})
}

func TestThawUndoesAnInterruptedKill(t *testing.T) {
	eachVersion(t, func(t *testing.T, tree *Tree) {
		g := makeGroup(t, tree, "a")
		w := start(t, g, "count")
		must(t, tree.freeze(t.Context(), g.dir(freezer)))
		must(t, g.Thaw())
		w.progress(t)
	})
}

// The check that stands in for cgroup.events must agree with it where there are no kernel threads.
func TestUserThreadsStopped(t *testing.T) {
	tree := openV2(t)
	g := makeGroup(t, tree, "a")
	start(t, g, "count").progress(t)
	await := func(want bool) {
		testkit.Eventually(t, func() error {
			if got, err := userThreadsStopped(g.child(freezer)); got != want || err != nil {
				return errors.Join(fmt.Errorf("got stopped %t", got), err)
			}
			return nil
		})
	}
	await(false)
	must(t, g.Freeze(t.Context()))
	await(true)
}

func TestIsActiveUserThread(t *testing.T) {
	for stat, want := range map[string]bool{
		"7 (qemu) R 1 7 7 0 -1 4194560 9":           true,
		"7 (qemu) D 1 7 7 0 -1 4194560 9":           true,
		"7 (qemu) S 1 7 7 0 -1 4194560 9":           false,
		"7 (vhost-7) R 2 0 0 0 -1 2129984 0":        false,
		"7 (a) S 1 1 1 1 1) R 1 7 7 0 -1 4194560 9": true,
	} {
		if got, err := isActiveUserThread(stat); got != want || err != nil {
			t.Errorf("%q: got %t (%v), want %t", stat, got, err, want)
		}
	}
	wantError(t, errorOf(isActiveUserThread("7 (qemu) S")), "unexpected")
}

func TestKillDoesNotLetAFrozenGroupRunAgain(t *testing.T) {
	eachVersion(t, func(t *testing.T, tree *Tree) {
		g := makeGroup(t, tree, "a")
		w := start(t, g, "count")
		bystander := start(t, makeGroup(t, tree, "b"), "count")
		w.progress(t)
		must(t, g.Freeze(t.Context()))
		count := w.count.Load()

		must(t, g.Kill())
		w.awaitKilled(t)
		if after := w.count.Load(); after != count {
			t.Errorf("the workload counted on from %d to %d", count, after)
		}
		if frozen, err := g.Frozen(); !frozen {
			t.Errorf("the kill has thawed the group (%v)", err)
		}
		bystander.progress(t)
	})
}

func TestKillCatchesProcessesThatKeepForking(t *testing.T) {
	eachVersion(t, func(t *testing.T, tree *Tree) {
		g := makeGroup(t, tree, "a")
		launch(t, g, exec.Command("sh", "-c", "read go; i=0; while [ $((i+=1)) -le 200 ]; do sleep 600 & done; wait"))
		awaitProcesses := func(enough func(int) bool) {
			testkit.Eventually(t, func() error {
				if got, err := g.Pids(); !enough(len(got)) || err != nil {
					return errors.Join(fmt.Errorf("the group has %d processes", len(got)), err)
				}
				return nil
			})
		}
		awaitProcesses(func(n int) bool { return n >= 5 })
		must(t, g.Kill())
		awaitProcesses(func(n int) bool { return n == 0 })
	})
}

func TestSiblingIsKilledButNotFrozen(t *testing.T) {
	eachVersion(t, func(t *testing.T, tree *Tree) {
		g := makeGroup(t, tree, "a")
		shim := start(t, g, "count")
		sibling := filepath.Join(g.dir(freezer), "shim")
		must(t, os.Mkdir(sibling, 0o755))
		must(t, write(sibling, "cgroup.procs", strconv.Itoa(shim.pid)))

		must(t, g.Freeze(t.Context()))
		shim.progress(t)
		must(t, g.Destroy(t.Context()))
		shim.awaitKilled(t)
		wantGroups(t, tree)
	})
}

func TestDestroyKillsAProcessThatOnlyHalfJoined(t *testing.T) {
	tree := openTree(t)
	g := makeGroup(t, tree, "a")
	w := start(t, makeGroup(t, tree, "b"), "idle")
	must(t, write(g.child(cpusets), "cgroup.procs", strconv.Itoa(w.pid)))
	must(t, g.Destroy(t.Context()))
	w.awaitKilled(t)
	wantGroups(t, tree, "b")
}

func TestDestroyWinsAgainstRepeatedFreezes(t *testing.T) {
	eachVersion(t, func(t *testing.T, tree *Tree) {
		g := makeGroup(t, tree, "a")
		w := start(t, g, "count")
		w.progress(t)
		must(t, g.Freeze(t.Context()))
		count := w.count.Load()

		ctx, cancel := context.WithCancel(t.Context())
		var others sync.WaitGroup
		defer others.Wait()
		defer cancel()
		others.Go(func() {
			for tick := time.Tick(time.Millisecond); ctx.Err() == nil; <-tick {
				_ = g.Freeze(ctx)
			}
		})
		second := make(chan error, 1)
		others.Go(func() { second <- g.Destroy(ctx) })
		must(t, errors.Join(g.Destroy(ctx), <-second))

		w.awaitKilled(t)
		wantGroups(t, tree)
		if after := w.count.Load(); after != count {
			t.Errorf("the workload counted on from %d to %d", count, after)
		}
	})
}

func TestAddRefusesWhatIsNotAProcess(t *testing.T) {
	g := makeGroup(t, openTree(t), "a")
	// To the kernel, 0 means the caller.
	wantError(t, g.Add(0), "not a process id")
	wantError(t, g.Add(1<<30), "no such process")
}
