package doctor

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"

	"k8s.io/utils/cpuset"
)

const (
	// Flags of a task, in /proc/PID/stat.
	flagKernelThread = 0x00200000
	flagFixedCPUs    = 0x04000000

	// maxNames bounds the names in one finding.
	maxNames = 8
)

var noneReserved = warnf("no core is reserved, so the host's own work runs on sessions' cores").fix("give the node --reserved-cpus")

// kernelThreads reports the host's threads that can run on sessions' cores.
func (c Config) kernelThreads() Finding {
	reserved := cpuset.New(c.ReservedCPUs...)
	if reserved.IsEmpty() {
		return noneReserved
	}
	entries, err := os.ReadDir(c.path("proc"))
	if err != nil {
		return unchecked(err)
	}
	var total int
	fixed, movable := map[string]bool{}, map[string]bool{}
	for _, entry := range entries {
		t, isKernel := c.readKernelThread(entry.Name())
		if !isKernel {
			continue
		}
		total++
		switch {
		case t.cpus.IsSubsetOf(reserved), t.servesVM:
		case t.fixed && t.cpus.Size() == 1:
			fixed[t.kind] = true
		// An unbound worker cannot be moved by itself, but follows the workqueues' mask. A rescuer
		// takes that mask when it is put to work.
		case t.fixed && !t.unboundWorker:
		default:
			movable[t.kind] = true
		}
	}
	if total == 0 {
		return unchecked(errors.New("no kernel thread is visible")).fix("run as root, and outside any container")
	}
	perCPU := "none is tied to them"
	if len(fixed) > 0 {
		perCPU = "tied to each CPU, and beyond pinning: " + sample(fixed)
	}
	if len(movable) > 0 {
		return warnf("free to run on sessions' cores: %s; %s", sample(movable), perCPU).
			fix("move them with `taskset -pc %s PID`, and kworkers with /sys/devices/virtual/workqueue/cpumask", reserved)
	}
	return okf("all that can move keep off sessions' cores; %s", perCPU)
}

type kernelThread struct {
	kind                           string // its name without CPU and device numbers
	cpus                           cpuset.CPUSet
	fixed, unboundWorker, servesVM bool
}

// readKernelThread returns false for any other entry of /proc, and for a thread that has just ended.
func (c Config) readKernelThread(pid string) (kernelThread, bool) {
	const flagsField = 6 // counted from the state, which follows the name
	stat, _ := c.read("proc", pid, "stat")
	start, end := strings.IndexByte(stat, '('), strings.LastIndexByte(stat, ')')
	fields := strings.Fields(stat[end+1:])
	if start < 0 || end < start || len(fields) <= flagsField {
		return kernelThread{}, false
	}
	flags, err := strconv.ParseUint(fields[flagsField], 10, 64)
	if err != nil || flags&flagKernelThread == 0 {
		return kernelThread{}, false
	}
	status, _ := c.read("proc", pid, "status")
	_, rest, found := strings.Cut(status, "Cpus_allowed_list:")
	list, _, _ := strings.Cut(rest, "\n")
	cpus, err := cpuset.Parse(strings.TrimSpace(list))
	name := stat[start+1 : end]
	kind, _, _ := strings.Cut(name, "/")
	return kernelThread{
		kind:          strings.TrimRight(kind, "0123456789-_:."),
		cpus:          cpus,
		fixed:         flags&flagFixedCPUs != 0,
		unboundWorker: strings.HasPrefix(name, "kworker/u"),
		// These join their VM's cgroup, and so belong on its cores.
		servesVM: strings.HasPrefix(name, "vhost-") || strings.HasPrefix(name, "kvm-nx-lpage"),
	}, found && err == nil
}

// interrupts reports the devices whose interrupts are handled on sessions' cores.
func (c Config) interrupts() Finding {
	reserved := cpuset.New(c.ReservedCPUs...)
	if reserved.IsEmpty() {
		return noneReserved
	}
	entries, err := os.ReadDir(c.path("proc/irq"))
	if err != nil {
		return unchecked(err)
	}
	fixed, movable := map[string]bool{}, map[string]bool{}
	for _, entry := range entries {
		list, err := c.read("proc/irq", entry.Name(), "smp_affinity_list")
		if errors.Is(err, os.ErrPermission) {
			return unchecked(err)
		}
		if cpus, err := cpuset.Parse(list); err != nil || cpus.IsSubsetOf(reserved) {
			continue
		}
		// Recent kernels make the file read-only for an interrupt that they place themselves.
		group := movable
		if info, err := os.Stat(c.path("proc/irq", entry.Name(), "smp_affinity_list")); err == nil && info.Mode()&0o200 == 0 {
			group = fixed
		}
		// Each handler has a directory, so an unused interrupt has none.
		handlers, _ := os.ReadDir(c.path("proc/irq", entry.Name()))
		for _, handler := range handlers {
			if handler.IsDir() {
				group[handler.Name()] = true
			}
		}
	}
	var managed string
	if len(fixed) > 0 {
		managed = "; placed by the kernel, and beyond pinning: " + sample(fixed)
	}
	if len(movable) > 0 {
		return warnf("free to arrive on sessions' cores: %s%s", sample(movable), managed).
			fix("boot with irqaffinity=%s, and keep irqbalance off the other CPUs", reserved)
	}
	return okf("all that can move arrive on reserved cores%s", managed)
}

func sample(set map[string]bool) string {
	names := slices.Sorted(maps.Keys(set))
	if more := len(names) - maxNames; more > 0 {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:maxNames], " "), more)
	}
	return strings.Join(names, " ")
}
