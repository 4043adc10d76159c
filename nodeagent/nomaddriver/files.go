package nomaddriver

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"syscall"
	"unicode/utf8"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// The files travel in the session's spec, and so through the servers' log.
const (
	maxLocalFiles   = 64
	maxLocalBytes   = 192 << 10
	maxLocalEntries = 1024
)

var errTooLarge = errors.New("it is too large")

// localFiles reads a task's local directory, which the guest has as /local. It follows a link only
// to a file within that directory.
func localFiles(alloc *os.Root, task string) (files []*pb.File, err error) {
	local, err := openDir(alloc, path.Join(task, "local"))
	if err != nil {
		return nil, fmt.Errorf("cannot read the task's local directory: %w", err)
	}
	defer local.Close()

	entries, room := 0, maxLocalBytes
	err = fs.WalkDir(local.FS(), ".", func(name string, entry fs.DirEntry, err error) error {
		if entries++; err != nil || entry.IsDir() && entries <= maxLocalEntries {
			return err
		}
		if entries > maxLocalEntries || len(files) == maxLocalFiles {
			return fmt.Errorf("local/ holds more than %d files or %d directories; put them in an archive, or in the pool's image", maxLocalFiles, maxLocalEntries)
		}
		if !utf8.ValidString(name) {
			return fmt.Errorf("the name of %q is not UTF-8; rename it", "local/"+name)
		}
		content, mode, err := readFile(local, name, room)
		if errors.Is(err, errTooLarge) {
			return fmt.Errorf("with local/%s, local/ holds more than %d KiB; put large files in the pool's image", name, maxLocalBytes>>10)
		} else if err != nil {
			return fmt.Errorf("cannot copy local/%s (%w); only files are copied, and links to files within local/", name, err)
		}
		room -= len(content)
		files = append(files, &pb.File{Path: path.Join("/local", name), Content: content, Mode: uint32(mode)})
		return nil
	})
	return files, err
}

// openDir refuses a link, which could put the secrets directory in the place of another.
func openDir(parent *os.Root, name string) (*os.Root, error) {
	dir, err := parent.OpenRoot(name)
	if err != nil {
		return nil, err
	}
	opened, openedErr := dir.Stat(".")
	named, namedErr := parent.Lstat(name)
	if err = errors.Join(openedErr, namedErr); err == nil && !os.SameFile(opened, named) {
		err = fmt.Errorf("%s is a link; make it a directory", name)
	}
	if err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	return dir, nil
}

// readFile reads a regular file of at most limit bytes.
func readFile(dir *os.Root, name string, limit int) ([]byte, fs.FileMode, error) {
	// Without O_NONBLOCK, opening a FIFO would wait for a writer.
	file, err := dir.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, 0, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, 0, err
	}
	if !info.Mode().IsRegular() {
		return nil, 0, errors.New("it is not a file")
	}
	content, err := io.ReadAll(io.LimitReader(file, int64(limit)+1))
	if len(content) > limit {
		return nil, 0, errTooLarge
	}
	return content, info.Mode().Perm(), err
}
