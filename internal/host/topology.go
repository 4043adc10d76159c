// Package host reads what the kernel says about the machine: its CPUs, memory and disks, which CPUs a
// thread may use, and the time since boot.
package host

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"k8s.io/utils/cpuset"
)

// None stands for an L3 cache or NUMA node that a CPU does not have.
const None = -1

// CPU is one online hardware thread. Core, Socket and L3 each name a set of CPUs by its lowest
// online member: the kernel's own core_id and package ids repeat, or are missing, on real machines.
type CPU struct {
	ID     int
	Core   int
	Socket int
	L3     int // or None
	NUMA   int // the kernel's node number, or None
}

// CacheDomain names the CPUs that share this one's last-level cache: its L3, else its socket.
func (c CPU) CacheDomain() int {
	if c.L3 != None {
		return c.L3
	}
	return c.Socket
}

// Topology is the online CPUs of a machine, in ascending order.
type Topology struct {
	CPUs []CPU
}

// ReadTopology reads the sysfs under sysroot, which is "/" or a directory that holds sys/.
// Isolation rests on the answer, so sets that contradict each other are an error.
func ReadTopology(sysroot string) (Topology, error) {
	cpus, err := readCPUs(sysroot)
	if err != nil {
		return Topology{}, fmt.Errorf("cannot read the CPU topology: %w", err)
	}
	return Topology{CPUs: cpus}, nil
}

func readCPUs(sysroot string) ([]CPU, error) {
	dir := filepath.Join(sysroot, cpuDir)
	online, err := onlineCPUs(dir)
	if err != nil {
		return nil, err
	}
	if online.IsEmpty() {
		return nil, fmt.Errorf("no online CPUs under %s; mount sysfs, or name the directory that holds sys/", dir)
	}
	cores, err := partition(dir, online, "core", coreOf)
	if err != nil {
		return nil, err
	}
	sockets, err := partition(dir, online, "socket", socketOf)
	if err != nil {
		return nil, err
	}
	caches, err := partition(dir, online, "L3 cache", l3Of)
	if err != nil {
		return nil, err
	}
	nodes, err := numaNodes(filepath.Join(sysroot, nodeDir), online)
	if err != nil {
		return nil, err
	}
	var cpus []CPU
	for _, id := range online.List() {
		cpu := CPU{ID: id, Core: cores[id], Socket: sockets[id], L3: caches[id], NUMA: nodes[id]}
		if cpu.Socket != sockets[cpu.Core] || cpu.L3 != caches[cpu.Core] {
			return nil, fmt.Errorf("CPUs %d and %d share a core but not a socket and L3 cache", cpu.Core, id)
		}
		cpus = append(cpus, cpu)
	}
	return cpus, nil
}

// onlineCPUs believes either of the kernel's two ways to say that a CPU is offline. Both files are
// optional: a CPU that cannot be unplugged has no switch, and old kernels have no summary.
func onlineCPUs(dir string) (cpuset.CPUSet, error) {
	candidates, err := numbered(dir, "cpu")
	if err != nil {
		return cpuset.New(), err
	}
	summary := filepath.Join(dir, "online")
	if text, err := readText(summary); err == nil {
		listed, err := parseList(text)
		if err != nil {
			return cpuset.New(), fmt.Errorf("%s: %w", summary, err)
		}
		candidates = listed.List()
	} else if !errors.Is(err, fs.ErrNotExist) {
		return cpuset.New(), err
	}
	var online []int
	for _, id := range candidates {
		state, err := readText(filepath.Join(numberedDir(dir, "cpu", id), "online"))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return cpuset.New(), err
		}
		if state != "0" {
			online = append(online, id)
		}
	}
	return cpuset.New(online...), nil
}

// A siblingReader returns the CPUs that share some unit with the CPU in dir, if it has that unit.
type siblingReader func(dir string) (siblings cpuset.CPUSet, has bool, err error)

func coreOf(dir string) (cpuset.CPUSet, bool, error) {
	set, err := readSet(filepath.Join(dir, "topology"), "thread_siblings_list", "thread_siblings", "core_cpus_list")
	return set, true, err
}

func socketOf(dir string) (cpuset.CPUSet, bool, error) {
	set, err := readSet(filepath.Join(dir, "topology"), "core_siblings_list", "core_siblings", "package_cpus_list")
	return set, true, err
}

func l3Of(dir string) (cpuset.CPUSet, bool, error) {
	dir = filepath.Join(dir, "cache")
	indexes, err := numbered(dir, "index")
	if err != nil {
		return cpuset.New(), false, err
	}
	for _, index := range indexes {
		cache := numberedDir(dir, "index", index)
		// The kernel hides the level when the firmware does not tell it.
		level, err := readText(filepath.Join(cache, "level"))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return cpuset.New(), false, err
		}
		if level == "3" {
			set, err := readSet(cache, "shared_cpu_list", "shared_cpu_map")
			return set, true, err
		}
	}
	return cpuset.New(), false, nil
}

// partition maps each online CPU to the lowest online CPU with which it shares a unit, or to None.
func partition(dir string, online cpuset.CPUSet, unit string, read siblingReader) (map[int]int, error) {
	names, sets := map[int]int{}, map[int]cpuset.CPUSet{}
	for _, id := range online.List() {
		siblings, has, err := read(numberedDir(dir, "cpu", id))
		if err != nil {
			return nil, err
		}
		names[id] = None
		if !has {
			continue
		}
		if !siblings.Contains(id) {
			return nil, fmt.Errorf("CPU %d is missing from its own %s, which lists %q", id, unit, siblings)
		}
		sets[id] = siblings.Intersection(online)
		names[id] = sets[id].List()[0]
	}
	for _, id := range online.List() {
		for _, sibling := range sets[id].List() {
			// Equal to its lowest member's set, whose members all bear that name: then all agree.
			if names[sibling] != names[id] || sibling == names[id] && !sets[sibling].Equals(sets[id]) {
				return nil, fmt.Errorf("CPUs %d and %d disagree about who shares their %s: %q and %q",
					id, sibling, unit, sets[id], sets[sibling])
			}
		}
	}
	return names, nil
}

// numaNodes maps each online CPU to its node, or to None.
func numaNodes(dir string, online cpuset.CPUSet) (map[int]int, error) {
	nodes, err := numbered(dir, "node")
	if err != nil {
		return nil, err
	}
	nodeOf := map[int]int{}
	for _, id := range online.List() {
		nodeOf[id] = None
	}
	for _, node := range nodes {
		cpus, err := readSet(numberedDir(dir, "node", node), "cpulist", "cpumap")
		if err != nil {
			return nil, err
		}
		for _, id := range cpus.Intersection(online).List() {
			if nodeOf[id] != None {
				return nil, fmt.Errorf("CPU %d is in both NUMA node %d and node %d", id, nodeOf[id], node)
			}
			nodeOf[id] = node
		}
	}
	return nodeOf, nil
}

// OnlineCPUs returns the online CPUs under sysroot, in ascending order. It is cheap enough to poll.
func OnlineCPUs(sysroot string) ([]int, error) {
	online, err := onlineCPUs(filepath.Join(sysroot, cpuDir))
	return online.List(), err
}

// WithoutOffline drops from ids the CPUs that the machine has but that are offline. nil stays nil.
func WithoutOffline(sysroot string, ids []int) []int {
	dir := filepath.Join(sysroot, cpuDir)
	online, err := onlineCPUs(dir)
	return slices.DeleteFunc(slices.Clone(ids), func(id int) bool {
		_, absent := os.Stat(filepath.Join(dir, "cpu"+strconv.Itoa(id)))
		return err == nil && absent == nil && !online.Contains(id)
	})
}
