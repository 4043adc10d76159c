// Package containerdtest runs a private containerd, the one in PATH, for a test.
//
// Whatever containerd is told, its shims write to /run/containerd, and they must see the mounts that
// the test and its children make. So the whole test binary runs in a mount namespace of its own:
//
//	func TestMain(m *testing.M) {
//		containerdtest.Isolate()
//		m.Run()
//	}
package containerdtest

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

// Config turns off the plugins that reach outside the daemon's directories, or only slow its start.
const Config = `version = 2
disabled_plugins = [
  "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.images", "io.containerd.cri.v1.runtime",
  "io.containerd.internal.v1.opt", "io.containerd.nri.v1.nri",
  "io.containerd.snapshotter.v1.aufs", "io.containerd.snapshotter.v1.zfs",
]
`

// maxLogBytes is how much of containerd's log a failed test shows.
const maxLogBytes = 4 << 10

// A Daemon is a containerd that is stopped when its test ends. Destroy its containers before that.
type Daemon struct {
	// Address is the path of its socket.
	Address string

	t           testing.TB
	root, state string
	process     *exec.Cmd // nil while stopped
}

// Start starts a containerd and waits until it listens.
func Start(t testing.TB) *Daemon {
	t.Helper()
	testkit.NeedRoot(t)
	testkit.NeedCommand(t, "containerd")
	testkit.NeedCommand(t, "runc")
	if errIsolation != nil {
		testkit.Missing(t, "a mount namespace for containerd: %v", errIsolation)
	}
	state, err := os.MkdirTemp(runDir, "test-")
	check(t, err)
	d := &Daemon{Address: filepath.Join(state, "containerd.sock"), t: t, root: t.TempDir(), state: state}
	check(t, os.WriteFile(filepath.Join(d.root, "config.toml"), []byte(Config), 0o600))
	t.Cleanup(func() {
		d.Stop()
		if log, _ := os.ReadFile(filepath.Join(d.root, "log")); t.Failed() {
			t.Logf("containerd's log ends with:\n%s", log[max(0, len(log)-maxLogBytes):])
		}
	})
	d.Restart()
	return d
}

// Stop kills the daemon, if it is running. Its shims and their containers run on.
func (d *Daemon) Stop() {
	if d.process != nil {
		_ = d.process.Process.Kill()
		_ = d.process.Wait()
		d.process = nil
	}
}

// Restart stops the daemon if it is running, starts it with the same state, and waits until it listens.
func (d *Daemon) Restart() {
	d.t.Helper()
	d.Stop()
	log, err := os.OpenFile(filepath.Join(d.root, "log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	check(d.t, err)
	defer log.Close()
	process := exec.Command("containerd", "--log-level", "warn", "--config", filepath.Join(d.root, "config.toml"),
		"--root", filepath.Join(d.root, "root"), "--state", d.state, "--address", d.Address)
	process.Stdout, process.Stderr = log, log
	check(d.t, testkit.StartChild(process))
	d.process = process
	testkit.Eventually(d.t, func() error {
		conn, err := net.Dial("unix", d.Address)
		if err != nil {
			return fmt.Errorf("containerd does not listen: %w", err)
		}
		return conn.Close()
	})
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
