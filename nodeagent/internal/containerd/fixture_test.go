package containerd_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/containerdtest"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/cgroup"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/containerd"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm/vmtest"
)

// scratchRoot is on disk, which /tmp often is not.
var scratchRoot string

func TestMain(m *testing.M) {
	containerdtest.Isolate()
	var err error
	if scratchRoot, err = os.MkdirTemp("/var/tmp", "bulkhead-containerd-test-"); err != nil {
		panic(err)
	}
	defer vm.RemoveTree(scratchRoot) //nolint:errcheck // the tests are over
	m.Run()
}

var buildGuest = sync.OnceValues(func() (string, error) { return testkit.BuildStatic(scratchRoot, "bulkhead-guest") })

var runc = containerd.Config{Handler: containerd.HandlerRunc}

// onEachShim runs a test with runc, and in the lab with each of Kata's shims.
func onEachShim(t *testing.T, test func(*testing.T, *node)) {
	t.Run("runc", func(t *testing.T) { test(t, newNode(t, runc)) })
	for _, k := range containerdtest.Katas(t) {
		t.Run("kata-"+k.Name, func(t *testing.T) {
			test(t, newNode(t, containerd.Config{Handler: containerd.HandlerKata, Shim: k.Shim, KataConfig: k.Config}))
		})
	}
}

// A node is a real Host on a containerd of its own. It is wiped when the test ends.
type node struct {
	*vm.Host
	t       *testing.T
	daemon  *containerdtest.Daemon
	config  containerd.Config
	runtime *containerd.Runtime
	image   *vm.Image
}

func newNode(t *testing.T, config containerd.Config) *node {
	t.Helper()
	n := &node{t: t, daemon: containerdtest.Start(t), config: config}
	testkit.NeedCommand(t, "busybox")
	var err error
	n.config.GuestBinary, err = buildGuest()
	check(t, err)
	n.config.Address, n.config.Name = n.daemon.Address, "bulkhead-test-"+vmtest.NewID()
	n.config.StateDir = filepath.Join(scratchRoot, n.config.Name)
	t.Cleanup(n.wipe)
	n.restart()
	n.image, err = n.Unpack(t.Context(), "acme", "builtin:busybox")
	check(t, err)
	return n
}

func (n *node) isKata() bool { return n.config.Handler == containerd.HandlerKata }

func (n *node) hostConfig() vm.Config {
	return vm.Config{Name: n.config.Name, StateDir: n.config.StateDir, RunDir: filepath.Join("/run", n.config.Name)}
}

// restart makes a new Host and runtime, as a restarted node agent does.
func (n *node) restart() {
	n.t.Helper()
	if n.Host != nil {
		check(n.t, n.Close())
	}
	var err error
	n.runtime, err = containerd.New(n.t.Context(), n.config)
	check(n.t, err)
	config := n.hostConfig()
	config.Runtime = n.runtime
	n.Host, err = vm.NewHost(config)
	check(n.t, err)
}

func (n *node) wipe() {
	if n.Host != nil {
		check(n.t, n.Close())
	}
	config := n.hostConfig()
	config.Reaper = containerd.Reaper(config.StateDir, zerolog.Nop())
	check(n.t, vm.Wipe(context.Background(), config))
}

// spec describes a small VM on the host's last CPU.
func (n *node) spec() vm.Spec {
	cpus, err := host.AllowedCPUs()
	check(n.t, err)
	return vm.Spec{ID: "vm-" + vmtest.NewID(), Image: n.image, VCPUs: 1, MemoryMiB: 320, DiskMiB: 16, CPUs: cpus[len(cpus)-1:]}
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
	vmtest.Boot(n.t, v, "s-1")
	return v
}

func (n *node) group(id string) *cgroup.Group {
	n.t.Helper()
	tree, err := cgroup.Open(n.config.Name)
	check(n.t, err)
	return tree.Group(id)
}

// members returns the names of the processes in a VM's cgroup, by pid.
func (n *node) members(id string) map[int]string {
	n.t.Helper()
	pids, err := n.group(id).Pids()
	check(n.t, err)
	names := map[int]string{}
	for _, pid := range pids {
		names[pid] = strings.TrimSpace(proc(pid, "comm"))
	}
	return names
}

// member returns a process in the VM's cgroup whose name begins so.
func (n *node) member(id, prefix string) int {
	n.t.Helper()
	members := n.members(id)
	for pid, name := range members {
		if strings.HasPrefix(name, prefix) {
			return pid
		}
	}
	n.t.Fatalf("the cgroup has no %s, only %v", prefix, members)
	return 0
}

func (n *node) vmm(id string) int {
	n.t.Helper()
	if n.isKata() {
		return n.member(id, "qemu")
	}
	return n.member(id, "bulkhead-guest")
}

// checkGone looks for a VM's traces on the host itself, not only through the Host.
func (n *node) checkGone(id string, processes map[int]string) {
	n.t.Helper()
	for _, dir := range []string{
		"/sys/fs/cgroup/" + n.config.Name, "/sys/fs/cgroup/*/" + n.config.Name, n.config.StateDir + "/vms",
		"/run/*", "/run/*/*", "/run/*/*/*",
	} {
		if left, _ := filepath.Glob(dir + "/*" + id + "*"); len(left) > 0 {
			n.t.Errorf("left behind: %v", left)
		}
	}
	if strings.Contains(proc(os.Getpid(), "mountinfo"), id) {
		n.t.Error("a mount is left behind")
	}
	if ids, err := n.List(); err != nil || strings.Contains(fmt.Sprint(ids), id) {
		n.t.Errorf("List = %v, %v; want it without %s", ids, err, id)
	}
	// The kernel and containerd finish these in the background.
	testkit.Eventually(n.t, func() error {
		for pid, name := range processes {
			if stat := proc(pid, "stat"); stat != "" && !strings.Contains(stat, ") Z ") {
				return fmt.Errorf("process %d (%s) is left behind", pid, name)
			}
		}
		loops, _ := filepath.Glob("/sys/block/loop*/loop/backing_file")
		for _, loop := range loops {
			if file, _ := os.ReadFile(loop); strings.Contains(string(file), id) {
				return fmt.Errorf("%s is left behind", loop)
			}
		}
		return n.daemon.Leftovers()
	})
	for _, dir := range []string{"/run/containerd", filepath.Dir(n.daemon.Address)} {
		if sockets, _ := filepath.Glob(dir + "/s/*"); len(sockets) > 0 {
			n.t.Errorf("shims' sockets are left behind: %v", sockets)
		}
	}
}

// proc reads a file about a process, which is empty if the process has gone.
func proc(pid int, file string) string {
	data, _ := os.ReadFile(filepath.Join("/proc", strconv.Itoa(pid), file))
	return string(data)
}

// sh is for a script that must succeed.
func sh(t *testing.T, v *vm.VM, script string) string {
	t.Helper()
	output, code := vmtest.Run(t, v, script)
	if code != 0 {
		t.Fatalf("%s\n printed %q and exited %d", script, output, code)
	}
	return output
}

func wantOutput(t *testing.T, v *vm.VM, script, want string) {
	t.Helper()
	if got := sh(t, v, script); got != want {
		t.Errorf("%s\n printed %q, want %q", script, got, want)
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Fatalf("got error %v, want one with %q", err, part)
	}
}
