package chaos

import (
	"bytes"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"testing"
)

// daemon is a process on a machine that can be killed and started again. It fails the test if it
// ends unasked.
type daemon struct {
	*machine
	t       *testing.T
	logPath string
	command []string
	env     []string
	// stdout takes the place of the log, if it is set.
	stdout io.Writer

	cmd    *exec.Cmd
	ended  chan struct{}
	mayEnd atomic.Bool
}

func newDaemon(t *testing.T, m *machine, name string, command ...string) *daemon {
	d := &daemon{machine: m, t: t, logPath: filepath.Join(os.Getenv(logDirEnv), name+".log"), command: command}
	t.Cleanup(d.kill)
	return d
}

func (d *daemon) start() {
	log := must(os.OpenFile(d.logPath, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600))
	defer log.Close()
	cmd, ended := exec.Command(d.command[0], d.command[1:]...), make(chan struct{})
	cmd.Stdout, cmd.Stderr = log, log
	if d.stdout != nil {
		cmd.Stdout = d.stdout
	}
	cmd.Env = append(append(os.Environ(), "GORACE=atexit_sleep_ms=0"), d.env...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	check(d.t, d.machine.start(cmd))
	d.cmd, d.ended = cmd, ended
	d.mayEnd.Store(false)
	go func() {
		defer close(ended)
		if err := cmd.Wait(); !d.mayEnd.Load() {
			d.t.Errorf("the daemon of %s ended by itself: %v", filepath.Base(d.logPath), err)
		}
	}()
}

func (d *daemon) running() bool {
	select {
	case <-d.ended:
		return false
	default:
		return d.cmd != nil
	}
}

// signal does nothing to a daemon that has ended.
func (d *daemon) signal(signal syscall.Signal) { _ = d.cmd.Process.Signal(signal) }

func (d *daemon) end(signal syscall.Signal) {
	if d.running() {
		d.mayEnd.Store(true)
		d.signal(signal)
		<-d.ended
	}
}

func (d *daemon) kill() { d.end(syscall.SIGKILL) }

// revive undoes a kill or a SIGSTOP.
func (d *daemon) revive() {
	if d.running() {
		d.signal(syscall.SIGCONT)
	} else {
		d.start()
	}
}

func (d *daemon) timesLogged(text string) int {
	return bytes.Count(must(os.ReadFile(d.logPath)), []byte(text))
}
