package rig

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"
)

// process is a daemon that can be started again after it has been killed.
type process struct {
	running *os.Process
	exited  chan struct{}
	logFile string
}

func (p *process) start(cmd *exec.Cmd, logFile string) error {
	log, err := os.OpenFile(logFile, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	// In a session of its own, as a daemon is, it does not share the load's turn on the CPUs.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Pdeathsig: syscall.SIGKILL}
	started, exited := make(chan error), make(chan struct{})
	go func() {
		runtime.LockOSThread() // Pdeathsig follows the thread.
		defer close(exited)
		started <- cmd.Start()
		_ = cmd.Wait() // Its log says why.
	}()
	if err := <-started; err != nil {
		return err
	}
	*p = process{cmd.Process, exited, logFile}
	return nil
}

// PID is zero once the process has been killed.
func (p *process) PID() int {
	if p.running == nil {
		return 0
	}
	return p.running.Pid
}

// Kill gives the process no chance to hand over or to tidy up.
func (p *process) Kill() {
	if p.running != nil {
		_ = p.running.Kill()
		<-p.exited
		p.running = nil
	}
}

// until gives up if the process exits.
func (p *process) until(ctx context.Context, check func() error) error {
	return Until(ctx, func() error {
		select {
		case <-p.exited:
			return hopeless{fmt.Errorf("the process has exited; see %s", p.logFile)}
		default:
			return check()
		}
	})
}
