package cgroup

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

const roleVariable = "CGROUP_TEST_ROLE"

func TestMain(m *testing.M) {
	if role := os.Getenv(roleVariable); role != "" {
		play(role)
		return
	}
	os.Exit(m.Run())
}

// play is a workload. It starts on the first byte of its input, and ends with that input at the latest.
func play(role string) {
	_, _ = os.Stdin.Read(make([]byte, 1))
	switch role {
	case "count":
		counter, err := mapCounter(os.NewFile(3, "counter"))
		if err != nil {
			panic(err)
		}
		go func() {
			for {
				counter.Add(1)
			}
		}()
	case "allocate":
		memory, err := unix.Mmap(-1, 0, 128<<20, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
		if err != nil {
			panic(err)
		}
		for i := 0; i < len(memory); i += os.Getpagesize() {
			memory[i] = 1
		}
		runtime.KeepAlive(memory)
		return
	}
	_, _ = io.Copy(io.Discard, os.Stdin)
}

func mapCounter(file *os.File) (*atomic.Uint64, error) {
	shared, err := unix.Mmap(int(file.Fd()), 0, 8, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, err
	}
	return (*atomic.Uint64)(unsafe.Pointer(&shared[0])), nil
}

type workload struct {
	cmd   *exec.Cmd
	pid   int
	count *atomic.Uint64 // shared with the process, so that not one of its steps goes unseen
}

func start(t *testing.T, g *Group, role string) *workload {
	t.Helper()
	path := filepath.Join(t.TempDir(), "counter")
	must(t, os.WriteFile(path, make([]byte, 8), 0o600))
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	must(t, err)
	defer file.Close()
	count, err := mapCounter(file)
	must(t, err)

	cmd := exec.Command(os.Args[0])
	cmd.Env = append(os.Environ(), roleVariable+"="+role)
	cmd.ExtraFiles = []*os.File{file}
	w := launch(t, g, cmd)
	w.count = count
	return w
}

// launch puts a command in the group, and then writes the line that it waits for.
func launch(t *testing.T, g *Group, cmd *exec.Cmd) *workload {
	t.Helper()
	input, err := cmd.StdinPipe()
	must(t, err)
	must(t, cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		if err := g.Destroy(context.Background()); err != nil {
			t.Error(err)
		}
		_ = cmd.Wait()
	})
	must(t, g.Add(cmd.Process.Pid))
	_, err = input.Write([]byte("\n"))
	must(t, err)
	return &workload{cmd: cmd, pid: cmd.Process.Pid}
}

// progress waits until the workload has been seen to run.
func (w *workload) progress(t *testing.T) {
	t.Helper()
	before := w.count.Load()
	testkit.Eventually(t, func() error {
		if w.count.Load() == before {
			return errors.New("the workload is not running")
		}
		return nil
	})
}

func (w *workload) awaitKilled(t *testing.T) {
	t.Helper()
	_ = w.cmd.Wait()
	if status := w.cmd.ProcessState.Sys().(syscall.WaitStatus); status.Signal() != unix.SIGKILL {
		t.Fatalf("the workload ended with %v, want SIGKILL", w.cmd.ProcessState)
	}
}

// letOthersRun gives a process that should be stopped the chance to show that it is not, by waiting
// until a like one in another group has used some CPU time.
func letOthersRun(t *testing.T, tree *Tree) {
	t.Helper()
	witness := makeGroup(t, tree, "witness")
	start(t, witness, "count").progress(t)
	before, err := witness.CPUTime()
	must(t, err)
	testkit.Eventually(t, func() error {
		if used, err := witness.CPUTime(); used < before+30*time.Millisecond {
			return errors.Join(fmt.Errorf("the witness has used %s", used-before), err)
		}
		return nil
	})
	must(t, witness.Destroy(t.Context()))
}

func openTree(t *testing.T) *Tree {
	t.Helper()
	testkit.NeedRoot(t)
	tree, err := Open("bulkhead-test-" + rand.Text())
	must(t, err)
	t.Cleanup(func() { clearTree(t, tree) })
	return tree
}

func clearTree(t *testing.T, tree *Tree) {
	ids, err := tree.List()
	for _, id := range ids {
		err = errors.Join(err, tree.Group(id).Destroy(context.Background()))
	}
	must(t, errors.Join(err, tree.Remove()))
}

// eachVersion runs a test that needs no controller on the host's own cgroups, and, on a hybrid
// host, again on its bare v2 mount.
func eachVersion(t *testing.T, test func(*testing.T, *Tree)) {
	tree := openTree(t)
	t.Run(tree.pick("v1", "v2"), func(t *testing.T) { test(t, tree) })
	if !tree.unified {
		t.Run("v2", func(t *testing.T) { test(t, openV2(t)) })
	}
}

// openV2 returns a tree on v2, which on a hybrid host has no controllers.
func openV2(t *testing.T) *Tree {
	t.Helper()
	tree := openTree(t)
	if tree.unified {
		return tree
	}
	mountinfo, err := os.ReadFile("/proc/self/mountinfo")
	must(t, err)
	_, mount := parseMounts(string(mountinfo))
	if mount == "" {
		testkit.Missing(t, "a cgroup v2 mount")
	}
	bare := &Tree{layout: unifiedLayout(mount), name: tree.name}
	must(t, os.Mkdir(bare.dir(freezer), 0o755))
	t.Cleanup(func() { clearTree(t, bare) })
	return bare
}

// makeGroup makes a group without limits.
func makeGroup(t *testing.T, tree *Tree, id string) *Group {
	t.Helper()
	if !tree.unified {
		return create(t, tree, id, Limits{CPUs: allowedCPUs(t, 1)})
	}
	g := tree.Group(id)
	must(t, g.makeDirs())
	return g
}

func create(t *testing.T, tree *Tree, id string, l Limits) *Group {
	t.Helper()
	g, err := tree.Create(id, l)
	must(t, err)
	return g
}

func allowedCPUs(t *testing.T, atLeast int) []int {
	t.Helper()
	all, err := host.AllowedCPUs()
	must(t, err)
	if len(all) < atLeast {
		testkit.Missing(t, "%d CPUs", atLeast)
	}
	return all
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got error %v, want one with %q", err, text)
	}
}

func wantGroups(t *testing.T, tree *Tree, want ...string) {
	t.Helper()
	got, err := tree.List()
	must(t, err)
	if fmt.Sprint(got) != fmt.Sprint(want) {
		t.Errorf("the tree has groups %v, want %v", got, want)
	}
}
