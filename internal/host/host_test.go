package host_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

func TestReadMemory(t *testing.T) {
	const total = "MemTotal:        8389000 kB\nMemFree:  1 kB\n"
	for name, c := range map[string]struct {
		root files
		want []host.Memory
	}{
		"per node": {files{
			"proc/meminfo":                 total,
			system + "node/node10/meminfo": "\nNode 10 MemTotal:  0 kB\n",
			system + "node/node2/meminfo":  "Node 2 MemTotal:       4194304 kB\nNode 2 MemFree: 1 kB\n",
		}, []host.Memory{{NUMA: 2, MiB: 4096}, {NUMA: 10}}},
		"no NUMA":         {files{"proc/meminfo": total}, []host.Memory{{MiB: 8192}}},
		"nodes, no sizes": {files{"proc/meminfo": total, system + "node/node1/cpulist": "0"}, []host.Memory{{MiB: 8192}}},
	} {
		if got, err := host.ReadMemory(writeRoot(t, "", c.root)); !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v (%v), want %v", name, got, err, c.want)
		}
	}
	_, err := host.ReadMemory(t.TempDir())
	wantError(t, err, "proc/meminfo")
	_, err = host.ReadMemory(writeRoot(t, "", files{"proc/meminfo": "MemTotal: -1 kB\n"}))
	wantError(t, err, "no MemTotal")
}

func TestThisHost(t *testing.T) {
	topology, err := host.ReadTopology("/")
	must(t, err)
	allowed, err := host.AllowedCPUs()
	must(t, err)
	if len(allowed) != runtime.NumCPU() {
		t.Errorf("got CPUs %v, want %d of them", allowed, runtime.NumCPU())
	}
	for _, id := range allowed {
		if !slices.ContainsFunc(topology.CPUs, func(c host.CPU) bool { return c.ID == id }) {
			t.Errorf("CPU %d is missing from %v", id, topology)
		}
	}
	if memory, err := host.ReadMemory("/"); !slices.ContainsFunc(memory, func(m host.Memory) bool { return m.MiB > 0 }) {
		t.Errorf("got memory %v (%v)", memory, err)
	}
	if id, err := host.BootID(); !regexp.MustCompile(`^[0-9a-f-]{36}$`).MatchString(id) {
		t.Errorf("got boot id %q (%v)", id, err)
	}
}

func TestUptimeIsTheKernels(t *testing.T) {
	before := host.Uptime()
	text, err := os.ReadFile("/proc/uptime")
	must(t, err)
	after := host.Uptime()
	kernels, err := time.ParseDuration(strings.Fields(string(text))[0] + "s")
	must(t, err)
	if kernels < before.Truncate(10*time.Millisecond) || kernels > after {
		t.Errorf("/proc/uptime says %s, which is not between %s and %s", kernels, before, after)
	}
}

func TestPinProcessCoversPresentAndFutureThreads(t *testing.T) {
	allowed, err := host.AllowedCPUs()
	must(t, err)
	if len(allowed) < 2 {
		testkit.Missing(t, "2 CPUs")
	}
	t.Cleanup(func() { must(t, host.PinProcess(allowed)) })
	addThreads := func() {
		var started sync.WaitGroup
		for range 8 {
			started.Add(1)
			go func() {
				runtime.LockOSThread()
				defer runtime.UnlockOSThread()
				started.Done()
				<-t.Context().Done()
			}()
		}
		started.Wait()
	}
	addThreads()
	must(t, host.PinProcess(allowed[1:2]))
	addThreads()

	threads, _ := filepath.Glob("/proc/self/task/*/status")
	if len(threads) < 16 {
		t.Fatalf("found only %d threads", len(threads))
	}
	for _, path := range threads {
		status, err := os.ReadFile(path)
		must(t, err)
		if !strings.Contains(string(status), fmt.Sprintf("Cpus_allowed_list:\t%d\n", allowed[1])) {
			t.Errorf("%s is not pinned to CPU %d", path, allowed[1])
		}
	}
}

func TestPinProcessRefusesAbsentCPUs(t *testing.T) {
	wantError(t, host.PinProcess(nil), "none is online")
	wantError(t, host.PinProcess([]int{8000}), "none is online")
	wantError(t, host.PinProcess([]int{-1}), "not a CPU number")
}
