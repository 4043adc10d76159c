package containerdtest

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// List returns the ids of the daemon's "containers" or "tasks", in all its namespaces.
func (d *Daemon) List(kind string) (ids []string) {
	d.t.Helper()
	for _, namespace := range d.ctr("namespaces", "list", "--quiet") {
		ids = append(ids, d.ctr("--namespace", namespace, kind, "list", "--quiet")...)
	}
	return ids
}

func (d *Daemon) ctr(args ...string) []string {
	d.t.Helper()
	var complaints strings.Builder
	ctr := exec.Command("ctr", append([]string{"--address", d.Address}, args...)...)
	ctr.Stderr = &complaints
	output, err := ctr.Output()
	if err != nil {
		d.t.Fatalf("ctr %v: %v: %s", args, err, &complaints)
	}
	return strings.Fields(string(output))
}

// Leftovers is for testkit.Eventually, once every container should be gone. It names the daemon's
// bundles and shims, and if the daemon is running, its containers and tasks.
func (d *Daemon) Leftovers() error {
	d.t.Helper()
	var left []string
	for _, dir := range []string{d.state, filepath.Join(d.root, "root")} {
		bundles, _ := filepath.Glob(filepath.Join(dir, "io.containerd.runtime.v2.task", "*", "*"))
		left = append(left, bundles...)
	}
	commands, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, path := range commands {
		if command, _ := os.ReadFile(path); strings.Contains(string(command), "\x00-address\x00"+d.Address+"\x00") {
			left = append(left, "the shim "+filepath.Dir(path))
		}
	}
	if d.process != nil {
		for _, kind := range []string{"containers", "tasks"} {
			for _, id := range d.List(kind) {
				left = append(left, id+" among the "+kind)
			}
		}
	}
	if len(left) > 0 {
		return fmt.Errorf("containerd is left with %s", strings.Join(left, ", "))
	}
	return nil
}
