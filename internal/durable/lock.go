package durable

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"
)

// ErrLocked means that [LockDir] found the directory taken.
var ErrLocked = errors.New("another process uses the directory")

// LockDir creates dir if need be, and holds it until unlock is called or the process ends, however
// it ends. Children do not inherit the lock, so one that outlives its parent does not keep it.
func LockDir(dir string) (unlock func(), err error) {
	if err := makeDir(filepath.Clean(dir)); err != nil {
		return nil, fmt.Errorf("cannot create %s: %w", dir, err)
	}
	// A bare descriptor, because the collector would close an os.File that the caller lets go of.
	fd, err := unix.Open(dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("cannot lock %s: %w", dir, err)
	}
	if err := unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB); err != nil {
		_ = unix.Close(fd)
		if errors.Is(err, unix.EWOULDBLOCK) {
			return nil, fmt.Errorf("cannot lock %s: %w; stop it, or choose another directory", dir, ErrLocked)
		}
		return nil, fmt.Errorf("cannot lock %s: %w", dir, err)
	}
	return sync.OnceFunc(func() {
		// Closing is not enough while a child, between fork and exec, shares the descriptor.
		_ = unix.Flock(fd, unix.LOCK_UN)
		_ = unix.Close(fd)
	}), nil
}

// makeDir is os.MkdirAll with each new directory synced, since a file is no safer than its parents.
func makeDir(dir string) error {
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if parent := filepath.Dir(dir); parent != dir {
		if err := makeDir(parent); err != nil {
			return err
		}
	}
	if err := os.Mkdir(dir, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return SyncParent(dir)
}
