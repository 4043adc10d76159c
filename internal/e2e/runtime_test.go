package e2e

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/containerdtest"
)

// runtime is what the tests must know of one way to run sessions.
type runtime struct {
	flags     []string
	isolation string
	// vmmName and helpers begin the names of a session's host processes.
	vmmName string
	helpers []string
	// longPause outlasts whatever might give up on a frozen guest.
	longPause time.Duration
	// minMemory replaces the size of the example fleet's pools.
	minMemory string
	// guestCachesWrites means that a capture's disk has only what the guest has synced.
	guestCachesWrites bool
	containerd        *containerdtest.Daemon
}

func inLab() bool { return os.Getenv("BULKHEAD_LAB") != "" }

func microVM(t *testing.T) runtime {
	t.Helper()
	testkit.NeedCommand(t, "qemu-system-x86_64")
	if _, err := os.Stat(testkit.RepoPath(t, "lib", "bulkhead", "kernel")); err != nil {
		testkit.Missing(t, "the guest kernel; run `make setup`")
	}
	accel, isolation := "tcg", api.IsolationEmulated
	if inLab() {
		accel, isolation = "kvm", api.IsolationKVM
	}
	return runtime{
		flags:     []string{"--runtime", "microvm", "--accel", accel},
		isolation: isolation, longPause: 6 * time.Second, minMemory: "128MiB", guestCachesWrites: true,
		vmmName: "qemu",
	}
}

func runc(t *testing.T) runtime {
	t.Helper()
	daemon := containerdtest.Start(t)
	return runtime{
		flags:     []string{"--runtime", "runc", "--insecure-runtime", "--containerd", daemon.Address},
		isolation: api.IsolationProcess, longPause: 6 * time.Second, minMemory: "128MiB", containerd: daemon,
		vmmName: "bulkhead-guest", helpers: []string{"containerd-shim"},
	}
}

// anyRuntime is for a test that does not depend on what runs its sessions. Only the long suite pays for their boots.
func anyRuntime(t *testing.T) runtime {
	t.Helper()
	if testkit.Long() {
		return microVM(t)
	}
	return runc(t)
}

// kata pauses for longer than either shim's health check waits by default.
func kata(t *testing.T, installed containerdtest.Kata) runtime {
	t.Helper()
	daemon := containerdtest.Start(t)
	return runtime{
		flags:     []string{"--runtime", "kata", "--containerd", daemon.Address, "--kata-shim", installed.Shim, "--kata-config", installed.Config},
		isolation: api.IsolationKVM, longPause: 3 * time.Minute, minMemory: "256MiB", containerd: daemon,
		vmmName: "qemu", helpers: []string{"containerd-shim", "virtiofsd"},
	}
}

// onEachRuntime runs a test on a fresh fleet of each runtime that can run here. In the lab, microvm
// on nested KVM is slow, so it comes along with Kata, when $KATA_DIR is set.
func onEachRuntime(t *testing.T, test func(*testing.T, *fleet)) {
	on := func(name string, open func(*testing.T) runtime) {
		t.Run(name, func(t *testing.T) { test(t, startFleetOn(t, open(t), originHosts...)) })
	}
	katas := containerdtest.Katas(t)
	on("runc", runc)
	if !inLab() || len(katas) > 0 {
		on("microvm", microVM)
	}
	for _, installed := range katas {
		on("kata-"+installed.Name, func(t *testing.T) runtime { return kata(t, installed) })
	}
}

// leftovers returns what containerd and Kata's shims have of the VMs whose ids begin with prefix.
func (r runtime) leftovers(prefix string) (found []string) {
	if r.containerd == nil {
		return nil
	}
	found = slices.DeleteFunc(r.containerd.List("containers"), func(id string) bool { return !strings.HasPrefix(id, prefix) })
	for _, dir := range []string{"/run/vc/sbs", "/run/vc/vm", "/run/kata", "/run/kata-containers/shared/sandboxes"} {
		paths, _ := filepath.Glob(dir + "/" + prefix + "*")
		found = append(found, paths...)
	}
	return found
}

// onlyInLongRuns keeps a test out of CI, which has no time for it.
func onlyInLongRuns(t *testing.T) {
	t.Helper()
	if !testkit.Long() {
		t.Skip("this is part of `make test-long`")
	}
}
