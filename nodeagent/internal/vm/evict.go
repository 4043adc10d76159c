package vm

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// makeRoom moves unused entries to trash until there is room for so many bytes.
// If that cannot be enough, it evicts nothing.
func (c *imageCache) makeRoom(bytes int64, trash string) error {
	type entry struct {
		dir   string
		bytes int64
		used  time.Time
	}
	inUse, useErr := c.inUse()
	names, err := dirNames(c.dir)
	if err := errors.Join(useErr, err); err != nil {
		return err
	}
	var unused []entry
	var total, pinned int64
	for _, name := range names {
		dir := filepath.Join(c.dir, name)
		info, err := os.Stat(dir)
		if err != nil || strings.HasPrefix(name, partialPrefix) {
			continue
		}
		e := entry{dir: dir, bytes: entryBytes(dir), used: info.ModTime()}
		total += e.bytes
		if inUse[dir] || time.Since(e.used).Abs() < evictionGrace {
			pinned += e.bytes
		} else {
			unused = append(unused, e)
		}
	}
	if pinned+bytes > c.maxBytes {
		return fmt.Errorf("it takes %d MiB, and images in use take %d of the node's %d MiB; use a smaller image or stop sessions that use others",
			bytes>>20, pinned>>20, c.maxBytes>>20)
	}
	slices.SortFunc(unused, func(a, b entry) int { return a.used.Compare(b.used) })
	for _, e := range unused {
		if total+bytes <= c.maxBytes {
			break
		}
		if err := os.Rename(e.dir, filepath.Join(trash, filepath.Base(e.dir))); err != nil {
			return err
		}
		total -= e.bytes
	}
	return nil
}

func entryBytes(dir string) int64 {
	if record, ok := readImageRecord(dir); ok && record.Bytes > 0 {
		return record.Bytes
	}
	return treeBytes(dir)
}

func treeBytes(dir string) (bytes int64) {
	_ = filepath.WalkDir(dir, func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			if info, err := entry.Info(); err == nil {
				bytes += info.Size()
			}
		}
		return nil
	})
	return bytes
}
