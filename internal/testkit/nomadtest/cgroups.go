package nomadtest

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

// cgroupLock is held, shared, by each test that runs Nomad. It is empty unless tests made Nomad's cgroups.
const cgroupLock = "/run/bulkhead-nomadtest.lock"

// borrowCgroups has the last test that ends remove the cgroups that clients make, which have the same
// names on the whole host. It leaves them if they were there before any test.
func borrowCgroups(t testing.TB) {
	lock, err := os.OpenFile(cgroupLock, os.O_RDWR|os.O_CREATE, 0o600)
	check(t, err)
	check(t, unix.Flock(int(lock.Fd()), unix.LOCK_SH))
	if len(cgroups()) == 0 {
		check(t, lock.Truncate(1))
	}
	t.Cleanup(func() {
		defer lock.Close()
		last := unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil
		if info, err := lock.Stat(); last && err == nil && info.Size() > 0 {
			for _, path := range cgroups() {
				_ = unix.Rmdir(path) // One that is in use is left for the next test.
			}
			if len(cgroups()) == 0 {
				check(t, lock.Truncate(0))
			}
		}
	})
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
