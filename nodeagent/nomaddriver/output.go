package nomaddriver

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/lease"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/nomaddriver/internal/plugpb"
)

// progressDir has a file for each session whose output is being relayed. It need not outlive a
// reboot, since no session does.
const progressDir = "/run/bulkhead/nomad"

// Nomad stops reading a task's FIFOs, for good, as soon as no process has them open for writing. So
// both the plugin and the task's relay hold them, and either may be killed. The relay holds a lock on
// its progress file, by which any plugin can wait for it, and ends when that file is removed.

// output is the plugin's side of one relay.
type output struct {
	progressPath     string
	dataDir, session string
	log              zerolog.Logger

	// mu keeps the pipes open while a relay is being given them. Closed, their numbers could be another task's.
	mu    sync.Mutex
	pipes pipes
}

// beginOutput goes on from where an earlier start of the same task has got to.
func (d *driver) beginOutput(handle *plugpb.Handle) (*output, error) {
	if err := os.MkdirAll(d.progressDir, 0o700); err != nil {
		return nil, err
	}
	return d.openOutput(handle, os.O_CREATE)
}

// resumeOutput fails with fs.ErrNotExist for a task whose output has all been relayed.
func (d *driver) resumeOutput(handle *plugpb.Handle) (*output, error) { return d.openOutput(handle, 0) }

func (d *driver) openOutput(handle *plugpb.Handle, create int) (*output, error) {
	session := string(handle.GetSession())
	if err := fleet.ValidateName(session); err != nil {
		return nil, err
	}
	o := &output{progressPath: filepath.Join(d.progressDir, session), dataDir: d.node.dir(), session: session, log: d.log}
	file, err := os.OpenFile(o.progressPath, os.O_RDONLY|create, 0o600)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if o.pipes, err = openPipes(handle.GetTask()); err != nil {
		return nil, errors.Join(err, os.Remove(o.progressPath))
	}
	return o, nil
}

// keepRelaying returns when all the output has reached Nomad. It starts a relay whenever there is none.
func (o *output) keepRelaying(ctx context.Context) {
	_ = lease.Retry(ctx, o.log, "relay the output of session "+o.session, func(context.Context) error { // It fails only with ctx.
		relay, err := o.takeOver()
		if relay == nil {
			return err
		}
		return relay.Wait()
	})
}

// takeOver waits for any relay of an earlier plugin, and starts one if that has left work to do.
func (o *output) takeOver() (*exec.Cmd, error) {
	file, err := os.OpenFile(o.progressPath, os.O_RDWR, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer file.Close()
	if err := unix.Flock(int(file.Fd()), unix.LOCK_EX); err != nil {
		return nil, os.NewSyscallError("flock", err)
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if at, err := loadProgress(file); err != nil || at.Finished || removed(file) {
		return nil, err
	}
	// By this path it is the plugin's own program, even after an upgrade has replaced the file.
	relay := exec.Command("/proc/self/exe", relayCommand, o.dataDir, o.session)
	relay.Args[0] = filepath.Base(os.Args[0])
	relay.Stdout, relay.Stderr, relay.ExtraFiles = o.pipes[0], o.pipes[1], []*os.File{file}
	relay.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := relay.Start(); err != nil {
		return nil, err
	}
	return relay, nil
}

// end also ends a relay that is still at work.
func (o *output) end() {
	o.mu.Lock()
	defer o.mu.Unlock()
	if err := os.Remove(o.progressPath); err != nil && !errors.Is(err, fs.ErrNotExist) {
		o.log.Warn().Err(err).Msg("cannot end a relay")
	}
	o.pipes.close()
}

// pipes are a task's standard output and error.
type pipes [2]*os.File

func openPipes(task *plugpb.Task) (p pipes, err error) {
	for i, path := range []string{task.GetStdoutPath(), task.GetStderrPath()} {
		if p[i], err = openPipe(task.GetAllocDir(), path); err != nil {
			p.close()
			return pipes{}, err
		}
	}
	return p, nil
}

// openPipe opens for reading too, so that output waits in the FIFO while Nomad has no reader on it.
// The group's other tasks can write to its directory, so it takes nothing but a FIFO of the allocation.
func openPipe(allocDir, path string) (*os.File, error) {
	if path == os.DevNull {
		return os.OpenFile(path, os.O_WRONLY, 0)
	}
	alloc, err := os.OpenRoot(allocDir)
	if err != nil {
		return nil, err
	}
	defer alloc.Close()
	name, err := filepath.Rel(allocDir, path)
	if err != nil {
		return nil, err
	}
	file, err := alloc.OpenFile(name, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	if info, err := file.Stat(); err != nil || info.Mode().Type() != fs.ModeNamedPipe {
		return nil, errors.Join(fmt.Errorf("%s is not the FIFO that Nomad made", path), err, file.Close())
	}
	return file, nil
}

func (p pipes) close() {
	for _, file := range p {
		_ = file.Close() // The plugin writes nothing to them.
	}
}
