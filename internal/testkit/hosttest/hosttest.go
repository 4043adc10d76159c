// Package hosttest asks the kernel about a node's VMs. It shares no code with the node agent, whose word it checks.
package hosttest

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// TreeOf returns the name of the cgroup and the run directory of the node that has this data directory.
func TreeOf(dataDir string) string {
	if resolved, err := filepath.EvalSymlinks(dataDir); err == nil {
		dataDir = resolved
	}
	sum := sha256.Sum256([]byte(dataDir))
	return fmt.Sprintf("bulkhead-%x", sum[:6])
}

// CPUTime is that of all of a process's threads, to the nanosecond, or zero once it has gone.
func CPUTime(pid int) time.Duration {
	var used unix.Timespec
	_ = unix.ClockGettime(int32(^pid<<3|2), &used) // The process's POSIX CPU clock.
	return time.Duration(used.Nano())
}

// A Freezer is the cgroups in which one node freezes its VMs.
type Freezer struct {
	tree string
	// These are the files and words of the host's version of cgroups.
	state, frozen, threads, control, thaw string
}

// FreezerOf returns that of the node that has this data directory.
func FreezerOf(dataDir string) Freezer {
	const v1, v2 = "/sys/fs/cgroup/freezer", "/sys/fs/cgroup"
	if _, err := os.Stat(v1); err == nil {
		return Freezer{filepath.Join(v1, TreeOf(dataDir)), "freezer.state", "FROZEN", "tasks", "freezer.state", "THAWED"}
	}
	return Freezer{filepath.Join(v2, TreeOf(dataDir)), "cgroup.events", "frozen 1", "cgroup.threads", "cgroup.freeze", "0"}
}

func (z Freezer) dir(vm string) string { return filepath.Join(z.tree, vm, "vm") }

// Thaw lets a VM run behind its node's back.
func (z Freezer) Thaw(vm string) error {
	return os.WriteFile(filepath.Join(z.dir(vm), z.control), []byte(z.thaw), 0)
}

// Ordered reads the order to freeze: with KVM's kernel threads in it, a v2 cgroup never says that it is frozen.
func (z Freezer) Ordered(vm string) (bool, error) {
	order, err := os.ReadFile(filepath.Join(z.dir(vm), z.control))
	return err == nil && strings.TrimSpace(string(order)) != z.thaw, err
}

// isUnfrozen is true of a VM that is only on its way to being frozen, too.
func (z Freezer) isUnfrozen(vm string) bool {
	state, err := os.ReadFile(filepath.Join(z.dir(vm), z.state))
	return err == nil && !strings.Contains(string(state), z.frozen)
}
