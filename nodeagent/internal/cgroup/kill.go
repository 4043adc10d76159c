package cgroup

import (
	"context"
	"errors"
	"os"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// killFreezeTimeout keeps a thread that is stuck in the kernel from shielding the others.
	killFreezeTimeout = time.Second
	// maxKillRounds bounds the chase after processes that fork outside the freezer.
	maxKillRounds = 100
)

// Kill sends SIGKILL to every process in the group. One that is frozen runs no further instruction
// of its own, and a frozen group stays so. Kill does not wait, and on v1 a new freeze can delay the deaths; Destroy sees them through.
func (g *Group) Kill() error {
	return g.do("kill", func() error { return g.kill(context.Background()) })
}

// Destroy kills the group's processes, waits until they are gone, and removes the group, in
// whatever state it is. A group that does not exist is no error.
func (g *Group) Destroy(ctx context.Context) error {
	return g.do("destroy", func() error {
		return ignoreMissing(poll(ctx, func() (bool, error) {
			// Every round kills anew: the watchdog may have frozen the dying, or a process joined.
			// A group that is gone from v2 may be left in a hierarchy that only a runtime uses.
			if err := g.kill(ctx); ignoreMissing(err) != nil {
				return false, err
			}
			return g.removeIfEmpty()
		}))
	})
}

func (g *Group) removeIfEmpty() (removed bool, err error) {
	if left, err := g.processes(); len(left) > 0 || err != nil {
		return false, err
	}
	dirs, err := g.dirs()
	if err != nil {
		return false, err
	}
	// An exiting process leaves the list shortly before it lets go of the cgroup.
	if err = removeDirs(dirs); errors.Is(err, unix.EBUSY) {
		return false, nil
	}
	return err == nil, err
}

func (g *Group) kill(ctx context.Context) error {
	if g.tree.unified {
		return write(g.dir(freezer), "cgroup.kill", "1")
	}
	// The freeze only stops forking while the signals go out. They must go out without it too, as
	// when a half-made group has no freezer.
	ctx, cancel := context.WithTimeout(ctx, killFreezeTimeout)
	defer cancel()
	_ = g.tree.freeze(ctx, g.dir(freezer))

	killed := map[int]bool{}
	if err := g.signalAll(killed); err != nil {
		return err
	}
	if err := g.tree.thaw(g.dir(freezer)); err != nil {
		return ignoreMissing(err)
	}
	return ignoreMissing(g.releaseDying(killed))
}

// releaseDying takes killed processes out of v1's freezer, in which they cannot die. Thawing the
// group would do too, but would let run whatever joins it, on cores that may be another's by now.
func (g *Group) releaseDying(killed map[int]bool) error {
	dirs, err := subtree(g.dir(freezer))
	if err != nil {
		return err
	}
	for _, dir := range dirs {
		if state, _ := read(dir, g.tree.freezerFile()); state == g.tree.thawedState() {
			continue
		}
		dying, err := readIDs(dir, "cgroup.procs")
		if ignoreMissing(err) != nil {
			return err
		}
		for _, pid := range dying {
			if !killed[pid] {
				continue
			}
			// The kernel refuses to move some of its own threads, which do not freeze either.
			err := write(g.tree.mounts[freezer], "cgroup.procs", strconv.Itoa(pid))
			if err != nil && !errors.Is(err, unix.ESRCH) && !errors.Is(err, unix.EINVAL) {
				return err
			}
		}
	}
	return nil
}

// signalAll returns once every process in the group has a SIGKILL pending, and notes each.
func (g *Group) signalAll(signalled map[int]bool) error {
	for range maxKillRounds {
		fresh, err := g.processes()
		if err != nil {
			return err
		}
		fresh = slices.DeleteFunc(fresh, func(pid int) bool { return signalled[pid] })
		if len(fresh) == 0 {
			return nil
		}
		if err := g.signal(fresh); err != nil {
			return err
		}
		for _, pid := range fresh {
			signalled[pid] = true
		}
	}
	return errors.New("new processes keep appearing")
}

// signal kills those of the candidates that are members. A listed process may exit and a stranger
// get its id, so each is first pinned by a pidfd and only then checked against the list.
func (g *Group) signal(candidates []int) error {
	var pinned []*os.Process
	defer func() {
		for _, process := range pinned {
			_ = process.Release()
		}
	}()
	for _, pid := range candidates {
		process, err := os.FindProcess(pid)
		if err != nil {
			return err
		}
		pinned = append(pinned, process)
	}
	members, err := g.processes()
	if err != nil {
		return err
	}
	var failures []error
	for _, process := range pinned {
		if _, member := slices.BinarySearch(members, process.Pid); !member {
			continue
		}
		if err := process.Kill(); !errors.Is(err, os.ErrProcessDone) {
			failures = append(failures, err)
		}
	}
	return errors.Join(failures...)
}
