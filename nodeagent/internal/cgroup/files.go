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
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(pause):
		}
	}
}

func read(dir, file string) (string, error) {
	data, err := os.ReadFile(filepath.Join(dir, file))
	return strings.TrimSpace(string(data)), vanished(err)
}

func write(dir, file, value string) error {
	f, err := os.OpenFile(filepath.Join(dir, file), os.O_WRONLY, 0)
	if err != nil {
		return vanished(err)
	}
	defer f.Close()
	_, err = f.WriteString(value + "\n")
	return vanished(err)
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
