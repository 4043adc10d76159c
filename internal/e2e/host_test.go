package e2e

import (
	"cmp"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"k8s.io/utils/cpuset"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/hosttest"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// treeOf returns the name of a node's cgroup and run directory.
func (f *fleet) treeOf(node string) string { return hosttest.TreeOf(filepath.Join(f.dir, node)) }

func (f *fleet) freezerOf(node string) hosttest.Freezer {
	return hosttest.FreezerOf(filepath.Join(f.dir, node))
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
	disks := filepath.Join(f.dir, node, "vms") + "/" + prefix
	for mount := range strings.Lines(f.read("/proc/self/mountinfo")) {
		if strings.Contains(mount, vms) {
			found["namespace"] = append(found["namespace"], mount)
		} else if strings.Contains(mount, disks) {
			found["disk"] = append(found["disk"], mount)
		}
	}
	loops, _ := filepath.Glob("/sys/block/loop*/loop/backing_file")
	for _, loop := range loops {
		if file, _ := os.ReadFile(loop); strings.HasPrefix(string(file), disks) {
			found["disk"] = append(found["disk"], loop)
		}
	}
	if left := f.leftovers(cmp.Or(prefix, "vm-")); len(left) > 0 {
		found["runtime"] = left
	}
	return found
}

func processesIn(cgroup string) []int {
	return slices.DeleteFunc(allProcesses(), func(pid int) bool { return !strings.Contains(procFile(pid, "cgroup"), ":/"+cgroup) || !alive(pid) })
}

func (f *fleet) wantNoVMs(node string) {
	f.t.Helper()
	if left := f.traces(node, "vm-"); len(left) > 0 {
		f.t.Fatalf("%s still has %v", node, left)
	}
}

// processesOf finds a session's host processes without relying on its cgroup alone: also those whose
// arguments name its VM, their descendants, and the vhost threads that work for them.
func (f *fleet) processesOf(session *pb.Session) []int {
	f.t.Helper()
	vm := f.vmOf(session)
	found := processesIn(f.treeOf(session.GetNode()) + "/" + vm)
	for grew := true; grew; {
		grew = false
		for _, pid := range allProcesses() {
			owner, _ := strconv.Atoi(strings.TrimPrefix(procFile(pid, "comm"), "vhost-"))
			related := strings.Contains(procFile(pid, "cmdline"), vm) || slices.Contains(found, parentOf(pid)) || slices.Contains(found, owner)
			if related && !slices.Contains(found, pid) && alive(pid) {
				found, grew = append(found, pid), true
			}
		}
	}
	return found
}

// vmm returns the process that runs a session's guest: QEMU, or under runc the container's init.
func (f *fleet) vmm(session *pb.Session) int {
	f.t.Helper()
	pids := f.processesOf(session)
	at := slices.IndexFunc(pids, func(pid int) bool { return strings.HasPrefix(procFile(pid, "comm"), f.vmmName) })
	if at < 0 {
		f.t.Fatalf("none of the processes %v of session %s is %s", pids, session.GetId(), f.vmmName)
	}
	return pids[at]
}

func allProcesses() (pids []int) {
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			pids = append(pids, pid)
		}
	}
	return pids
}

// procFile is empty for a process that has gone.
func procFile(pid int, name string) string {
	content, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, name))
	return strings.TrimSpace(string(content))
}

func parentOf(pid int) (parent int) {
	_, rest, _ := strings.Cut(procFile(pid, "status"), "\nPPid:")
	_, _ = fmt.Sscan(rest, &parent) // Zero for a process that has gone.
	return parent
}

// gainsCPU spins on a session's cores for a while, which a runnable VMM would have had a share of.
func (f *fleet) gainsCPU(session *pb.Session) bool {
	f.t.Helper()
	vmm := f.vmm(session)
	before := hosttest.CPUTime(vmm)
	spinner := exec.Command("sh", "-c", "while :; do :; done")
	check(f.t, spinner.Start())
	defer func() {
		check(f.t, spinner.Process.Kill())
		_ = spinner.Wait() // It was killed.
	}()
	check(f.t, host.PinThread(spinner.Process.Pid, wire.Convert[int](session.GetCpus())))
	f.until("the spinner has run", func() bool { return hosttest.CPUTime(spinner.Process.Pid) >= 300*time.Millisecond })
	return hosttest.CPUTime(vmm) > before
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

// strayThreads returns the host threads of a session that may run outside its CPUs.
func (f *fleet) strayThreads(session *pb.Session) (strays []string) {
	f.t.Helper()
	checked := 0
	for _, pid := range f.processesOf(session) {
		threads, _ := fs.Glob(os.DirFS(fmt.Sprintf("/proc/%d/task", pid)), "*")
		for _, thread := range threads {
			tid, _ := strconv.Atoi(thread)
			cpus, err := host.ThreadCPUs(tid)
			if err != nil {
				continue // It has ended.
			}
			if checked++; !cpuset.New(cpus...).IsSubsetOf(cpusOf(session)) {
				strays = append(strays, fmt.Sprint(procFile(tid, "comm"), " on ", cpus))
			}
		}
	}
	if checked < 2 {
		f.t.Fatalf("session %s has %d threads, which is too few to be all", session.GetId(), checked)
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
