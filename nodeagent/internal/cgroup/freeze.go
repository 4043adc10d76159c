package cgroup

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Freeze stops the processes of the freezable child, and returns when every user thread has
// stopped. If ctx ends first, even before the call, the freeze stays under way.
func (g *Group) Freeze(ctx context.Context) error {
	return g.do("freeze", func() error { return g.tree.freeze(ctx, g.child(freezer)) })
}

// BeginFreeze is Freeze without the wait.
func (g *Group) BeginFreeze() error {
	return g.do("freeze", func() error { return write(g.child(freezer), g.tree.freezerFile(), g.tree.frozenState()) })
}

// Thaw lets the group run again.
func (g *Group) Thaw() error {
	return g.do("thaw", func() error {
		// A Kill that was interrupted leaves the group itself frozen, and that holds the child too.
		if err := g.tree.thaw(g.dir(freezer)); err != nil {
			return err
		}
		return g.tree.thaw(g.child(freezer))
	})
}

// Frozen reports whether a freeze is in force or under way.
func (g *Group) Frozen() (frozen bool, err error) {
	err = g.do("read the state of", func() error {
		state, err := read(g.child(freezer), g.tree.freezerFile())
		frozen = err == nil && state != g.tree.thawedState()
		return err
	})
	return frozen, err
}

func (l layout) freezerFile() string { return l.pick("freezer.state", "cgroup.freeze") }
func (l layout) frozenState() string { return l.pick("FROZEN", "1") }
func (l layout) thawedState() string { return l.pick("THAWED", "0") }

func (l layout) thaw(dir string) error { return write(dir, l.freezerFile(), l.thawedState()) }

func (l layout) freeze(ctx context.Context, dir string) error {
	return poll(ctx, func() (bool, error) {
		// Asking again makes v1 retry the threads that it missed.
		if err := write(dir, l.freezerFile(), l.frozenState()); err != nil {
			return false, err
		}
		if !l.unified {
			state, err := read(dir, l.freezerFile())
			return state == l.frozenState(), err
		}
		if frozen, err := readCounter(dir, "cgroup.events", "frozen"); frozen == 1 || err != nil {
			return frozen == 1, err
		}
		// KVM and vhost put kernel threads in the VMM's cgroup. They never freeze, and on some
		// kernels that keeps the flag down for ever.
		return userThreadsStopped(dir)
	})
}

// userThreadsStopped is meaningful only once a v2 freeze has been requested. The request wakes
// every sleeping thread, and the only interruptible sleep left to it is the freezer's.
func userThreadsStopped(dir string) (bool, error) {
	dirs, err := subtree(dir)
	if err != nil {
		return false, err
	}
	for _, dir := range dirs {
		threads, err := readIDs(dir, "cgroup.threads")
		if err != nil {
			return false, err
		}
		if resting, err := allResting(threads); !resting || err != nil {
			return false, err
		}
	}
	return true, nil
}

// Resting reports whether every user thread of the group is in an interruptible sleep, or stopped.
func (g *Group) Resting() (resting bool, err error) {
	err = g.do("read the threads of", func() error {
		threads, err := g.threads()
		if err == nil {
			resting, err = allResting(threads)
		}
		return err
	})
	return resting, err
}

func allResting(threads []int) (bool, error) {
	for _, tid := range threads {
		stat, err := os.ReadFile(fmt.Sprintf("/proc/%[1]d/task/%[1]d/stat", tid))
		if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH) {
			continue
		}
		if err != nil {
			return false, err
		}
		if active, err := isActiveUserThread(string(stat)); active || err != nil {
			return false, err
		}
	}
	return true, nil
}

// isActiveUserThread reads a line in the format of proc_pid_stat(5).
func isActiveUserThread(stat string) (bool, error) {
	const (
		stateField, flagsField = 0, 6
		kernelThread           = 0x00200000 // PF_KTHREAD
		restingStates          = "STtZX"
	)
	// A thread chooses its own name, which may hold spaces and parentheses.
	fields := strings.Fields(stat[strings.LastIndexByte(stat, ')')+1:])
	if len(fields) <= flagsField {
		return false, fmt.Errorf("unexpected thread status %q", stat)
	}
	flags, err := strconv.ParseUint(fields[flagsField], 10, 64)
	if err != nil {
		return false, err
	}
	return flags&kernelThread == 0 && !strings.Contains(restingStates, fields[stateField]), nil
}
