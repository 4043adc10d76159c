package cgroup

import (
	"errors"
	"fmt"
	"strconv"
)

// Find is Open for a caller that only reads: it creates nothing, and the tree need not exist.
func Find(name string) (*Tree, error) {
	found, err := findLayout()
	if err = errors.Join(err, checkName(name)); err != nil {
		return nil, fmt.Errorf("cannot find cgroup tree: %w", err)
	}
	return &Tree{layout: found, name: name}, nil
}

// Memory is what is charged to a group, in bytes. Total includes the other two.
type Memory struct{ Total, Anonymous, Cache int64 }

// Memory returns what the group uses now.
func (g *Group) Memory() (used Memory, err error) {
	err = g.do("read the memory of", func() error {
		dir := g.dir(memory)
		total, err := read(dir, g.tree.pick("memory.usage_in_bytes", "memory.current"))
		if err != nil {
			return err
		}
		var errs [3]error
		used.Total, errs[0] = strconv.ParseInt(total, 10, 64)
		used.Anonymous, errs[1] = readCounter(dir, "memory.stat", g.tree.pick("total_rss", "anon"))
		used.Cache, errs[2] = readCounter(dir, "memory.stat", g.tree.pick("total_cache", "file"))
		return errors.Join(errs[:]...)
	})
	return used, err
}
