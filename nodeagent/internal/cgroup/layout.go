package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

const mountRoot = "/sys/fs/cgroup"

type controller string

const (
	cpusets controller = "cpuset"
	memory  controller = "memory"
	pids    controller = "pids"
	cpuacct controller = "cpuacct"
	freezer controller = "freezer"
)

// controllers is in the order in which a process joins them: it is pinned before it shows anywhere
// else, and has joined all the others before it can freeze.
var controllers = []controller{cpusets, memory, pids, cpuacct, freezer}

// layout says where the host has mounted each controller.
type layout struct {
	unified bool // v2: one mount serves every controller
	mounts  map[controller]string
	// others are the hierarchies that we make nothing in, but a container runtime does.
	others []string
}

func unifiedLayout(mount string) layout {
	l := layout{unified: true, mounts: map[controller]string{}}
	for _, c := range controllers {
		l.mounts[c] = mount
	}
	return l
}

// hierarchies returns each distinct mount once.
func (l layout) hierarchies() []string {
	var mounts []string
	for _, c := range controllers {
		if !slices.Contains(mounts, l.mounts[c]) {
			mounts = append(mounts, l.mounts[c])
		}
	}
	return mounts
}

// everywhere returns each hierarchy in which a group may have left something.
func (l layout) everywhere() []string { return append(l.hierarchies(), l.others...) }

// pick chooses between the names that the two versions have for one thing.
func (l layout) pick(v1, v2 string) string {
	if l.unified {
		return v2
	}
	return v1
}

// Version returns 1 or 2: the cgroups that a Tree would use on the host under sysroot. It only reads.
func Version(sysroot string) (int, error) {
	l, err := findLayoutUnder(sysroot)
	if l.unified {
		return 2, err
	}
	return 1, err
}

func findLayout() (layout, error) { return findLayoutUnder("/") }

func findLayoutUnder(sysroot string) (layout, error) {
	mountinfo, err := os.ReadFile(filepath.Join(sysroot, "proc/self/mountinfo"))
	if err != nil {
		return layout{}, err
	}
	l, err := chooseLayout(string(mountinfo), func(mount string) (string, error) {
		return read(filepath.Join(sysroot, mount), "cgroup.controllers")
	})
	for mount := range cgroupMounts(string(mountinfo)) {
		if !slices.Contains(l.everywhere(), mount) {
			l.others = append(l.others, mount)
		}
	}
	return l, err
}

// chooseLayout takes v1 if the host has bound any needed controller to it, and v2 otherwise.
func chooseLayout(mountinfo string, offeredAt func(mount string) (string, error)) (layout, error) {
	v1, v2 := parseMounts(mountinfo)
	if len(v1) > 0 {
		for _, c := range controllers {
			if v1[c] == "" {
				return layout{}, fmt.Errorf("the cgroup v1 controller %[1]s is not mounted; mount it at %[2]s/%[1]s, "+
					"or boot with systemd.unified_cgroup_hierarchy=1", c, mountRoot)
			}
		}
		return layout{mounts: v1}, nil
	}
	if v2 == "" {
		return layout{}, fmt.Errorf("none are mounted; run `mount -t cgroup2 none %s`", mountRoot)
	}
	offered, err := offeredAt(v2)
	if err != nil {
		return layout{}, err
	}
	// Freezing and CPU accounting are part of every v2 cgroup.
	for _, c := range []controller{cpusets, memory, pids} {
		if !slices.Contains(strings.Fields(offered), string(c)) {
			return layout{}, fmt.Errorf("%[2]s does not offer the controller %[1]s; boot with cgroup_enable=%[1]s, "+
				"or in a container have it delegated", c, v2)
		}
	}
	return unifiedLayout(v2), nil
}

// cgroupMounts yields each cgroup mount under mountRoot, with the fields that describe its file
// system. The format is in proc_pid_mountinfo(5).
func cgroupMounts(mountinfo string) iter.Seq2[string, []string] {
	return func(yield func(string, []string) bool) {
		for line := range strings.Lines(mountinfo) {
			before, after, _ := strings.Cut(line, " - ")
			mount, filesystem := strings.Fields(before), strings.Fields(after)
			if len(mount) < 5 || len(filesystem) < 2 || !strings.HasPrefix(mount[4]+"/", mountRoot+"/") {
				continue
			}
			if strings.HasPrefix(filesystem[0], "cgroup") && !yield(mount[4], filesystem) {
				return
			}
		}
	}
}

func parseMounts(mountinfo string) (v1 map[controller]string, v2 string) {
	v1 = map[controller]string{}
	for mount, filesystem := range cgroupMounts(mountinfo) {
		switch filesystem[0] {
		case "cgroup2":
			v2 = mount
		case "cgroup":
			for option := range strings.SplitSeq(filesystem[len(filesystem)-1], ",") {
				if slices.Contains(controllers, controller(option)) {
					v1[controller(option)] = mount
				}
			}
		}
	}
	return v1, v2
}

// advice names the fix for the usual reasons why a tree cannot be made.
func advice(err error) string {
	switch {
	case errors.Is(err, fs.ErrPermission):
		return "; run as root"
	case errors.Is(err, unix.EROFS):
		return "; mount " + mountRoot + " read-write"
	case errors.Is(err, unix.EBUSY):
		return "; in a container, first move its processes from the top cgroup into a child"
	}
	return ""
}
