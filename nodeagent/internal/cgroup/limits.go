package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
	"k8s.io/utils/cpuset"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
)

// Limits are what a group may use. It never gets swap.
type Limits struct {
	CPUs        []int // required
	NUMANodes   []int // empty means all
	MemoryBytes int64 // 0 means no limit
	Pids        int64 // processes and threads; 0 means no limit
}

func (l Limits) check() error {
	if len(l.CPUs) == 0 {
		return errors.New("the limits name no CPUs")
	}
	if slices.Min(slices.Concat(l.CPUs, l.NUMANodes)) < 0 || l.MemoryBytes < 0 || l.Pids < 0 {
		return fmt.Errorf("the limits %+v hold a negative number", l)
	}
	return nil
}

// limit applies l to a new group.
func (g *Group) limit(l Limits) error {
	if g.tree.unified {
		if err := write(g.dir(cpusets), "cgroup.subtree_control", "+cpuset"); err != nil {
			return err
		}
	}
	if _, err := g.confineCpusets(l); err != nil {
		return err
	}
	if l.Pids > 0 {
		if err := write(g.dir(pids), "pids.max", strconv.FormatInt(l.Pids, 10)); err != nil {
			return err
		}
	}
	return g.limitMemory(l.MemoryBytes)
}

// limitMemory tolerates missing swap files: a kernel that does not account for swap has none.
func (g *Group) limitMemory(bytes int64) error {
	dir, limit := g.dir(memory), strconv.FormatInt(bytes, 10)
	if bytes > 0 {
		if err := write(dir, g.tree.pick("memory.limit_in_bytes", "memory.max"), limit); err != nil {
			return err
		}
	}
	if g.tree.unified {
		return ignoreMissing(write(dir, "memory.swap.max", "0"))
	}
	if bytes > 0 {
		if err := write(dir, "memory.memsw.limit_in_bytes", limit); ignoreMissing(err) != nil {
			return err
		}
	}
	return errors.Join(write(dir, "memory.swappiness", "0"), write(g.child(memory), "memory.swappiness", "0"))
}

// Confine makes the group's cpusets equal to the CPUs and NUMA nodes of l again, and brings back
// every thread that may run elsewhere. A thread pinned to some of l.CPUs is left as it is. It works
// on a frozen group. After an error the group may be running on other CPUs, and must be stopped.
func (g *Group) Confine(l Limits) (repaired bool, err error) {
	err = g.do("confine", func() error {
		if err := l.check(); err != nil {
			return err
		}
		if repaired, err = g.confineCpusets(l); err != nil {
			return err
		}
		moved, err := g.confineThreads(cpuset.New(l.CPUs...))
		repaired = repaired || moved
		return err
	})
	return repaired, err
}

// A resource is one half of a cpuset, named as in the kernel's files.
type resource string

const (
	cpus resource = "cpus"
	mems resource = "mems"
)

func (r resource) file() string { return "cpuset." + string(r) }

// effective returns what a cgroup really gets, which v2 lets differ from what was written.
func (l layout) effective(dir string, r resource) (cpuset.CPUSet, error) {
	text, err := read(dir, l.pick("cpuset.effective_"+string(r), r.file()+".effective"))
	if err != nil {
		return cpuset.New(), err
	}
	return cpuset.Parse(text)
}

// inheritCpuset gives a v1 cpuset, which starts empty, all that its parent has.
func (l layout) inheritCpuset(dir string) error {
	for _, r := range []resource{cpus, mems} {
		all, err := l.effective(filepath.Dir(dir), r)
		if err != nil {
			return err
		}
		if err := write(dir, r.file(), all.String()); err != nil {
			return err
		}
	}
	return nil
}

func (g *Group) confineCpusets(l Limits) (changed bool, err error) {
	dirs, err := subtree(g.dir(cpusets))
	if err != nil {
		return false, err
	}
	// On v2 a nested cgroup may have no cpuset of its own. It then shares its parent's.
	dirs = slices.DeleteFunc(dirs, func(dir string) bool {
		_, err := os.Stat(filepath.Join(dir, cpus.file()))
		return strings.HasPrefix(dir, g.child(cpusets)+"/") && errors.Is(err, fs.ErrNotExist)
	})
	newCPUs, err := g.tree.assign(dirs, cpus, cpuset.New(l.CPUs...))
	if err != nil {
		return false, err
	}
	newMems, err := g.tree.assign(dirs, mems, cpuset.New(l.NUMANodes...))
	return newCPUs || newMems, err
}

// assign gives exactly want, or if that is empty all that the tree has, to a subtree of cpusets.
func (t *Tree) assign(dirs []string, r resource, want cpuset.CPUSet) (changed bool, err error) {
	available, err := t.available(r, want)
	if err != nil {
		return false, err
	}
	if want.IsEmpty() {
		want = available
	}
	if !want.IsSubsetOf(available) {
		return false, fmt.Errorf("%s %s is not within the host's %s", r.file(), want, available)
	}
	if t.verify(dirs, r, want) == nil {
		return false, nil
	}
	// v1 keeps a child within its parent at every step. So widen the parents, which hold no
	// processes, and then narrow from the leaves up.
	for i, dir := range dirs[:len(dirs)-1] {
		if filepath.Dir(dirs[i+1]) == dir {
			if err := write(dir, r.file(), available.String()); err != nil {
				return false, err
			}
		}
	}
	for _, dir := range slices.Backward(dirs) {
		if err := write(dir, r.file(), want.String()); err != nil {
			return false, err
		}
	}
	return true, t.verify(dirs, r, want)
}

// available returns what the tree has. When a CPU goes offline, v1 takes it out of every cpuset but
// the root for good, so a tree that lacks some of want asks its parent again.
func (t *Tree) available(r resource, want cpuset.CPUSet) (cpuset.CPUSet, error) {
	dir := t.dir(cpusets)
	has, err := t.effective(dir, r)
	if err != nil || t.unified || want.IsSubsetOf(has) {
		return has, err
	}
	if err := t.inheritCpuset(dir); err != nil {
		return has, err
	}
	return t.effective(dir, r)
}

func (l layout) verify(dirs []string, r resource, want cpuset.CPUSet) error {
	for _, dir := range dirs {
		got, err := l.effective(dir, r)
		if err != nil {
			return err
		}
		if !got.Equals(want) {
			return fmt.Errorf("%s has %s %s instead of %s", dir, r.file(), got, want)
		}
	}
	return nil
}

func (g *Group) confineThreads(allowed cpuset.CPUSet) (moved bool, err error) {
	// A stray may start another thread just before it is brought back.
	const maxRounds = 5
	for round := 0; ; round++ {
		strays, err := g.strays(allowed)
		if len(strays) == 0 {
			return round > 0, err
		}
		if round == maxRounds {
			return false, fmt.Errorf("threads %v can still run outside CPUs %s", strays, allowed)
		}
		for _, tid := range strays {
			if err := g.bringBack(tid, allowed); err != nil && !errors.Is(err, unix.ESRCH) {
				return false, err
			}
		}
	}
}

func (g *Group) bringBack(tid int, allowed cpuset.CPUSet) error {
	// On v1 a thread can be taken out of the cpuset and still be in the other hierarchies.
	if !g.tree.unified {
		if err := write(g.child(cpusets), "tasks", strconv.Itoa(tid)); err != nil {
			return err
		}
	}
	return host.PinThread(tid, allowed.List())
}

// strays returns the threads whose affinity reaches outside allowed.
func (g *Group) strays(allowed cpuset.CPUSet) ([]int, error) {
	threads, err := g.threads()
	if err != nil {
		return nil, err
	}
	var strays []int
	for _, tid := range threads {
		affinity, err := host.ThreadCPUs(tid)
		if err != nil && !errors.Is(err, unix.ESRCH) {
			return nil, err
		}
		if !cpuset.New(affinity...).IsSubsetOf(allowed) {
			strays = append(strays, tid)
		}
	}
	return strays, nil
}
