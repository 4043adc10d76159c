package containerd

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
)

// kthreadd is the parent of all kernel threads.
const kthreadd = 2

// A hostProcess is a process, or a kernel thread, as /proc showed it.
type hostProcess struct {
	pid, parent int
	name        string // at most 15 bytes, unless it is a kernel thread's
}

func listProcesses() ([]hostProcess, error) {
	entries, err := os.ReadDir("/proc")
	if err != nil {
		return nil, err
	}
	var all []hostProcess
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			if p, alive := readProcess(pid); alive {
				all = append(all, p)
			}
		}
	}
	return all, nil
}

// kernelThreads lets all the parked VMs that a new agent adopts share one search of /proc.
type kernelThreads struct {
	mu     sync.Mutex
	listed time.Time
	all    []hostProcess
}

// since returns the kernel's threads as they were at some time after then.
func (k *kernelThreads) since(then time.Time) ([]hostProcess, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if now := time.Now(); !k.listed.After(then) {
		all, err := listProcesses()
		if err != nil {
			return nil, err
		}
		k.listed, k.all = now, slices.DeleteFunc(all, func(p hostProcess) bool { return p.parent != kthreadd })
	}
	return k.all, nil
}

// readProcess reads the format of proc_pid_stat(5). A zombie is not alive.
func readProcess(pid int) (p hostProcess, alive bool) {
	data, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	stat := string(data)
	// A process chooses its own name, which may hold spaces and parentheses.
	open, closed := strings.IndexByte(stat, '('), strings.LastIndexByte(stat, ')')
	if open < 0 || closed < open {
		return p, false
	}
	p = hostProcess{pid: pid, name: stat[open+1 : closed]}
	var state string
	_, err := fmt.Sscan(stat[closed+1:], &state, &p.parent)
	return p, err == nil && state != "Z" && state != "X"
}

func (p hostProcess) alive() bool {
	_, alive := readProcess(p.pid)
	return alive
}

// isShimOf reports whether containerd ran the process for that very VM: as its shim, or to start or
// clean up after its shim.
func (p hostProcess) isShimOf(e entry) bool {
	if p.name != "containerd-shim" {
		return false
	}
	cmdline, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", p.pid))
	has := func(flag, value string) bool {
		return strings.Contains(string(cmdline), "\x00"+flag+"\x00"+value+"\x00")
	}
	return has("-namespace", e.Namespace) && has("-id", e.ID)
}

// family returns a shim, its descendants, and the vhost threads that the kernel runs for its VMM.
func family(all []hostProcess, shim, vmm int) []hostProcess {
	vhost := fmt.Sprintf("vhost-%d", vmm)
	found := slices.DeleteFunc(slices.Clone(all), func(p hostProcess) bool {
		return p.pid != shim && (p.parent != kthreadd || p.name != vhost)
	})
	for i := 0; i < len(found) && len(found) <= len(all); i++ {
		for _, p := range all {
			if p.parent == found[i].pid {
				found = append(found, p)
			}
		}
	}
	return found
}

// checkVCPUs counts KVM's descriptors, since runtime-rs ignores an annotation that it does not allow.
func checkVCPUs(vmm, want int) error {
	descriptors, err := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", vmm))
	if err != nil {
		return err
	}
	vcpus := map[string]bool{}
	for _, descriptor := range descriptors {
		if target, _ := os.Readlink(descriptor); strings.HasPrefix(target, "anon_inode:kvm-vcpu:") {
			vcpus[target] = true
		}
	}
	if len(vcpus) != want {
		return fmt.Errorf("the VMM has %d KVM vCPUs instead of %d; run `bulkhead doctor`", len(vcpus), want)
	}
	return nil
}

// checkReadOnly refuses a VMM through which one guest could change the system that the next one
// boots. runtime-rs before 4.1 starts such a VMM.
func checkReadOnly(vmm int, image string) error {
	shared, err := os.Stat(image)
	if err != nil {
		return err
	}
	descriptors, err := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", vmm))
	if err != nil {
		return err
	}
	for _, descriptor := range descriptors {
		// The mode of the link says how the file was opened.
		if link, err := os.Lstat(descriptor); err != nil || link.Mode()&0o200 == 0 {
			continue
		}
		if file, err := os.Stat(descriptor); err == nil && os.SameFile(file, shared) {
			return fmt.Errorf("the guest could write to %s, which every guest boots from; install Kata 4.1 or later", image)
		}
	}
	return nil
}

// findTimer returns the kernel thread behind a VM's interval timer, or 0. Unlike KVM's other threads,
// it does not join the VMM's cgroup.
func findTimer(all []hostProcess, vmm int) int {
	for _, p := range all {
		if p.isTimerOf(vmm) {
			return p.pid
		}
	}
	return 0
}

func (p hostProcess) isTimerOf(vmm int) bool {
	return p.parent == kthreadd && p.name == fmt.Sprintf("kvm-pit/%d", vmm)
}

// pinTimer holds that thread to the VMM's CPUs.
func pinTimer(all []hostProcess, vmm int) error {
	timer := findTimer(all, vmm)
	if timer == 0 {
		return nil
	}
	cpus, err := host.ThreadCPUs(vmm)
	if err != nil {
		return err
	}
	return host.PinThread(timer, cpus)
}

// killShims kills the shims of a VM that are outside its cgroup, and reports whether there were none.
// Kata's is there before it has joined and after it has seen its VMM die.
func killShims(e entry) (none bool, err error) {
	all, err := listProcesses()
	if err != nil {
		return false, err
	}
	shims := slices.DeleteFunc(all, func(p hostProcess) bool { return !p.isShimOf(e) })
	for _, shim := range shims {
		pinned, err := os.FindProcess(shim.pid)
		if err != nil {
			return false, err
		}
		// Asked again now that a pidfd is held, so that no stranger who got the pid is killed.
		if shim.isShimOf(e) {
			err = pinned.Kill()
		}
		_ = pinned.Release()
		if err != nil && !errors.Is(err, os.ErrProcessDone) {
			return false, err
		}
	}
	return len(shims) == 0, nil
}
