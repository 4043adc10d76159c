// Package cgroup pins, limits, freezes and kills VMs from the host, on cgroup v2 and on v1 hybrid.
//
// A node has one Tree and each VM one Group in it:
//
//	TREE/ID         carries the limits
//	TREE/ID/vm      holds the processes that get frozen, itself or in cgroups nested in it
//	TREE/ID/awake   holds those that must stay responsive during a freeze, if there are any
//
// Limits, Confine, Pids, Kill and Destroy cover all that is below TREE/ID, whoever made it.
//
// All state lives in the kernel, so several processes may work on one tree, and any of them may die
// at any point. Errors about a group that does not exist satisfy errors.Is(err, fs.ErrNotExist).
package cgroup

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Tree is the top-level cgroup of one node.
type Tree struct {
	layout
	name string
}

// Open returns the top-level cgroup of that name, and creates it if it is absent.
func Open(name string) (*Tree, error) {
	if err := checkName(name); err != nil {
		return nil, fmt.Errorf("cannot open cgroup tree: %w", err)
	}
	found, err := findLayout()
	if err != nil {
		return nil, fmt.Errorf("cannot use cgroups: %w", err)
	}
	t := &Tree{layout: found, name: name}
	if err := t.prepare(); err != nil {
		return nil, fmt.Errorf("cannot open cgroup tree %s: %w%s", name, err, advice(err))
	}
	return t, nil
}

func (t *Tree) prepare() error {
	for _, mount := range t.hierarchies() {
		if err := os.Mkdir(filepath.Join(mount, t.name), 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	if !t.unified {
		// Before Linux 5.11 a memory limit covers children only on request.
		if err := write(t.dir(memory), "memory.use_hierarchy", "1"); err != nil {
			return err
		}
		return t.inheritCpuset(t.dir(cpusets))
	}
	dir := t.dir(cpusets)
	if _, err := os.Stat(filepath.Join(dir, "cgroup.kill")); err != nil {
		return fmt.Errorf("cgroup v2 needs Linux 5.14 or later: %w", err)
	}
	const enable = "+cpuset +memory +pids"
	if err := write(filepath.Dir(dir), "cgroup.subtree_control", enable); err != nil {
		return err
	}
	return write(dir, "cgroup.subtree_control", enable)
}

func (t *Tree) dir(c controller) string { return filepath.Join(t.mounts[c], t.name) }

// Group returns a handle on a group, which need not exist.
func (t *Tree) Group(id string) *Group { return &Group{tree: t, id: id} }

// Create makes an empty, thawed group. If any part of one with that id exists, it is left alone and
// the error satisfies errors.Is(err, fs.ErrExist). Any other failure leaves nothing behind.
func (t *Tree) Create(id string, l Limits) (*Group, error) {
	g := t.Group(id)
	if err := g.create(l); err != nil {
		return nil, fmt.Errorf("cannot create cgroup %s: %w", g, err)
	}
	return g, nil
}

func (g *Group) create(l Limits) error {
	if err := l.check(); err != nil {
		return err
	}
	if err := g.makeDirs(); err != nil {
		return err
	}
	if err := g.limit(l); err != nil {
		return errors.Join(err, g.Destroy(context.Background()))
	}
	return nil
}

// List returns the sorted ids of all groups, half-made ones included.
func (t *Tree) List() ([]string, error) {
	var ids []string
	for _, mount := range t.everywhere() {
		names, err := subdirs(filepath.Join(mount, t.name))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, fmt.Errorf("cannot list cgroup tree %s: %w", t.name, err)
		}
		ids = append(ids, names...)
	}
	slices.Sort(ids)
	return slices.Compact(ids), nil
}

// Remove deletes the tree if it has no groups. A tree that is already gone is no error.
func (t *Tree) Remove() error {
	ids, err := t.List()
	if err != nil {
		return err
	}
	if len(ids) > 0 {
		return fmt.Errorf("cannot remove cgroup tree %s: it still holds %d groups, such as %s", t.name, len(ids), ids[0])
	}
	for _, mount := range t.everywhere() {
		// A hierarchy that we do not use may be read-only.
		if _, err := os.Stat(filepath.Join(mount, t.name)); errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err := removeDir(filepath.Join(mount, t.name)); err != nil {
			return fmt.Errorf("cannot remove cgroup tree %s: %w", t.name, err)
		}
	}
	return nil
}

// checkName keeps a name from reaching a parent, whose processes Kill would then end.
func checkName(name string) error {
	if name == "" || name == "." || name == ".." || strings.ContainsAny(name, "/\n\x00") {
		return fmt.Errorf("%q is not a valid name: use a single path element", name)
	}
	return nil
}
