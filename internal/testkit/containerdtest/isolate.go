package containerdtest

import (
	"errors"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

const (
	runDir = "/run/containerd"
	// isolatedEnv tells the test binary, and any copy of it that a test runs, that the namespace is made.
	isolatedEnv = "BULKHEAD_TEST_ISOLATED"
)

var errIsolation = errors.New("TestMain does not call containerdtest.Isolate")

// Isolate runs the test binary again from its start, as the same process, in a mount namespace with
// an empty /run/containerd. Call it first in TestMain. Where that cannot be done, as without root,
// the tests run as they are and Start reports why.
func Isolate() {
	if os.Getenv(isolatedEnv) != "" {
		errIsolation = nil
		return
	}
	result := make(chan error)
	go func() {
		// If the exec is not reached, the thread and its namespace end with this goroutine.
		runtime.LockOSThread()
		result <- execIsolated()
	}()
	errIsolation = <-result
}

func execIsolated() error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	// Cut off from the host's mounts first, and then shared anew, with the shims' namespaces only.
	for _, propagation := range []uintptr{unix.MS_PRIVATE, unix.MS_SHARED} {
		if err := unix.Mount("", "/", "", unix.MS_REC|propagation, ""); err != nil {
			return os.NewSyscallError("mount", err)
		}
	}
	if err := os.MkdirAll(runDir, 0o711); err != nil {
		return err
	}
	if err := unix.Mount("tmpfs", runDir, "tmpfs", 0, "mode=711"); err != nil {
		return os.NewSyscallError("mount", err)
	}
	return unix.Exec(self, os.Args, append(os.Environ(), isolatedEnv+"=1"))
}
