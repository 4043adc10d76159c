package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strconv"
)

// awakeName is the sibling of the freezable child.
const awakeName = "awake"

// Nest makes a cgroup inside the freezable child, and returns its path as container runtimes take it.
// They may make others beside it. It is for a group that Add is not used on.
func (g *Group) Nest(name string) (string, error) {
	return path.Join("/", g.String(), childName, name), g.do("nest a cgroup in", func() error {
		if err := checkName(name); err != nil {
			return err
		}
		for _, mount := range g.tree.hierarchies() {
			if err := g.makeBelow(mount, filepath.Join(childName, name)); err != nil {
				return err
			}
		}
		return nil
	})
}

// KeepAwake moves a process to where the group's limits hold but Freeze does not. If it was frozen,
// it runs again. Its children stay where they are.
func (g *Group) KeepAwake(pid int) error {
	return g.do(fmt.Sprintf("keep process %d awake in", pid), func() error {
		if pid <= 0 {
			return errors.New("not a process id")
		}
		for _, mount := range g.tree.hierarchies() {
			if err := g.makeBelow(mount, awakeName); err != nil {
				return err
			}
			if err := write(filepath.Join(g.dirIn(mount), awakeName), "cgroup.procs", strconv.Itoa(pid)); err != nil {
				return err
			}
		}
		return nil
	})
}

func (g *Group) makeBelow(mount, name string) error {
	dir := filepath.Join(g.dirIn(mount), name)
	if err := os.Mkdir(dir, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	if !g.tree.unified && mount == g.tree.mounts[cpusets] {
		return g.tree.inheritCpuset(dir)
	}
	return nil
}
