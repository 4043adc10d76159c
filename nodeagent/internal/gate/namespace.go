package gate

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

const threadNamespace = "/proc/thread-self/ns/net"

// inNamespace runs work inside the network namespace mounted at path. Goroutines that work starts
// are not inside it.
func inNamespace(path string, work func() error) error {
	return onOwnThread(func() error {
		ns, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
		if err != nil {
			return err
		}
		defer ns.Close()
		err = unix.Setns(int(ns.Fd()), unix.CLONE_NEWNET)
		if errors.Is(err, unix.EINVAL) {
			return fmt.Errorf("no network namespace is mounted there: %w", fs.ErrNotExist)
		}
		return os.NewSyscallError("setns", err)
	}, work)
}

func inNewNamespace(work func() error) error {
	return onOwnThread(func() error { return os.NewSyscallError("unshare", unix.Unshare(unix.CLONE_NEWNET)) }, work)
}

// mountNamespace keeps the calling thread's namespace alive at path.
func mountNamespace(path string) error {
	return os.NewSyscallError("mount", unix.Mount(threadNamespace, path, "", unix.MS_BIND, ""))
}

// onOwnThread runs enter and then work on a thread that nothing else uses meanwhile, and brings the
// thread back to the namespace that it came from.
func onOwnThread(enter, work func() error) error {
	result := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// The main thread stands for the process in /proc/self, and cannot be ended. While it is
			// held here, the next goroutine gets another.
			defer runtime.UnlockOSThread()
			result <- onOwnThread(enter, work)
			return
		}
		home, err := visit(enter, work)
		// Go ends a thread that is still locked when its goroutine returns.
		if home {
			runtime.UnlockOSThread()
		}
		result <- err
	}()
	return <-result
}

// visit reports whether the thread is back in its own namespace.
func visit(enter, work func() error) (home bool, err error) {
	origin, err := os.Open(threadNamespace)
	if err != nil {
		return true, err
	}
	defer origin.Close()
	if err := enter(); err != nil {
		return true, err
	}
	err = work()
	return unix.Setns(int(origin.Fd()), unix.CLONE_NEWNET) == nil, err
}
