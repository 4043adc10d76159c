package nomadtest

import (
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// cgroupLock is held, shared, by each test that runs Nomad. It is empty unless tests made Nomad's cgroups.
const cgroupLock = "/run/bulkhead-nomadtest.lock"

// BorrowCgroups has the last borrower remove the cgroups that clients make, which have the same
// names on the whole host. It leaves them if they were there before any test.
func BorrowCgroups() (giveBack func() error, _ error) {
	lock, err := os.OpenFile(cgroupLock, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	if err = unix.Flock(int(lock.Fd()), unix.LOCK_SH); err == nil && len(cgroups()) == 0 {
		err = lock.Truncate(1)
	}
	if err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	return func() error {
		defer lock.Close()
		last := unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil
		if info, err := lock.Stat(); last && err == nil && info.Size() > 0 {
			for _, path := range cgroups() {
				_ = unix.Rmdir(path) // One that is in use is left for the next test.
			}
			if len(cgroups()) == 0 {
				return lock.Truncate(0)
			}
		}
		return nil
	}, nil
}

// cgroups returns Nomad's, deepest first, in v2's one hierarchy and in each of v1's.
func cgroups() (dirs []string) {
	for _, below := range []string{"*/*", "*", ""} {
		for _, top := range []string{"nomad.slice", "*/nomad"} {
			paths, _ := filepath.Glob(filepath.Join("/sys/fs/cgroup", top, below)) // The pattern is sound.
			for _, path := range paths {
				if info, err := os.Stat(path); err == nil && info.IsDir() {
					dirs = append(dirs, path)
				}
			}
		}
	}
	return dirs
}
