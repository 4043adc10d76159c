package cgroup

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"testing"

	"k8s.io/utils/cpuset"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

// wantAffinity asks /proc for the threads, not the code under test.
func wantAffinity(t *testing.T, pid int, want []int) {
	t.Helper()
	threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
	must(t, err)
	if len(threads) < 2 {
		t.Fatalf("the workload has %d threads, want several", len(threads))
	}
	for _, thread := range threads {
		tid, err := strconv.Atoi(thread.Name())
		must(t, err)
		if got, err := host.ThreadCPUs(tid); !slices.Equal(got, want) {
			t.Errorf("thread %d may run on %v (%v), want %v", tid, got, err, want)
		}
	}
}

func TestConfineRepairsDrift(t *testing.T) {
	all := allowedCPUs(t, 2)
	limits := Limits{CPUs: all[1:2]}
	setCPUs := func(t *testing.T, dir string, list []int) {
		must(t, write(dir, cpus.file(), cpuset.New(list...).String()))
	}
	disturbances := map[string]func(*testing.T, *Group, *workload){
		"group widened": func(t *testing.T, g *Group, _ *workload) { setCPUs(t, g.dir(cpusets), all) },
		"both widened": func(t *testing.T, g *Group, _ *workload) {
			setCPUs(t, g.dir(cpusets), all)
			setCPUs(t, g.child(cpusets), all)
		},
		"moved to another CPU": func(t *testing.T, g *Group, _ *workload) {
			setCPUs(t, g.dir(cpusets), all)
			setCPUs(t, g.child(cpusets), all[:1])
			setCPUs(t, g.dir(cpusets), all[:1])
		},
	}
	// On v2 a thread cannot leave one controller alone.
	if !openTree(t).unified {
		disturbances["thread taken out"] = func(t *testing.T, g *Group, w *workload) {
			must(t, write(g.tree.dir(cpusets), "tasks", strconv.Itoa(w.pid)))
		}
	}
	for name, disturb := range disturbances {
		for _, frozen := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s, frozen %t", name, frozen), func(t *testing.T) {
				g := create(t, openTree(t), "a", limits)
				w := start(t, g, "count")
				w.progress(t)
				wantAffinity(t, w.pid, limits.CPUs)
				if frozen {
					must(t, g.Freeze(t.Context()))
				}
				disturb(t, g, w)
				for _, want := range []bool{true, false} {
					if repaired, err := g.Confine(limits); repaired != want || err != nil {
						t.Fatalf("got repaired %t, error %v; want repaired %t", repaired, err, want)
					}
				}
				wantAffinity(t, w.pid, limits.CPUs)
				wantFrozen(t, g, frozen)
			})
		}
	}
}

func TestConfineAllowsPinningWithinTheCpuset(t *testing.T) {
	limits := Limits{CPUs: allowedCPUs(t, 2)}
	g := create(t, openTree(t), "a", limits)
	must(t, host.PinThread(start(t, g, "idle").pid, limits.CPUs[:1]))
	if repaired, err := g.Confine(limits); repaired || err != nil {
		t.Errorf("got repaired %t, error %v", repaired, err)
	}
}

func TestConfineFailsForAnAbsentCPU(t *testing.T) {
	g := create(t, openTree(t), "a", Limits{CPUs: allowedCPUs(t, 1)})
	_, err := g.Confine(Limits{CPUs: []int{8000}})
	wantError(t, err, "not within the host's")
}

func TestACPUThatWasOfflineCanBeUsedAgain(t *testing.T) {
	all, tree := allowedCPUs(t, 2), openTree(t)
	// This simulates what v1 is left with. v2 forgets nothing, which the lab shows on a real CPU.
	if !tree.unified {
		must(t, write(tree.dir(cpusets), cpus.file(), strconv.Itoa(all[0])))
	}
	w := start(t, create(t, tree, "a", Limits{CPUs: all[1:2]}), "count")
	w.progress(t)
	wantAffinity(t, w.pid, all[1:2])
}

func TestMemoryLimit(t *testing.T) {
	tree := openTree(t)
	roomy := create(t, tree, "roomy", Limits{CPUs: allowedCPUs(t, 1), MemoryBytes: 256 << 20})
	tight := create(t, tree, "tight", Limits{CPUs: allowedCPUs(t, 1), MemoryBytes: 32 << 20})
	must(t, start(t, roomy, "allocate").cmd.Wait())
	start(t, tight, "allocate").awaitKilled(t)
	if roomy.OOMKilled() || !tight.OOMKilled() {
		t.Errorf("OOMKilled is %t with room and %t without", roomy.OOMKilled(), tight.OOMKilled())
	}
}

func TestPidsLimit(t *testing.T) {
	const limit = 4
	g := create(t, openTree(t), "a", Limits{CPUs: allowedCPUs(t, 1), Pids: limit})
	launch(t, g, exec.Command("sh", "-c", "read go; for i in 1 2 3 4 5 6 7 8; do sleep 600 & done; wait"))
	testkit.Eventually(t, func() error {
		for _, dir := range []string{g.dir(pids), g.child(pids)} {
			if refused, _ := readCounter(dir, "pids.events", "max"); refused > 0 {
				return nil
			}
		}
		return fmt.Errorf("no fork in %s was refused", g)
	})
	if got, err := g.Pids(); len(got) > limit || err != nil {
		t.Errorf("got processes %v (%v), want at most %d", got, err, limit)
	}
}
