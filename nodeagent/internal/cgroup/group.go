package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"
)

// childName is the freezable child. Running VMs outlive an upgrade, so it must never change.
const childName = "vm"

// Group is the cgroup of one VM. It is only a name, and safe for concurrent use.
type Group struct {
	tree *Tree
	id   string
}

// String returns the group's path below the mount of a hierarchy.
func (g *Group) String() string { return g.tree.name + "/" + g.id }

func (g *Group) dir(c controller) string   { return g.dirIn(g.tree.mounts[c]) }
func (g *Group) child(c controller) string { return filepath.Join(g.dir(c), childName) }
func (g *Group) dirIn(mount string) string { return filepath.Join(mount, g.tree.name, g.id) }

// do is the way into every operation: Tree.Group accepts any id, so it is checked here.
func (g *Group) do(action string, operation func() error) error {
	err := checkName(g.id)
	if err == nil {
		err = operation()
	}
	if err != nil {
		return fmt.Errorf("cannot %s cgroup %s: %w", action, g, err)
	}
	return nil
}

// makeDirs makes the group and its child in every hierarchy, or in none.
func (g *Group) makeDirs() error {
	if err := checkName(g.id); err != nil {
		return err
	}
	var made []string
	for _, mount := range g.tree.hierarchies() {
		for _, dir := range []string{g.dirIn(mount), filepath.Join(g.dirIn(mount), childName)} {
			if err := os.Mkdir(dir, 0o755); err != nil {
				return errors.Join(err, removeDirs(made))
			}
			made = append(made, dir)
		}
	}
	return nil
}

// dirs returns every cgroup of the group in every hierarchy, each before its children.
func (g *Group) dirs() ([]string, error) {
	var all []string
	for _, mount := range g.tree.everywhere() {
		dirs, err := subtree(g.dirIn(mount))
		if ignoreMissing(err) != nil {
			return nil, err
		}
		all = append(all, dirs...)
	}
	if len(all) == 0 {
		return nil, fs.ErrNotExist
	}
	return all, nil
}

// removeDirs takes cgroups in the order that dirs gives.
func removeDirs(dirs []string) error {
	for _, dir := range slices.Backward(dirs) {
		if err := removeDir(dir); err != nil {
			return err
		}
	}
	return nil
}

// Add moves a process and all its threads into the freezable child. If that is frozen, the process
// freezes. Memory that it already uses stays charged to its old cgroup, so add it early.
func (g *Group) Add(pid int) error {
	return g.do(fmt.Sprintf("add process %d to", pid), func() error {
		if pid <= 0 {
			return errors.New("not a process id")
		}
		for _, mount := range g.tree.hierarchies() {
			if err := write(filepath.Join(g.dirIn(mount), childName), "cgroup.procs", strconv.Itoa(pid)); err != nil {
				return err
			}
		}
		return nil
	})
}

// Pids returns the sorted ids of the processes that are in the group in any hierarchy.
func (g *Group) Pids() (ids []int, err error) {
	err = g.do("list the processes of", func() error {
		ids, err = g.processes()
		return err
	})
	return ids, err
}

func (g *Group) processes() ([]int, error) { return g.members("cgroup.procs") }
func (g *Group) threads() ([]int, error)   { return g.members(g.tree.pick("tasks", "cgroup.threads")) }

func (g *Group) members(file string) ([]int, error) {
	dirs, err := g.dirs()
	if err != nil {
		return nil, err
	}
	var all []int
	for _, dir := range dirs {
		ids, err := readIDs(dir, file)
		if ignoreMissing(err) != nil {
			return nil, err
		}
		all = append(all, ids...)
	}
	slices.Sort(all)
	return slices.Compact(all), nil
}

// CPUTime returns the processor time that the group's processes, living and dead, have used in it.
func (g *Group) CPUTime() (used time.Duration, err error) {
	err = g.do("read the CPU time of", func() error {
		if g.tree.unified {
			micros, err := readCounter(g.dir(cpuacct), "cpu.stat", "usage_usec")
			used = time.Duration(micros) * time.Microsecond
			return err
		}
		text, err := read(g.dir(cpuacct), "cpuacct.usage")
		if err != nil {
			return err
		}
		nanos, err := strconv.ParseInt(text, 10, 64)
		used = time.Duration(nanos)
		return err
	})
	return used, err
}

// OOMKilled reports whether the kernel is known to have killed one of the group's processes for
// lack of memory.
func (g *Group) OOMKilled() bool {
	if checkName(g.id) != nil {
		return false
	}
	// v1 counts a kill only in the victim's own cgroup.
	dirs, _ := subtree(g.dir(memory))
	return slices.ContainsFunc(dirs, func(dir string) bool {
		kills, _ := readCounter(dir, g.tree.pick("memory.oom_control", "memory.events"), "oom_kill")
		return kills > 0
	})
}
