package cgroup

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// A freeze or a kill mostly takes well under a millisecond, so polling starts fast.
const (
	firstPoll   = 100 * time.Microsecond
	slowestPoll = 20 * time.Millisecond
)

// poll calls done at least once, and then until it reports true, fails, or ctx ends.
func poll(ctx context.Context, done func() (bool, error)) error {
	for pause := firstPoll; ; pause = min(2*pause, slowestPoll) {
		if ok, err := done(); ok || err != nil {
			return err
		}
		if pause < time.Millisecond && ctx.Err() == nil {
			// In an idle process, Go's own timers round up to a millisecond.
			_ = unix.Nanosleep(new(unix.NsecToTimespec(pause.Nanoseconds())), nil)
			continue
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(pause):
		}
	}
}

// withFile does without an os.File, whose set-up costs more than a freeze does.
func withFile(op, dir, file string, flags int, use func(fd int) error) error {
	path := filepath.Join(dir, file)
	for {
		fd, err := unix.Open(path, flags|unix.O_CLOEXEC, 0)
		if err == nil {
			err = use(fd)
			_ = unix.Close(fd)
		}
		if err == nil {
			return nil
		}
		if !errors.Is(err, unix.EINTR) {
			return vanished(&fs.PathError{Op: op, Path: path, Err: err})
		}
	}
}

func read(dir, file string) (string, error) {
	var text strings.Builder
	err := withFile("read", dir, file, unix.O_RDONLY, func(fd int) error {
		var chunk [512]byte
		for text.Reset(); ; {
			n, err := unix.Read(fd, chunk[:])
			if n <= 0 {
				return err
			}
			text.Write(chunk[:n])
		}
	})
	return strings.TrimSpace(text.String()), err
}

func write(dir, file, value string) error {
	return withFile("write", dir, file, unix.O_WRONLY, func(fd int) error {
		_, err := unix.Write(fd, []byte(value+"\n"))
		return err
	})
}

// vanished translates the kernel's answer for a cgroup that was removed while its file was open.
func vanished(err error) error {
	if errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("%w: %w", err, fs.ErrNotExist)
	}
	return err
}

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// readCounter reads one entry of a file made of "key number" lines.
func readCounter(dir, file, key string) (int64, error) {
	text, err := read(dir, file)
	if err != nil {
		return 0, err
	}
	for line := range strings.SplitSeq(text, "\n") {
		if number, ok := strings.CutPrefix(line, key+" "); ok {
			return strconv.ParseInt(number, 10, 64)
		}
	}
	return 0, fmt.Errorf("%s has no %s", filepath.Join(dir, file), key)
}

// readIDs reads a list of process or thread ids.
func readIDs(dir, file string) ([]int, error) {
	text, err := read(dir, file)
	if err != nil {
		return nil, err
	}
	var ids []int
	for field := range strings.FieldsSeq(text) {
		id, err := strconv.Atoi(field)
		if err != nil {
			return nil, err
		}
		// A member of another pid namespace shows as 0, which system calls take to mean the caller.
		if id > 0 {
			ids = append(ids, id)
		}
	}
	return ids, nil
}

func subdirs(dir string) ([]string, error) {
	entries, err := os.ReadDir(dir)
	var names []string
	for _, entry := range entries {
		if entry.IsDir() {
			names = append(names, entry.Name())
		}
	}
	return names, vanished(err)
}

// subtree returns a cgroup and all below it, each before its children.
func subtree(dir string) ([]string, error) {
	names, err := subdirs(dir)
	if err != nil {
		return nil, err
	}
	dirs := []string{dir}
	for _, name := range names {
		below, err := subtree(filepath.Join(dir, name))
		if ignoreMissing(err) != nil {
			return nil, err
		}
		dirs = append(dirs, below...)
	}
	return dirs, nil
}

func removeDir(dir string) error {
	if err := unix.Rmdir(dir); ignoreMissing(vanished(err)) != nil {
		return &fs.PathError{Op: "rmdir", Path: dir, Err: err}
	}
	return nil
}
