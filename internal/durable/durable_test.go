package durable_test

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-fleet/bulkhead/internal/durable"
)

// holdVariable makes the test binary a process that locks a directory until its input ends.
const holdVariable = "DURABLE_TEST_HOLD"

func TestMain(m *testing.M) {
	dir := os.Getenv(holdVariable)
	if dir == "" {
		os.Exit(m.Run())
	}
	_, err := durable.LockDir(dir)
	runtime.GC()
	fmt.Println(err)
	_, _ = io.Copy(io.Discard, os.Stdin)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantEntries(t *testing.T, dir string, want int) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	must(t, err)
	if len(entries) != want {
		t.Errorf("the directory has %v, want %d entries", entries, want)
	}
}

func wantMode(t *testing.T, path string, want os.FileMode) {
	t.Helper()
	info, err := os.Stat(path)
	must(t, err)
	if got := info.Mode().Perm(); got != want {
		t.Errorf("%s has mode %o, want %o", path, got, want)
	}
}

func TestWriteFileReplacesContentAndMode(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "state")
	must(t, durable.WriteFile(path, []byte("the longer one"), 0o666))
	wantMode(t, path, 0o666)
	must(t, durable.WriteFile(path, []byte("short"), 0o600))
	wantMode(t, path, 0o600)
	if got, _ := os.ReadFile(path); string(got) != "short" {
		t.Errorf("got %q", got)
	}
	wantEntries(t, dir, 1)
}

func TestReadersSeeOnlyWholeFiles(t *testing.T) {
	path := filepath.Join(t.TempDir(), "state")
	version := func(n byte) []byte { return bytes.Repeat([]byte{n}, 64<<10) }
	must(t, durable.WriteFile(path, version(0), 0o600))

	var writers errgroup.Group
	var finished atomic.Int32
	const count = 16
	for n := range byte(count) {
		writers.Go(func() error {
			defer finished.Add(1)
			return durable.WriteFile(path, version(n), 0o600)
		})
	}
	for finished.Load() < count && !t.Failed() {
		if got, err := os.ReadFile(path); len(got) == 0 || !bytes.Equal(got, version(got[0])) {
			t.Errorf("read a torn file of %d bytes (%v)", len(got), err)
		}
	}
	must(t, writers.Wait())
}

func TestFailedWriteLeavesNothingBehind(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "taken")
	must(t, os.Mkdir(path, 0o700))
	if err := durable.WriteFile(path, nil, 0o600); err == nil {
		t.Error("replaced a directory")
	}
	wantEntries(t, dir, 1)
}

func TestCreateFileNeverReplaces(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "key")
	must(t, durable.CreateFile(path, []byte("first"), 0o600))
	if err := durable.CreateFile(path, []byte("second"), 0o600); !errors.Is(err, fs.ErrExist) {
		t.Errorf("got %v, want fs.ErrExist", err)
	}
	if got, _ := os.ReadFile(path); string(got) != "first" {
		t.Errorf("got %q", got)
	}
	wantEntries(t, dir, 1)
}

func TestRemoveIsIdempotent(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "state")
	must(t, durable.WriteFile(path, nil, 0o600))
	if err := durable.Remove(dir); err == nil {
		t.Error("removed a directory that is not empty")
	}
	must(t, durable.Remove(path))
	wantEntries(t, dir, 0)
	must(t, durable.Remove(path))
	must(t, durable.Remove(filepath.Join(dir, "no", "such", "parent")))
}

func TestUnlockFreesOnlyItsOwnLock(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "new", "data")
	first, err := durable.LockDir(dir)
	must(t, err)
	wantMode(t, dir, 0o700)
	first()

	second, err := durable.LockDir(dir)
	must(t, err)
	defer second()
	first()
	if _, err := durable.LockDir(dir); !errors.Is(err, durable.ErrLocked) {
		t.Errorf("got %v, want ErrLocked", err)
	}
}

func TestLockLastsUntilItsProcessIsKilled(t *testing.T) {
	dir := t.TempDir()
	holder := startHolder(t, dir)
	if _, err := durable.LockDir(dir); !errors.Is(err, durable.ErrLocked) {
		t.Fatalf("got %v, want ErrLocked", err)
	}
	must(t, holder.Process.Kill())
	_ = holder.Wait()
	unlock, err := durable.LockDir(dir)
	must(t, err)
	unlock()
}

func TestChildrenDoNotInheritTheLock(t *testing.T) {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	must(t, err)
	unlock, err := durable.LockDir(dir)
	must(t, err)
	defer unlock()

	child := startHolder(t, t.TempDir())
	descriptors, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", child.Process.Pid))
	if len(descriptors) == 0 {
		t.Fatal("cannot list the child's descriptors")
	}
	for _, descriptor := range descriptors {
		if target, _ := os.Readlink(descriptor); target == dir {
			t.Errorf("the child has the lock as %s", descriptor)
		}
	}
}

func startHolder(t *testing.T, dir string) *exec.Cmd {
	t.Helper()
	holder := exec.CommandContext(t.Context(), os.Args[0])
	holder.Env = append(os.Environ(), holdVariable+"="+dir)
	_, err := holder.StdinPipe()
	must(t, err)
	stdout, err := holder.StdoutPipe()
	must(t, err)
	must(t, holder.Start())
	t.Cleanup(func() { _ = holder.Wait() })
	if line, _ := bufio.NewReader(stdout).ReadString('\n'); line != "<nil>\n" {
		t.Fatalf("the holder says %q", line)
	}
	return holder
}
