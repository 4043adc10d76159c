package e2e

import (
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
)

// freezer is where one version of cgroups keeps what the sampler reads.
type freezer struct{ mount, state, frozen, threads, control, thaw string }

func hostFreezer() freezer {
	if _, err := os.Stat("/sys/fs/cgroup/freezer"); err == nil {
		return freezer{"/sys/fs/cgroup/freezer", "freezer.state", "FROZEN", "tasks", "freezer.state", "THAWED"}
	}
	return freezer{"/sys/fs/cgroup", "cgroup.events", "frozen 1", "cgroup.threads", "cgroup.freeze", "0"}
}

// sampler asks only the kernel which of a node's VMs may run on which cores.
type sampler struct {
	freezer
	tree   string
	coreOf map[int]int

	mu   sync.Mutex
	seen samples
}

type samples struct {
	taken int
	// full counts those that found an unfrozen VM on each of the two cores.
	full int
	// unfrozen has each VM that was ever seen so.
	unfrozen map[string]bool
	shared   []string
}

// sampleCores goes on until the test ends.
func (f *fleet) sampleCores(node string) *sampler {
	s := &sampler{freezer: hostFreezer(), coreOf: map[int]int{}, seen: samples{unfrozen: map[string]bool{}}}
	s.tree = filepath.Join(s.mount, f.treeOf(node))
	for _, cpu := range f.topology.CPUs {
		s.coreOf[cpu.ID] = cpu.Core
	}
	var sampling sync.WaitGroup
	sampling.Go(func() {
		for ; f.t.Context().Err() == nil; time.Sleep(5 * time.Millisecond) {
			s.sample()
		}
	})
	f.t.Cleanup(sampling.Wait)
	return s
}

func (s *sampler) result() samples {
	s.mu.Lock()
	defer s.mu.Unlock()
	seen := s.seen
	seen.unfrozen = maps.Clone(seen.unfrozen)
	return seen
}

// sample cannot read all VMs at one instant, and a core may change hands between two reads. So when it
// has seen A and then B on one core, it looks at A again: if A is still there, they were there together.
func (s *sampler) sample() {
	groups, _ := filepath.Glob(s.tree + "/vm-*")
	owners, shared := map[int]string{}, []string{}
	for _, group := range groups {
		vm := filepath.Base(group)
		for _, core := range s.coresOf(vm) {
			if other := owners[core]; other != "" && slices.Contains(s.coresOf(other), core) {
				shared = append(shared, fmt.Sprintf("%s and %s on core %d", other, vm, core))
			}
			owners[core] = vm
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.seen.taken++
	s.seen.shared = append(s.seen.shared, shared...)
	for _, vm := range owners {
		s.seen.unfrozen[vm] = true
	}
	if len(owners) == 2 {
		s.seen.full++
	}
}

// coresOf returns where any thread of a VM may run, and nothing unless it was unfrozen both before and after they were read.
func (s *sampler) coresOf(vm string) (cores []int) {
	dir := filepath.Join(s.tree, vm, "vm")
	if !s.isUnfrozen(dir) {
		return nil
	}
	_ = filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error { // It may be gone by now.
		if filepath.Base(path) != s.threads {
			return nil
		}
		threads, _ := os.ReadFile(path)
		for thread := range strings.FieldsSeq(string(threads)) {
			tid, _ := strconv.Atoi(thread)
			cpus, _ := host.ThreadCPUs(tid) // None for a thread that has ended.
			for _, cpu := range cpus {
				cores = append(cores, s.coreOf[cpu])
			}
		}
		return nil
	})
	if !s.isUnfrozen(dir) {
		return nil
	}
	slices.Sort(cores)
	return slices.Compact(cores)
}

// isUnfrozen is true of a group that is only on its way to being frozen, too.
func (z freezer) isUnfrozen(dir string) bool {
	state, err := os.ReadFile(filepath.Join(dir, z.state))
	return err == nil && !strings.Contains(string(state), z.frozen)
}
