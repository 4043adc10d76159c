package hosttest

import (
	"context"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
)

// A Sampler keeps looking at which of a node's VMs may run on which cores.
type Sampler struct {
	// Stop returns after the last sample. The end of the test calls it too.
	Stop func()

	freezer Freezer
	coreOf  map[int]int

	mu   sync.Mutex
	seen Samples
}

// Samples is what a Sampler has seen.
type Samples struct {
	Taken int
	// TwoCores counts those that found exactly two cores in use.
	TwoCores int
	// Unfrozen has each VM that was ever seen so.
	Unfrozen map[string]bool
	// Shared describes each sight of two unfrozen VMs on one core.
	Shared []string
}

// SampleCores starts a Sampler, which pauses between its samples.
func (z Freezer) SampleCores(t testing.TB, pause time.Duration) *Sampler {
	t.Helper()
	topology, err := host.ReadTopology("/")
	if err != nil {
		t.Fatal(err)
	}
	s := &Sampler{freezer: z, coreOf: map[int]int{}, seen: Samples{Unfrozen: map[string]bool{}}}
	for _, cpu := range topology.CPUs {
		s.coreOf[cpu.ID] = cpu.Core
	}
	ctx, cancel := context.WithCancel(t.Context())
	var sampling sync.WaitGroup
	sampling.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(pause) {
			s.sample()
		}
	})
	s.Stop = func() {
		cancel()
		sampling.Wait()
	}
	t.Cleanup(s.Stop)
	return s
}

// Seen returns the samples so far.
func (s *Sampler) Seen() Samples {
	s.mu.Lock()
	defer s.mu.Unlock()
	seen := s.seen
	seen.Unfrozen = maps.Clone(seen.Unfrozen)
	return seen
}

// sample cannot read all VMs at one instant, and a core may change hands between two reads. So when it
// has seen A and then B on one core, it looks at A again: if A is still there, they were there together.
func (s *Sampler) sample() {
	groups, _ := filepath.Glob(s.freezer.tree + "/vm-*")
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
	s.seen.Taken++
	s.seen.Shared = append(s.seen.Shared, shared...)
	for _, vm := range owners {
		s.seen.Unfrozen[vm] = true
	}
	if len(owners) == 2 {
		s.seen.TwoCores++
	}
}

// coresOf returns where any thread of a VM may run, and nothing unless it was unfrozen both before and after they were read.
func (s *Sampler) coresOf(vm string) (cores []int) {
	if !s.freezer.isUnfrozen(vm) {
		return nil
	}
	_ = filepath.WalkDir(s.freezer.dir(vm), func(path string, _ fs.DirEntry, _ error) error { // It may be gone by now.
		if filepath.Base(path) != s.freezer.threads {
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
	if !s.freezer.isUnfrozen(vm) {
		return nil
	}
	slices.Sort(cores)
	return slices.Compact(cores)
}
