package local

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// The fence is an empty file, so it works when every file system is full. The agent notes its time
// before it reads the holds, and thaws only while it has a lock on the file and that time is unchanged.
// Place sets the time once the hold can be read, and then waits until there is no lock. So a thaw
// either knows of the hold, or is over before Place returns.
//
// The lock is a POSIX one, because the kernel names its holder and no child inherits it.

const (
	// thawPatience is how long an agent may hold the lock. A thaw takes about a millisecond.
	thawPatience = 3 * time.Second
	thawPoll     = 2 * time.Millisecond
)

// ErrStale means that a hold may have been placed since the view was read.
var ErrStale = errors.New("the local holds may have changed")

func (s Store) fence() string { return filepath.Join(s.RunDir, s.Name+".fence") }

// View is the agent's reading of the holds.
type View struct {
	Holds []Hold

	path  string
	fence fs.FileInfo
	err   error
}

// View reads the holds. It is for the agent alone.
func (s Store) View() View {
	view := View{path: s.fence()}
	if view.fence, view.err = os.Stat(view.path); errors.Is(view.err, fs.ErrNotExist) {
		if view.err = errors.Join(os.MkdirAll(s.RunDir, 0o700), os.WriteFile(view.path, nil, 0o600)); view.err == nil {
			view.fence, view.err = os.Stat(view.path)
		}
	}
	view.Holds = s.List()
	return view
}

// WhileCurrent calls thaw, unless it fails with ErrStale. It waits for no disk. Calls must not overlap,
// since a process has only one lock on a file.
func (v View) WhileCurrent(thaw func() error) error {
	if v.err != nil {
		return fmt.Errorf("cannot watch for local holds: %w", v.err)
	}
	file, err := os.Open(v.path)
	if errors.Is(err, fs.ErrNotExist) {
		return ErrStale
	} else if err != nil {
		return err
	}
	defer file.Close()
	if err := unix.FcntlFlock(file.Fd(), unix.F_SETLK, &unix.Flock_t{Type: unix.F_RDLCK}); err != nil {
		return fmt.Errorf("cannot lock %s: %w", v.path, err)
	}
	now, err := file.Stat()
	if err != nil {
		return err
	}
	if !os.SameFile(now, v.fence) || !now.ModTime().Equal(v.fence.ModTime()) {
		return ErrStale
	}
	return thaw()
}

// RemoveFence cleans up once no agent is running.
func (s Store) RemoveFence() { _ = os.Remove(s.fence()) }

// moveFence has nothing to do if there is none: an agent makes it before it reads the holds.
func (s Store) moveFence() error {
	if err := os.Chtimes(s.fence(), time.Time{}, time.Now()); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("cannot tell the node agent of the hold: %w", err)
	}
	return nil
}

// awaitThaw returns once no thaw is under way. An agent that was stopped in the middle of one would
// finish it whenever it woke, and only its death prevents that. Its VMs outlive it.
func (s Store) awaitThaw(ctx context.Context) (killed int, err error) {
	file, err := os.Open(s.fence())
	if errors.Is(err, fs.ErrNotExist) {
		return 0, nil
	} else if err != nil {
		return 0, err
	}
	defer file.Close()
	for began := time.Now(); ; {
		pid, locked, err := holderOf(file)
		if !locked || err != nil {
			return killed, err
		}
		if killed == 0 && time.Since(began) > thawPatience {
			if killed, err = killHolder(file, pid); err != nil {
				return 0, fmt.Errorf("the node agent is stuck in a thaw, and cannot be killed: %w", err)
			}
		}
		select {
		case <-time.After(thawPoll):
		case <-ctx.Done():
			return killed, fmt.Errorf("the node agent, process %d, is stuck in a thaw: %w", pid, ctx.Err())
		}
	}
}

func holderOf(file *os.File) (pid int, locked bool, err error) {
	lock := unix.Flock_t{Type: unix.F_WRLCK}
	if err := unix.FcntlFlock(file.Fd(), unix.F_GETLK, &lock); err != nil {
		return 0, false, fmt.Errorf("cannot read the lock on %s: %w", file.Name(), err)
	}
	return int(lock.Pid), lock.Type != unix.F_UNLCK, nil
}

// killHolder pins the process by a pidfd and then looks again, so that no stranger with a reused id dies.
func killHolder(file *os.File, pid int) (killed int, err error) {
	if pid <= 0 {
		return 0, errors.New("it is in another PID namespace")
	}
	process, err := os.FindProcess(pid)
	if err != nil {
		return 0, err
	}
	defer process.Release() //nolint:errcheck // it only closes the pidfd
	if again, locked, err := holderOf(file); !locked || again != pid || err != nil {
		return 0, err
	}
	if err := process.Kill(); err != nil && !errors.Is(err, os.ErrProcessDone) {
		return 0, err
	}
	return pid, nil
}
