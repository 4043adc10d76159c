package watchdog

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/cgroup"
)

const socketVariable, treeVariable = "WATCHDOG_TEST_SOCKET", "WATCHDOG_TEST_TREE"

func TestMain(m *testing.M) {
	if socket := os.Getenv(socketVariable); socket != "" {
		fmt.Println(Run(context.Background(), Config{Socket: socket, Tree: os.Getenv(treeVariable), Log: zerolog.Nop()}))
		os.Exit(1)
	}
	os.Exit(m.Run())
}

// node is a real cgroup tree, and the agent's side of its watchdog.
type node struct {
	config Config
	tree   *cgroup.Tree
	client *Client
}

func newNode(t *testing.T) *node {
	testkit.NeedRoot(t)
	n := &node{config: Config{Socket: socketPath(t), Tree: "bulkhead-test-" + rand.Text(), Log: zerolog.Nop()}}
	var err error
	n.tree, err = cgroup.Open(n.config.Tree)
	must(t, err)
	t.Cleanup(func() { must(t, n.tree.Remove()) })
	n.client = newClient(t, n.config.Socket)
	return n
}

// socketPath avoids t.TempDir, whose names can be too long for a socket.
func socketPath(t *testing.T) string {
	dir, err := os.MkdirTemp("", "watchdog")
	must(t, err)
	t.Cleanup(func() { must(t, os.RemoveAll(dir)) })
	return filepath.Join(dir, "run", "watchdog.sock")
}

func newClient(t *testing.T, socket string) *Client {
	client := NewClient(socket)
	t.Cleanup(func() { must(t, client.Close()) })
	return client
}

// background runs a watchdog until the test ends or stop is called.
func background(t *testing.T, run func(context.Context) error) (stop func() error) {
	ctx, cancel := context.WithCancel(context.Background())
	result := make(chan error, 1)
	go func() { result <- run(ctx) }()
	stop = sync.OnceValue(func() error {
		cancel()
		return <-result
	})
	t.Cleanup(func() { _ = stop() })
	return stop
}

func (n *node) guard(t *testing.T) (stop func() error) {
	return background(t, func(ctx context.Context) error { return Run(ctx, n.config) })
}

// lease waits for the watchdog to be up.
func (n *node) lease(t *testing.T, length time.Duration) (until time.Duration) {
	t.Helper()
	testkit.Eventually(t, func() error {
		until = host.Uptime() + length
		return n.client.Extend(t.Context(), until)
	})
	return until
}

// startVM puts a busy process in a new group.
func (n *node) startVM(t *testing.T, id string) *cgroup.Group {
	cpus, err := host.AllowedCPUs()
	must(t, err)
	group, err := n.tree.Create(id, cgroup.Limits{CPUs: cpus})
	must(t, err)
	cmd := exec.Command("sh", "-c", "while :; do :; done")
	t.Cleanup(func() {
		must(t, group.Destroy(context.Background()))
		_ = cmd.Wait()
	})
	must(t, testkit.StartChild(cmd))
	must(t, group.Add(cmd.Process.Pid))
	return group
}

func isFrozen(t *testing.T, group *cgroup.Group) bool {
	t.Helper()
	frozen, err := group.Frozen()
	must(t, err)
	return frozen
}

func awaitFrozen(t *testing.T, groups ...*cgroup.Group) {
	t.Helper()
	for _, group := range groups {
		testkit.Eventually(t, func() error {
			if !isFrozen(t, group) {
				return fmt.Errorf("%s is not frozen", group)
			}
			return nil
		})
	}
}

// wantRunning waits until the group has run for longer than two sweeps take to come round.
func wantRunning(t *testing.T, group *cgroup.Group) {
	t.Helper()
	before := cpuTime(t, group)
	testkit.Eventually(t, func() error {
		if isFrozen(t, group) {
			t.Fatalf("%s is frozen", group)
		}
		if used := cpuTime(t, group) - before; used <= 2*sweepEvery {
			return fmt.Errorf("%s has run for %s", group, used)
		}
		return nil
	})
}

func cpuTime(t *testing.T, group *cgroup.Group) time.Duration {
	t.Helper()
	used, err := group.CPUTime()
	must(t, err)
	return used
}

func TestKeepsFreezingWithoutALease(t *testing.T) {
	n := newNode(t)
	first := n.startVM(t, "first")
	n.guard(t)
	awaitFrozen(t, first)
	must(t, first.Thaw())
	awaitFrozen(t, first, n.startVM(t, "second"))
	must(t, first.Destroy(t.Context()))
}

func TestLeaseSparesButNeverThaws(t *testing.T) {
	n := newNode(t)
	resumed, held := n.startVM(t, "resumed"), n.startVM(t, "held")
	n.guard(t)
	awaitFrozen(t, resumed, held)
	must(t, held.Freeze(t.Context()))

	n.lease(t, maxExtension)
	must(t, resumed.Thaw())
	wantRunning(t, resumed)
	before := cpuTime(t, held)
	wantRunning(t, resumed)
	if after := cpuTime(t, held); !isFrozen(t, held) || after != before {
		t.Errorf("the held VM's CPU time went from %s to %s", before, after)
	}
}

func TestFreezesWhenTheLeaseEnds(t *testing.T) {
	for name, fail := range map[string]func(*Client) error{
		"hung agent": func(*Client) error { return nil },
		"dead agent": (*Client).Close,
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t)
			n.guard(t)
			n.lease(t, maxExtension)
			vm := n.startVM(t, "a")
			until := n.lease(t, 4*sweepEvery)
			must(t, fail(n.client))
			awaitFrozen(t, vm)
			if early := until - host.Uptime(); early > 0 {
				t.Errorf("frozen %s before the lease ended", early)
			}
		})
	}
}

func TestStoppingFreezesEverything(t *testing.T) {
	n := newNode(t)
	stop := n.guard(t)
	n.lease(t, maxExtension)
	vm := n.startVM(t, "a")
	must(t, stop())
	if !isFrozen(t, vm) {
		t.Error("the VM runs on unguarded")
	}
	if left, err := os.ReadDir(filepath.Dir(n.config.Socket)); len(left) > 0 || err != nil {
		t.Errorf("left behind %v (%v)", left, err)
	}
	wantError(t, n.client.Extend(t.Context(), host.Uptime()), "`bulkhead node watchdog`")
}

func TestTakesOverOnlyFromADeadWatchdog(t *testing.T) {
	n := newNode(t)
	first := exec.Command(os.Args[0])
	first.Env = append(os.Environ(), socketVariable+"="+n.config.Socket, treeVariable+"="+n.config.Tree)
	must(t, first.Start())
	kill := func() { _, _ = first.Process.Kill(), first.Wait() }
	t.Cleanup(kill)
	n.lease(t, maxExtension)
	vm := n.startVM(t, "a")

	wantError(t, Run(t.Context(), n.config), "another watchdog is running")
	must(t, newClient(t, n.config.Socket).Extend(t.Context(), host.Uptime()+maxExtension))
	wantRunning(t, vm)

	kill()
	n.guard(t)
	awaitFrozen(t, vm)
	// The first call after the restart finds its old connection dead, and must still succeed.
	must(t, n.client.Extend(t.Context(), host.Uptime()+maxExtension))
}

func TestRefusesUnsafeSockets(t *testing.T) {
	open, occupied := socketPath(t), socketPath(t)
	must(t, errors.Join(os.Mkdir(filepath.Dir(open), 0o700), os.Chmod(filepath.Dir(open), 0o777)))
	must(t, errors.Join(os.Mkdir(filepath.Dir(occupied), 0o700), os.WriteFile(occupied, []byte("keep"), 0o600)))
	for path, want := range map[string]string{
		"":                                 "1 to 107 bytes",
		occupied + strings.Repeat("x", 99): "1 to 107 bytes",
		open:                               "other users can write",
		occupied:                           "not a socket",
	} {
		wantError(t, Run(t.Context(), Config{Socket: path, Tree: "unused"}), want)
	}
	if text, err := os.ReadFile(occupied); string(text) != "keep" {
		t.Errorf("the file in the way now holds %q (%v)", text, err)
	}
}

func TestFailedStartLeavesNoSocket(t *testing.T) {
	socket := socketPath(t)
	wantError(t, Run(t.Context(), Config{Socket: socket}), "not a valid name")
	if _, err := os.Lstat(socket); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the socket remains: %v", err)
	}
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
