package microvm

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
)

const (
	// firstUID plus its pid is a VMM's user and group. No two live processes share a pid, so no two
	// VMMs share a user, with no record to keep and however many nodes the host has. The range
	// lies above those that Debian and systemd hand out.
	firstUID = 0x7000_0000

	// launcher holds the new process back until it is sent its uid, which happens once it is
	// confined. If the node agent dies first, the read fails and the process exits.
	launcher = `read -r uid && exec "$0" --reuid="$uid" --regid="$uid" "$@" </dev/null`

	// maxStderrBytes is how much QEMU may complain; further writes fail.
	maxStderrBytes = 4096
)

// A process is a VMM. It implements vm.Monitor.
type process struct {
	pid     int
	console *console
	stderr  *os.File     // only for our own child
	kill    func() error // only for our own child
	pidfd   *os.File     // only when adopted

	done chan struct{}
	exit string // set when done is closed
}

type launchOptions struct {
	runDir       string
	maxFileBytes uint64
	// confine is called before the process has run any of QEMU's code.
	confine func(pid int) error
	// dieWithThread ties the process to the calling thread. Otherwise it outlives us.
	dieWithThread bool
}

func (r *Runtime) launch(qemu *command, options launchOptions) (_ *process, err error) {
	p := &process{done: make(chan struct{})}
	defer func() {
		if err != nil {
			err = errors.Join(fmt.Errorf("cannot start QEMU: %w", err), p.Close())
		}
	}()
	listener, err := listenConsole(options.runDir)
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	qemu.addConsole(listener)
	if p.console, err = connectConsole(options.runDir); err != nil {
		return nil, err
	}
	if p.stderr, err = boundedFile(maxStderrBytes); err != nil {
		return nil, err
	}
	held, release, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer held.Close()
	defer release.Close()

	cmd := exec.Command("/bin/sh", "-c", launcher, r.setpriv, "--no-new-privs", "--inh-caps=-all", "--bounding-set=-all", qemu.groups)
	if options.dieWithThread {
		cmd.Args = append(cmd.Args, "--pdeathsig=KILL")
	}
	cmd.Args = append(append(cmd.Args, "--", r.qemu), qemu.args...)
	cmd.Dir, cmd.Env = "/", []string{}
	cmd.Stdin, cmd.Stderr, cmd.ExtraFiles = held, p.stderr, qemu.files
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWIPC}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	p.pid, p.kill = cmd.Process.Pid, cmd.Process.Kill

	err = errors.Join(
		unix.Prlimit(p.pid, unix.RLIMIT_CORE, &unix.Rlimit{}, nil),
		unix.Prlimit(p.pid, unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: options.maxFileBytes, Max: options.maxFileBytes}, nil),
		options.confine(p.pid),
	)
	if err == nil {
		_, err = fmt.Fprintln(release, firstUID+p.pid)
	}
	// Waiting starts only now, so that the pid could not pass to another process while we used it.
	go func() {
		_ = cmd.Wait()
		p.ended(describeExit(cmd.ProcessState))
	}()
	if err != nil {
		// Given no uid, the launcher exits as it does when we die. It is not waited for, since it
		// may have got as far as a frozen cgroup.
		return nil, err
	}
	return p, nil
}

// keepDescriptorsFromChildren stops descriptors that we inherited from reaching VMMs. Those that Go
// opens are closed on exec already.
func keepDescriptorsFromChildren() error {
	entries, err := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		if fd, err := strconv.Atoi(entry.Name()); err == nil && fd > unix.Stderr {
			unix.CloseOnExec(fd)
		}
	}
	return err
}

// boundedFile returns a file in memory that cannot grow. Unlike a pipe, it needs no reader.
func boundedFile(bytes int64) (*os.File, error) {
	fd, err := unix.MemfdCreate("stderr", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), "stderr")
	if err = file.Truncate(bytes); err == nil {
		_, err = unix.FcntlInt(file.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

func describeExit(state *os.ProcessState) string {
	if state == nil {
		return "ended"
	}
	switch status := state.Sys().(syscall.WaitStatus); {
	case status.Signaled():
		return "was killed by " + unix.SignalName(status.Signal())
	case status.ExitStatus() == 0:
		return "exited: its guest panicked, rebooted or powered off, or it was told to quit"
	default:
		return "failed with status " + strconv.Itoa(status.ExitStatus())
	}
}

// adoptProcess watches a VMM that is not our child. It returns vm.ErrGone if pid is not one.
func adoptProcess(pid int, runDir string) (*process, error) {
	fd, err := unix.PidfdOpen(pid, unix.PIDFD_NONBLOCK)
	if errors.Is(err, unix.ESRCH) {
		return nil, vm.ErrGone
	} else if err != nil {
		return nil, err
	}
	p := &process{pid: pid, pidfd: os.NewFile(uintptr(fd), "pidfd"), done: make(chan struct{})}
	// Checked after opening, so that the descriptor cannot be of a stranger who got the pid.
	if err := checkIsVMM(pid); err != nil {
		return nil, errors.Join(err, p.Close())
	}
	poller, err := p.pidfd.SyscallConn()
	if err != nil {
		return nil, errors.Join(err, p.Close())
	}
	// The console only improves error messages, so a VM is not given up for the lack of it.
	p.console, _ = connectConsole(runDir)
	go func() {
		err := poller.Read(func(fd uintptr) bool {
			for {
				ready, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
				if !errors.Is(err, unix.EINTR) {
					return ready > 0
				}
			}
		})
		if err == nil {
			p.ended("exited or was killed")
		}
	}()
	return p, nil
}

func checkIsVMM(pid int) error {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, unix.ESRCH):
		return vm.ErrGone
	case err != nil:
		return err
	case !strings.Contains(string(status), fmt.Sprintf("\nUid:\t%d\t", firstUID+pid)):
		return vm.ErrGone
	}
	return nil
}

func (p *process) ended(how string) {
	if p.console != nil {
		p.console.drain()
	}
	p.exit = how
	close(p.done)
}

func (p *process) PID() int              { return p.pid }
func (p *process) Done() <-chan struct{} { return p.done }
func (p *process) Exit() string          { return p.exit }

func (p *process) Console() []byte {
	var output []byte
	if p.console != nil {
		output = p.console.tail()
	}
	if p.stderr != nil {
		complaints, _ := io.ReadAll(io.NewSectionReader(p.stderr, 0, maxStderrBytes))
		output = append(output, "\n"+strings.TrimRight(string(complaints), "\x00")...)
	}
	return output
}

func (p *process) Close() error {
	var errs []error
	if p.console != nil {
		errs = append(errs, p.console.conn.Close())
	}
	for _, file := range []*os.File{p.stderr, p.pidfd} {
		if file != nil {
			errs = append(errs, file.Close())
		}
	}
	return errors.Join(errs...)
}
