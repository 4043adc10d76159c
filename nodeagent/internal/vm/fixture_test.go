package vm_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/cgroup"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/microvm"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm/vmtest"
)

// scratchRoot is on disk, which /tmp often is not.
var scratchRoot string

func TestMain(m *testing.M) {
	var err error
	if scratchRoot, err = os.MkdirTemp("/var/tmp", "bulkhead-vm-test-"); err != nil {
		panic(err)
	}
	defer os.RemoveAll(scratchRoot) //nolint:errcheck // the tests are over
	m.Run()
}

var buildGuest = sync.OnceValues(func() (string, error) { return testkit.BuildStatic(scratchRoot, "bulkhead-guest") })

// A node is a real Host with the real runtime, emulated. It is wiped when the test ends.
type node struct {
	*vm.Host
	t       *testing.T
	config  vm.Config
	runtime microvm.Config
	image   *vm.Image
}

func newNode(t *testing.T) *node {
	t.Helper()
	testkit.NeedRoot(t)
	if runtime.GOARCH != "amd64" {
		testkit.Missing(t, "an amd64 host")
	}
	testkit.NeedCommand(t, "qemu-system-x86_64")
	testkit.NeedCommand(t, "busybox")
	assets := testkit.RepoPath(t, "lib", "bulkhead")
	if _, err := os.Stat(filepath.Join(assets, "kernel")); err != nil {
		testkit.Missing(t, "the guest kernel; run `make setup`")
	}
	name := "bulkhead-test-" + vmtest.NewID()
	n := &node{t: t, config: vm.Config{Name: name, StateDir: filepath.Join(scratchRoot, name), RunDir: filepath.Join("/run", name)}}
	guest, err := buildGuest()
	check(t, err)
	n.runtime = microvm.Config{AssetDir: assets, GuestBinary: guest, StateDir: n.config.StateDir, Accel: "tcg"}
	t.Cleanup(func() {
		if n.Host != nil {
			check(t, n.Close())
		}
		check(t, vm.Wipe(context.Background(), n.config))
	})
	n.start(nil)
	n.image, err = n.Unpack(t.Context(), "acme", "builtin:busybox")
	check(t, err)
	return n
}

// start makes a new Host and runtime, as a restarted node agent does. wrap may alter the runtime.
func (n *node) start(wrap func(vm.Runtime) vm.Runtime) {
	n.t.Helper()
	if n.Host != nil {
		check(n.t, n.Close())
	}
	config := n.config
	var err error
	config.Runtime, err = microvm.New(n.t.Context(), n.runtime)
	check(n.t, err)
	if wrap != nil {
		config.Runtime = wrap(config.Runtime)
	}
	n.Host, err = vm.NewHost(config)
	check(n.t, err)
}

// spec describes the smallest VM, on the host's last CPU.
func (n *node) spec() vm.Spec {
	cpus := hostCPUs(n.t)
	return vm.Spec{ID: vmtest.NewID(), Image: n.image, VCPUs: 1, MemoryMiB: 128, DiskMiB: 32, CPUs: cpus[len(cpus)-1:]}
}

func (n *node) create(spec vm.Spec) *vm.VM {
	n.t.Helper()
	v, err := n.Create(spec)
	check(n.t, err)
	return v
}

func (n *node) boot(spec vm.Spec) *vm.VM {
	n.t.Helper()
	v := n.create(spec)
	vmtest.Boot(n.t, v, "")
	return v
}

func (n *node) group(id string) *cgroup.Group {
	n.t.Helper()
	tree, err := cgroup.Open(n.config.Name)
	check(n.t, err)
	return tree.Group(id)
}

// pid waits until the VM's cgroup holds its one process.
func (n *node) pid(id string) (pid int) {
	n.t.Helper()
	testkit.Eventually(n.t, func() error {
		pids, err := n.group(id).Pids()
		if err != nil || len(pids) != 1 {
			return fmt.Errorf("the cgroup holds %v (%w)", pids, err)
		}
		pid = pids[0]
		return nil
	})
	return pid
}

// checkGone looks for a VM's traces on the host itself, not only through the Host.
func (n *node) checkGone(id string, pids ...int) {
	n.t.Helper()
	patterns := []string{
		"/sys/fs/cgroup/" + n.config.Name + "/" + id,
		"/sys/fs/cgroup/*/" + n.config.Name + "/" + id,
		n.config.StateDir + "/*/" + id,
		n.config.RunDir + "/*/" + id,
	}
	for _, pid := range pids {
		patterns = append(patterns, "/proc/"+strconv.Itoa(pid))
	}
	for _, pattern := range patterns {
		if left, _ := filepath.Glob(pattern); len(left) > 0 {
			n.t.Errorf("left behind: %v", left)
		}
	}
	if strings.Contains(read(n.t, "/proc/self/mountinfo"), id) {
		n.t.Error("a mount is left behind")
	}
	if ids, err := n.List(); err != nil || strings.Contains(fmt.Sprint(ids), id) {
		n.t.Errorf("List = %v, %v; want it without %s", ids, err, id)
	}
}

// startFatal starts a script that may end the guest before it has replied.
func startFatal(t *testing.T, v *vm.VM, script string) {
	t.Helper()
	if _, err := v.Guest().Start(t.Context(), vmtest.Shell(script)); err != nil {
		t.Log(err)
	}
}

func wantOutput(t *testing.T, v *vm.VM, script, want string) {
	t.Helper()
	if got, code := vmtest.Run(t, v, script); got != want || code != 0 {
		t.Errorf("%s\n printed %q and exited %d, want %q and 0", script, got, code, want)
	}
}

// ended waits for the VM to end and returns why.
func ended(t *testing.T, v *vm.VM) error {
	t.Helper()
	testkit.Eventually(t, func() error {
		select {
		case <-v.Done():
			return nil
		default:
			return fmt.Errorf("VM %s has not ended", v.ID())
		}
	})
	return v.Err()
}

func hostCPUs(t *testing.T) (cpus []int) {
	t.Helper()
	var set unix.CPUSet
	check(t, unix.SchedGetaffinity(0, &set))
	for cpu := 0; len(cpus) < set.Count(); cpu++ {
		if set.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus
}

// threads returns /proc's status of each thread of a process, as fields.
func threads(t *testing.T, pid int) (statuses []map[string]string) {
	t.Helper()
	paths, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", pid))
	for _, path := range paths {
		text, err := os.ReadFile(path)
		if err != nil {
			continue // QEMU's I/O threads come and go.
		}
		status := map[string]string{}
		for line := range strings.Lines(string(text)) {
			key, value, _ := strings.Cut(line, ":")
			status[key] = strings.Join(strings.Fields(value), " ")
		}
		statuses = append(statuses, status)
	}
	if len(statuses) == 0 {
		t.Fatalf("process %d has no threads", pid)
	}
	return statuses
}

func read(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	check(t, err)
	return string(data)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Fatalf("got error %v, want one with %q", err, part)
		}
	}
}
