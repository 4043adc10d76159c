package e2e

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"k8s.io/utils/cpuset"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// treeOf returns the name of a node's cgroup and run directory.
func (f *fleet) treeOf(node string) string {
	sum := sha256.Sum256([]byte(filepath.Join(f.dir, node)))
	return fmt.Sprintf("bulkhead-%x", sum[:6])
}

// vmOf returns the id of a session's latest VM, from its node's log.
func (f *fleet) vmOf(session *pb.Session) string {
	f.t.Helper()
	pattern := regexp.MustCompile(`"session":"` + session.GetId() + `".*"vm":"([^"]+)"`)
	matches := pattern.FindAllStringSubmatch(f.read(filepath.Join(f.dir, session.GetNode()+".log")), -1)
	if len(matches) == 0 {
		f.t.Fatalf("the log of %s names no VM for %s", session.GetNode(), session.GetId())
	}
	return matches[len(matches)-1][1]
}

// traces lists, by kind, whatever the host has of the node's VMs whose ids begin with prefix. With no
// prefix it includes the node's own cgroup and run directory.
func (f *fleet) traces(node, prefix string) map[string][]string {
	found, below := map[string][]string{}, f.treeOf(node)
	vms := filepath.Join("/run/bulkhead", below, "vms", prefix)
	if prefix != "" {
		below += "/" + prefix
	} else {
		vms = filepath.Dir(vms)
	}
	add := func(kind string, patterns ...string) {
		for _, pattern := range patterns {
			if paths, _ := filepath.Glob(pattern); len(paths) > 0 {
				found[kind] = append(found[kind], paths...)
			}
		}
	}
	add("cgroup", "/sys/fs/cgroup/"+below+"*", "/sys/fs/cgroup/*/"+below+"*")
	add("socket", vms+"*")
	add("disk", filepath.Join(f.dir, node, "vms")+"/"+prefix+"*")
	for _, pid := range processesIn(below) {
		found["process"] = append(found["process"], strconv.Itoa(pid))
	}
	for mount := range strings.Lines(f.read("/proc/self/mountinfo")) {
		if strings.Contains(mount, vms) {
			found["namespace"] = append(found["namespace"], mount)
		}
	}
	return found
}

func processesIn(cgroup string) (pids []int) {
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if groups, _ := os.ReadFile("/proc/" + entry.Name() + "/cgroup"); err == nil && strings.Contains(string(groups), ":/"+cgroup) && alive(pid) {
			pids = append(pids, pid)
		}
	}
	return pids
}

func (f *fleet) wantNoVMs(node string) {
	f.t.Helper()
	if left := f.traces(node, "vm-"); len(left) > 0 {
		f.t.Fatalf("%s still has %v", node, left)
	}
}

// vmm returns the process that runs a session's guest.
func (f *fleet) vmm(session *pb.Session) int {
	f.t.Helper()
	pids := processesIn(f.treeOf(session.GetNode()) + "/" + f.vmOf(session))
	if len(pids) != 1 {
		f.t.Fatalf("session %s has the processes %v, want one", session.GetId(), pids)
	}
	return pids[0]
}

// statField returns a numeric field of /proc/PID/stat, numbered as in proc(5), or 0.
func statField(pid, number int) int {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if err != nil {
		return 0
	}
	value, _ := strconv.Atoi(strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))[number-3])
	return value
}

func parentOf(pid int) int { return statField(pid, 4) }

// cpuTicks is the CPU time of all of a process's threads, in hundredths of a second.
func cpuTicks(pid int) int { return statField(pid, 14) + statField(pid, 15) }

// gainsCPU spins on a session's cores for a while, which a runnable VMM would have had a share of.
func (f *fleet) gainsCPU(session *pb.Session) bool {
	f.t.Helper()
	vmm := f.vmm(session)
	before := cpuTicks(vmm)
	spinner := exec.Command("sh", "-c", "while :; do :; done")
	check(f.t, spinner.Start())
	defer func() {
		check(f.t, spinner.Process.Kill())
		_ = spinner.Wait() // It was killed.
	}()
	check(f.t, host.PinThread(spinner.Process.Pid, wire.Convert[int](session.GetCpus())))
	f.until("the spinner has run", func() bool { return cpuTicks(spinner.Process.Pid) >= 30 })
	return cpuTicks(vmm) > before
}

func (f *fleet) wantFrozen(sessions ...*pb.Session) {
	f.t.Helper()
	for _, session := range sessions {
		if f.gainsCPU(session) {
			f.t.Fatalf("the VMM of %s gained CPU time", session.GetId())
		}
	}
}

func (f *fleet) wantRunning(sessions ...*pb.Session) {
	f.t.Helper()
	for _, session := range sessions {
		f.until("the VMM of "+session.GetId()+" gains CPU time", func() bool { return f.gainsCPU(session) })
	}
}

func cpusOf(session *pb.Session) cpuset.CPUSet {
	return cpuset.New(wire.Convert[int](session.GetCpus())...)
}

// strayThreads returns the threads of a session's VMM that may run outside its CPUs.
func (f *fleet) strayThreads(session *pb.Session) (strays []string) {
	f.t.Helper()
	threads, err := fs.Glob(os.DirFS(fmt.Sprintf("/proc/%d/task", f.vmm(session))), "*")
	check(f.t, err)
	if len(threads) < 2 {
		f.t.Fatalf("the VMM has the threads %v, want a main one and a vCPU at least", threads)
	}
	for _, thread := range threads {
		tid, _ := strconv.Atoi(thread)
		if cpus, err := host.ThreadCPUs(tid); err == nil && !cpuset.New(cpus...).IsSubsetOf(cpusOf(session)) {
			strays = append(strays, fmt.Sprint(tid, " on ", cpus))
		}
	}
	return strays
}

// wantApart checks, against the host's own topology, that two sessions have no physical core in common.
func (f *fleet) wantApart(a, b *pb.Session) {
	f.t.Helper()
	coresOf := func(session *pb.Session) (cores []int) {
		for _, cpu := range f.topology.CPUs {
			if cpusOf(session).Contains(cpu.ID) {
				cores = append(cores, cpu.Core)
			}
		}
		if strays := f.strayThreads(session); len(cores) == 0 || len(strays) > 0 {
			f.t.Fatalf("session %s has CPUs %v, and the stray threads %v", session.GetId(), session.GetCpus(), strays)
		}
		return cores
	}
	if others := coresOf(b); slices.ContainsFunc(coresOf(a), func(core int) bool { return slices.Contains(others, core) }) {
		f.t.Fatalf("CPUs %v and %v share a core", a.GetCpus(), b.GetCpus())
	}
}
