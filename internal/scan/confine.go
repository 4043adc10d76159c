//go:build !race

package scan

import (
	"cmp"
	"errors"
	"os"
	"runtime"
	"runtime/debug"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	nobody = 65534
	// niceness keeps a scan from slowing the node agent, whose cores it shares.
	niceness       = 5
	maxMemoryBytes = 1 << 30
	maxCPUSeconds  = 150
)

// confine leaves the process its three streams and little else. The node has given it namespaces of
// its own; the rest is done here so that the program's file need not be readable by nobody.
func confine() error {
	runtime.GOMAXPROCS(1)
	debug.SetMemoryLimit(maxMemoryBytes * 3 / 4)
	if err := cmp.Or(yield(), dropRoot()); err != nil {
		return err
	}
	for resource, limit := range map[int]uint64{unix.RLIMIT_DATA: maxMemoryBytes, unix.RLIMIT_CPU: maxCPUSeconds, unix.RLIMIT_CORE: 0} {
		if err := unix.Setrlimit(resource, &unix.Rlimit{Cur: limit, Max: limit}); err != nil {
			return err
		}
	}
	// A change of user clears this, so it comes last. It belongs to the thread, which must therefore stay.
	runtime.LockOSThread()
	return unix.Prctl(unix.PR_SET_PDEATHSIG, uintptr(unix.SIGKILL), 0, 0, 0)
}

// yield makes the process the first to be killed when memory is short, and lowers the priority of
// every thread that it has. New threads inherit it.
func yield() error {
	if _, _, errno := syscall.AllThreadsSyscall(unix.SYS_SETPRIORITY, unix.PRIO_PROCESS, 0, niceness); errors.Is(errno, unix.ENOTSUP) {
		return errors.New("it was built with cgo; build it with CGO_ENABLED=0, as `make build` does")
	}
	return os.WriteFile("/proc/self/oom_score_adj", []byte("1000"), 0)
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
