package doctor

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/cgroup"
)

func (c Config) cgroups() Finding {
	switch version, err := cgroup.Version(c.path()); {
	case err != nil:
		return failf("cannot use cgroups: %v", err)
	case version == 1:
		return okf("v1, with cpuset, memory, pids, cpuacct and freezer")
	}
	return okf("v2, with cpuset, memory and pids")
}

func (c Config) ksm() Finding {
	run, err := c.read("sys/kernel/mm/ksm/run")
	switch {
	case errors.Is(err, os.ErrNotExist):
		return okf("the kernel cannot merge pages")
	case err != nil:
		return unchecked(err)
	}
	// Stopping the scanner leaves merged what it has merged.
	shared, _ := c.read("sys/kernel/mm/ksm/pages_shared")
	seen := "page merging is on"
	switch {
	case run != "1" && (shared == "" || shared == "0"):
		return okf("page merging is off")
	case run != "1":
		seen = "page merging is off, with " + shared + " pages still merged"
	}
	const fix = "stop ksmtuned, and run `echo 2 > /sys/kernel/mm/ksm/run`"
	switch c.Runtime {
	case runtimeMicroVM:
		return okf("%s, but microvm keeps its VMs out of it", seen)
	case runtimeKata:
		return warnf("%s, and Kata does not opt out: only the shared mapping that virtio-fs needs keeps guests' memory unmerged", seen).fix(fix)
	}
	return warnf("%s, and a process in a session can opt in", seen).fix(fix)
}

func (c Config) swap() Finding {
	table, err := c.read("proc/swaps")
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return unchecked(err)
	}
	var devices []string
	for _, line := range strings.Split(table, "\n")[1:] {
		device, _, _ := strings.Cut(line, " ")
		devices = append(devices, device)
	}
	if len(devices) == 0 {
		return okf("there is no swap")
	}
	seen := "swap is on (" + strings.Join(devices, ", ") + ")"

	version, err := cgroup.Version(c.path())
	if err != nil {
		return unchecked(errors.New(seen + ", and cgroups are unusable"))
	}
	gap, fix := "cgroup v1 cannot keep a session out of it when the host is short of memory", "systemd.unified_cgroup_hierarchy=1"
	if version == 2 {
		switch {
		case c.anyCgroupHas("memory.swap.max"):
			return okf("%s, but each session's cgroup allows it none", seen)
		case !c.anyCgroupHas("memory.max"):
			return unchecked(errors.New(seen + ", and no cgroup shows yet whether the kernel can limit it"))
		}
		gap, fix = "this kernel has no swap limit for cgroups", "swapaccount=1"
	}
	verdict := failf
	if !slices.ContainsFunc(devices, func(device string) bool { return !strings.HasPrefix(device, "/dev/zram") }) {
		verdict = warnf // It stays in memory.
	}
	return verdict("%s, and %s", seen, gap).fix("run `swapoff -a` and remove it from /etc/fstab, or boot with %s", fix)
}

// anyCgroupHas looks one level down too, because the host's top cgroup has no limit files.
func (c Config) anyCgroupHas(file string) bool {
	below, _ := filepath.Glob(c.path("sys/fs/cgroup/*", file))
	return len(below) > 0 || c.exists("sys/fs/cgroup", file)
}
