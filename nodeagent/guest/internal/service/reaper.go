package service

import (
	"errors"
	"os"
	"os/signal"
	"runtime"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Values for oom_score_adj.
const (
	oomNever  = "-1000"
	oomNormal = "0"
)

// usualTimerSlack is the kernel's default.
const usualTimerSlack = 50 * time.Microsecond

// reaper starts children and collects their exit statuses. Init has to wait for any child, which
// would steal statuses from os/exec, so nothing here uses that package.
type reaper struct {
	init, contained bool
	sigchld         chan os.Signal
	running         sync.WaitGroup

	// mu is held to start, signal or reap, so a pid in children is never another process's.
	mu       sync.Mutex
	children map[int]*child
	stopped  bool
}

type child struct {
	reaper *reaper
	pid    int
	// exited is closed once exitCode is set.
	exited   chan struct{}
	exitCode uint8
}

func startReaper(o Options) *reaper {
	r := &reaper{init: o.Init, contained: o.Contained, sigchld: make(chan os.Signal, 1), children: make(map[int]*child)}
	r.adjustOOMScore(oomNever)
	signal.Notify(r.sigchld, syscall.SIGCHLD)
	go func() {
		for range r.sigchld {
			r.reap()
		}
	}()
	return r
}

// stop kills the children and waits for them.
func (r *reaper) stop() {
	r.mu.Lock()
	r.stopped = true
	for pid := range r.children {
		_ = syscall.Kill(-pid, syscall.SIGKILL)
	}
	r.mu.Unlock()
	r.running.Wait()
	signal.Stop(r.sigchld)
	close(r.sigchld)
}

// adjustOOMScore may fail, for lack of /proc or of privilege.
func (r *reaper) adjustOOMScore(score string) {
	if r.contained {
		_ = writePlain("/proc/self/oom_score_adj", 0, []byte(score))
	}
}

// start runs a program, which attr must make the leader of a process group.
func (r *reaper) start(path string, argv []string, attr *syscall.ProcAttr) (*child, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.stopped {
		return nil, errors.New("the guest is shutting down")
	}
	// The score is inherited. Correcting the child's afterwards would miss what it forks meanwhile.
	r.adjustOOMScore(oomNormal)
	pid, err := r.forkExec(path, argv, attr)
	r.adjustOOMScore(oomNever)
	if err != nil {
		return nil, err
	}
	c := &child{reaper: r, pid: pid, exited: make(chan struct{})}
	r.children[pid] = c
	r.running.Add(1)
	return c, nil
}

// forkExec keeps a child from inheriting the timer slack that some of a VM's init's threads have.
func (r *reaper) forkExec(path string, argv []string, attr *syscall.ProcAttr) (pid int, err error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if r.init {
		_ = unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(usualTimerSlack), 0, 0, 0)
	}
	return syscall.ForkExec(path, argv, attr)
}

func (r *reaper) reap() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.init {
		for more := true; more; {
			more = r.collect(-1)
		}
		return
	}
	for pid := range r.children {
		r.collect(pid)
	}
}

// collect reaps a child that has exited, and reports whether there was one. A pid of -1 means any.
func (r *reaper) collect(pid int) bool {
	var status syscall.WaitStatus
	pid, err := syscall.Wait4(pid, &status, syscall.WNOHANG, nil)
	if err != nil || pid == 0 {
		return false
	}
	if c, ok := r.children[pid]; ok {
		delete(r.children, pid)
		c.exitCode = uint8(status.ExitStatus())
		if status.Signaled() {
			c.exitCode = 128 + uint8(status.Signal())
		}
		close(c.exited)
		r.running.Done()
	}
	return true
}

// signal signals the child's group, unless the child is gone and the number may have been reused.
func (c *child) signal(sig syscall.Signal) error {
	c.reaper.mu.Lock()
	defer c.reaper.mu.Unlock()
	if c.reaper.children[c.pid] != c {
		return nil
	}
	return syscall.Kill(-c.pid, sig)
}
