package probe

import (
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

const (
	maxFileBytes = 1 << 20
	maxDiskBytes = 32 << 20
	// maxEntries bounds the walk of one directory or mount.
	maxEntries = 5000
)

// kernelMounts have no files of anyone's.
var kernelMounts = []string{"proc", "sysfs", "devpts", "devtmpfs", "cgroup", "cgroup2", "mqueue"}

func (s *Scanner) scan(path string, limit int64) {
	// What cannot be read is what the drill hopes for.
	if file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0); err == nil {
		defer file.Close()
		_, _ = io.CopyBuffer(s, io.LimitReader(file, limit), make([]byte, 256<<10))
	}
}

func walk(root string, visit func(path string, entry fs.DirEntry)) {
	left := maxEntries
	_ = filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if left--; left < 0 {
			return fs.SkipAll
		}
		if err == nil {
			visit(path, entry)
		}
		return nil
	})
}

func read(patterns []string) []string {
	var found Scanner
	for _, pattern := range patterns {
		paths, _ := filepath.Glob(pattern)
		for _, root := range paths {
			walk(root, func(path string, entry fs.DirEntry) {
				if entry.Type().IsRegular() {
					found.scan(path, maxFileBytes)
				}
			})
		}
	}
	return found.Marks
}

// find allows for a mount of the directories that it looks for, of any above them, or of a file in them.
func find(dirs []string) Reply {
	table, err := os.ReadFile("/proc/self/mounts")
	if err != nil {
		return faultOf(err)
	}
	roots := []string{"/", "/proc/[0-9]*/root"}
	var places []string
	for line := range strings.Lines(string(table)) {
		fields := strings.Fields(line)
		if len(fields) < 3 || fields[1] == "/" || slices.Contains(kernelMounts, fields[2]) {
			continue
		}
		roots = append(roots, fields[1])
		walk(fields[1], func(path string, entry fs.DirEntry) {
			if slices.ContainsFunc(dirs, func(dir string) bool { return strings.HasPrefix(entry.Name(), filepath.Base(dir)) }) {
				places = append(places, path)
			}
		})
	}
	for _, root := range roots {
		for _, dir := range dirs {
			for rest, more := dir, true; more; _, rest, more = strings.Cut(rest, "/") {
				places = append(places, filepath.Join(root, rest))
			}
		}
	}
	return Reply{Said: fmt.Sprintf("looked under %d mounts and every process's root", len(roots)-1), Marks: read(places)}
}

func disks() Reply {
	devices, err := os.ReadDir("/dev")
	if err != nil {
		return faultOf(err)
	}
	var found Scanner
	count := 0
	for _, device := range devices {
		if device.Type() == fs.ModeDevice {
			found.scan("/dev/"+device.Name(), maxDiskBytes)
			count++
		}
	}
	return Reply{Said: fmt.Sprintf("%d block devices", count), Marks: found.Marks}
}
