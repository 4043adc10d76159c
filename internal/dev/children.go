package dev

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/durable"
)

// stopGrace is how long a daemon has between SIGTERM and SIGKILL.
const stopGrace = 15 * time.Second

var childName = regexp.MustCompile(`^(server|gateway|node|watchdog)-[0-9]+$`)

// roleOf returns "node" for "node-2", and nothing for a name that is no child's.
func roleOf(name string) string {
	if match := childName.FindStringSubmatch(name); match != nil {
		return match[1]
	}
	return ""
}

// children are the daemons. Each has a pid file and a log in dir. None is ever restarted: killing
// one is how people try out a failure.
type children struct {
	dir        string
	notify     func(format string, args ...any)
	all        []*child
	announcing atomic.Bool
}

type child struct {
	name   string
	cmd    *exec.Cmd
	exited chan struct{}
	// logFrom is where this run's part of the log begins.
	logFrom int64
}

func (c *children) file(name, suffix string) string { return filepath.Join(c.dir, name+suffix) }

func (c *children) start(name string, args ...string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	log, err := os.OpenFile(c.file(name, ".log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	logFrom, err := log.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	cmd := exec.Command(self, args...)
	cmd.Stdout, cmd.Stderr = log, log
	// In a group of its own, Ctrl-C does not reach it before its turn.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("cannot start %s: %w", name, err)
	}
	started := &child{name, cmd, make(chan struct{}), logFrom}
	c.all = append(c.all, started)
	go func() {
		_ = cmd.Wait() // How it ended is in ProcessState.
		close(started.exited)
		if c.announcing.Load() {
			c.notify("%v", c.obituary(started))
		}
	}()
	return durable.WriteFile(c.file(name, ".pid"), []byte(strconv.Itoa(cmd.Process.Pid)+"\n"), 0o644)
}

func (c *children) announceDeaths() { c.announcing.Store(true) }

func (c *children) firstDeath() error {
	for _, child := range c.all {
		select {
		case <-child.exited:
			return c.obituary(child)
		default:
		}
	}
	return nil
}

// obituary quotes the daemon's error, which is what follows its last line of JSON.
func (c *children) obituary(dead *child) error {
	path := c.file(dead.name, ".log")
	log, _ := os.ReadFile(path) // Without it there is still the exit status.
	var lastWords string
	for line := range bytes.Lines(log[min(dead.logFrom, int64(len(log))):]) {
		if lastWords += strings.TrimPrefix(string(line), "bulkhead: "); json.Valid(line) {
			lastWords = ""
		}
	}
	if lastWords == "" {
		return fmt.Errorf("%s has ended (%s); its log is %s", dead.name, dead.cmd.ProcessState, path)
	}
	return fmt.Errorf("%s has ended: %s", dead.name, strings.TrimSpace(lastWords))
}

// stop ends the children one role after another, and waits for each.
func (c *children) stop(roles ...string) {
	c.announcing.Store(false)
	for _, role := range roles {
		for _, child := range c.all {
			if roleOf(child.name) != role {
				continue
			}
			// A signal fails only if the child has already ended. It may have been stopped by hand.
			_ = child.cmd.Process.Signal(syscall.SIGTERM)
			_ = child.cmd.Process.Signal(syscall.SIGCONT)
			overdue := time.AfterFunc(stopGrace, func() { _ = child.cmd.Process.Kill() })
			<-child.exited
			overdue.Stop()
			_ = os.Remove(c.file(child.name, ".pid")) // A stale one is recognised as such.
		}
	}
}

// endLeftovers kills the daemons of a run that was itself killed. Their VMs live on, to be adopted.
func (c *children) endLeftovers() error {
	entries, err := os.ReadDir(c.dir)
	for _, entry := range entries {
		if name, ok := strings.CutSuffix(entry.Name(), ".pid"); ok && roleOf(name) != "" {
			err = errors.Join(err, c.endLeftover(name), os.Remove(c.file(name, ".pid")))
		}
	}
	return err
}

func (c *children) endLeftover(name string) error {
	content, _ := os.ReadFile(c.file(name, ".pid")) // Unreadable is as good as stale.
	pid, _ := strconv.Atoi(strings.TrimSpace(string(content)))
	// Opened before the check, so that the signal cannot reach another process that gets the pid.
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return nil
	}
	defer unix.Close(process) //nolint:errcheck // nothing was written
	command, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	if !bytes.Contains(command, []byte("\x00--data-dir\x00"+c.dir+"/")) {
		return nil
	}
	if err := unix.PidfdSendSignal(process, unix.SIGKILL, nil, 0); err != nil && !errors.Is(err, unix.ESRCH) {
		return fmt.Errorf("cannot end the earlier %s, process %d: %w", name, pid, err)
	}
	for {
		_, err := unix.Poll([]unix.PollFd{{Fd: int32(process), Events: unix.POLLIN}}, int(stopGrace.Milliseconds()))
		if !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}
