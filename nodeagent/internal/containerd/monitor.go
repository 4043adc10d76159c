package containerd

import (
	"errors"
	"io/fs"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/cgroup"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
)

// A process is a VMM, or under runc a container's init. It implements vm.Monitor.
type process struct {
	pid   int
	pidfd *os.File
	done  chan struct{}
	// timer searches only once, which is when the VM is first parked.
	timer func() (int, error)
}

// watch returns vm.ErrGone unless pid is a living member of the group.
func watch(pid int, group *cgroup.Group, threads *kernelThreads) (*process, error) {
	fd, err := unix.PidfdOpen(pid, unix.PIDFD_NONBLOCK)
	// The last two mean that the number has passed to a thread.
	if errors.Is(err, unix.ESRCH) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT) {
		return nil, vm.ErrGone
	} else if err != nil {
		return nil, os.NewSyscallError("pidfd_open", err)
	}
	p := &process{pid: pid, pidfd: os.NewFile(uintptr(fd), "pidfd"), done: make(chan struct{})}
	watched := time.Now()
	p.timer = sync.OnceValues(func() (int, error) {
		all, err := threads.since(watched)
		return findTimer(all, pid), err
	})
	// Checked after opening, so that the descriptor cannot be of a stranger who got the pid.
	members, err := group.Pids()
	if errors.Is(err, fs.ErrNotExist) || err == nil && !slices.Contains(members, pid) {
		err = vm.ErrGone
	}
	if err != nil {
		return nil, errors.Join(err, p.Close())
	}
	poller, err := p.pidfd.SyscallConn()
	if err != nil {
		return nil, errors.Join(err, p.Close())
	}
	go func() {
		if poller.Read(hasExited) == nil {
			close(p.done)
		}
	}()
	return p, nil
}

func hasExited(pidfd uintptr) bool {
	for {
		ready, err := unix.Poll([]unix.PollFd{{Fd: int32(pidfd), Events: unix.POLLIN}}, 0)
		if !errors.Is(err, unix.EINTR) {
			return ready > 0
		}
	}
}

func (p *process) PID() int              { return p.pid }
func (p *process) Done() <-chan struct{} { return p.done }
func (p *process) Close() error          { return p.pidfd.Close() }

// PinOutsiders implements vm.Pinner.
func (p *process) PinOutsiders(cpus []int) error {
	pid, err := p.timer()
	if timer, alive := readProcess(pid); alive && timer.isTimerOf(p.pid) {
		return host.PinThread(pid, cpus)
	}
	return err
}

// Exit cannot say more: the status goes to the process's parent, the shim.
func (p *process) Exit() string { return "exited or was killed" }

// Console is empty. Kata keeps the guest's console to itself, and logs it when debugging is on.
func (p *process) Console() []byte { return nil }
