package devfleet

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/rig"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

const (
	patience   = 3 * time.Minute
	stopTime   = 40 * time.Second
	pollPeriod = 50 * time.Millisecond
)

// A Process is a daemon that runs until Stop.
type Process struct {
	*os.Process
	exited <-chan struct{}
}

// StartProcess sends the command's output to logFile, and returns once ready passes.
func StartProcess(ctx context.Context, cmd *exec.Cmd, logFile string, ready func() error) (*Process, error) {
	log, err := os.Create(logFile)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	if err := testkit.StartChild(cmd); err != nil {
		return nil, fmt.Errorf("%w; `make bench` installs what it needs", err)
	}
	alive, exited := context.WithCancelCause(ctx)
	reaped := make(chan struct{})
	go func() {
		_ = cmd.Wait() // Its log says why.
		exited(fmt.Errorf("it has exited; see %s", logFile))
		close(reaped)
	}()
	p := &Process{cmd.Process, reaped}
	if err := Until(alive, ready); err != nil {
		p.Stop()
		return nil, fmt.Errorf("cannot start %s: %w", filepath.Base(cmd.Path), err)
	}
	return p, nil
}

// Stop asks first.
func (p *Process) Stop() {
	_ = p.Signal(syscall.SIGTERM)
	defer time.AfterFunc(stopTime, func() { _ = p.Kill() }).Stop()
	<-p.exited
}

// Listens is for StartProcess.
func Listens(network, address string) func() error {
	return func() error {
		conn, err := net.Dial(network, address)
		if err != nil {
			return err
		}
		return conn.Close()
	}
}

// Until polls until check passes, for a few minutes at most.
func Until(ctx context.Context, check func() error) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	return rig.Poll(ctx, pollPeriod, check)
}
