package devfleet

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/containerdtest"
)

const (
	// stateDir is where containerd's shims write, whatever it is told.
	stateDir = "/run/containerd"
	// ContainerdAddress is the socket of StartContainerd's daemon.
	ContainerdAddress = stateDir + "/containerd.sock"
)

// Runc labels a figure whose sessions were started with RuncFlags.
const Runc = "sessions under runc"

// RuncFlags have Start run sessions as processes. They need StartContainerd.
var RuncFlags = []string{"--runtime", "runc", "--insecure-runtime", "--containerd", ContainerdAddress}

// StartContainerd hides the host's own containerd, if there is one, and starts another.
func StartContainerd(ctx context.Context, b *measure.Bench) (*Process, error) {
	dir, err := b.TempDir("containerd")
	if err != nil {
		return nil, err
	}
	config := filepath.Join(dir, "config.toml")
	err = errors.Join(os.WriteFile(config, []byte(containerdtest.Config), 0o600),
		os.MkdirAll(stateDir, 0o711), os.NewSyscallError("mount", unix.Mount("tmpfs", stateDir, "tmpfs", 0, "mode=711")))
	if err != nil {
		return nil, err
	}
	cmd := exec.Command("containerd", "--log-level", "warn", "--config", config,
		"--root", filepath.Join(dir, "root"), "--state", stateDir, "--address", ContainerdAddress)
	return StartProcess(ctx, cmd, dir+".log", Listens("unix", ContainerdAddress))
}
