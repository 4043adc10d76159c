//go:build !race

package scan

import (
	"cmp"
	"os"
	"runtime"
	"runtime/debug"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	nobody         = 65534
	maxMemoryBytes = 1 << 30
	maxCPUSeconds  = 150
)

// confine leaves the process its three streams and little else. The node has given it namespaces of
// its own; the rest is done here so that the program's file need not be readable by nobody.
func confine() error {
	runtime.GOMAXPROCS(1)
	debug.SetMemoryLimit(maxMemoryBytes * 3 / 4)
	// It is the first to be killed when memory is short.
	if err := cmp.Or(os.WriteFile("/proc/self/oom_score_adj", []byte("1000"), 0), dropRoot()); err != nil {
		return err
	}
	for resource, limit := range map[int]uint64{unix.RLIMIT_DATA: maxMemoryBytes, unix.RLIMIT_CPU: maxCPUSeconds, unix.RLIMIT_CORE: 0} {
		if err := unix.Setrlimit(resource, &unix.Rlimit{Cur: limit, Max: limit}); err != nil {
			return err
		}
	}
	// A change of user clears this, so it comes after. It belongs to the thread, which must therefore stay.
	runtime.LockOSThread()
	return cmp.Or(unix.Prctl(unix.PR_SET_PDEATHSIG, uintptr(unix.SIGKILL), 0, 0, 0), restrictSyscalls())
}

// dropRoot moves into a directory that has been deleted, and so can never hold a file.
func dropRoot() error {
	if os.Geteuid() != 0 {
		return nil
	}
	void, err := os.MkdirTemp("/run", "bulkhead-scan-")
	if err != nil {
		return err
	}
	if err := cmp.Or(os.Chdir(void), os.Remove(void)); err != nil {
		return err
	}
	return cmp.Or(syscall.Chroot("."), syscall.Setgroups(nil), syscall.Setgid(nobody), syscall.Setuid(nobody))
}
