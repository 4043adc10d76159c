package containerd

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/defaults"
	"github.com/containerd/errdefs"
	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/cgroup"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
)

// kataDirs each hold a directory for every sandbox, of the Go shim's or of runtime-rs's.
var kataDirs = []string{"/run/vc/sbs", "/run/vc/vm", "/run/kata", "/run/kata-containers/shared/sandboxes"}

// Reaper reaps the VMs that any Runtime with that state directory has started, for vm.Config.Reaper.
// Where there were none it does nothing.
func Reaper(stateDir string, log zerolog.Logger) vm.Reaper { return newLedger(stateDir, log) }

// Reap implements vm.Reaper. The shim was killed along with its VM, because one that is asked to
// clean up first waits for the guest. So what it would have removed is removed here, which works
// the same from every half-made state and while containerd is down.
func (l ledger) Reap(ctx context.Context, id string) error {
	e, found, err := l.load(l.path(id, liveSuffix))
	if !found {
		return err
	}
	// The bundle goes first. Without it containerd can run no new shim, not even to clean up after
	// the dead one, which under Kata would make the cgroup again.
	bundleErr := e.removeBundle()
	if err := e.killStragglers(ctx); err != nil {
		return err
	}
	if bundleErr != nil {
		// A straggler may have been writing to it.
		if err := e.removeBundle(); err != nil {
			return err
		}
	}
	if err := e.removeShimFiles(); err != nil {
		return err
	}
	if err := os.Rename(l.path(id, liveSuffix), l.path(id, reapedSuffix)); err != nil {
		return ignoreMissing(err)
	}
	if err := l.forget(ctx, e); err != nil {
		l.log.Warn().Err(err).Str("vm", id).Msg("the VM is gone, and containerd's record of it will be removed later")
	}
	return nil
}

// removeBundle looks in containerd's state directory, which its API does not name: it is the
// default one, or that of its socket.
func (e entry) removeBundle() error {
	const tasksDir = "io.containerd.runtime.v2.task"
	tail := filepath.Join(tasksDir, e.Namespace, e.ID)
	for _, state := range []string{filepath.Dir(e.Address), defaults.DefaultStateDir} {
		bundle := filepath.Join(state, tail)
		if work, err := os.Readlink(filepath.Join(bundle, "work")); err == nil && strings.HasSuffix(work, tail) {
			if err := vm.RemoveTree(work); err != nil {
				return err
			}
		}
		if err := vm.RemoveTree(bundle); err != nil {
			return err
		}
	}
	return nil
}

// killStragglers ends a shim that was not in the cgroup when that was destroyed. It may have made
// the cgroup anew since, and started a VMM in it.
func (e entry) killStragglers(ctx context.Context) error {
	if err := poll(ctx, func() (bool, error) { return killShims(e) }); err != nil {
		return fmt.Errorf("cannot kill the shim: %w", err)
	}
	tree, err := cgroup.Open(e.Namespace)
	if err != nil {
		return err
	}
	return tree.Group(e.ID).Destroy(ctx)
}

func (e entry) removeShimFiles() error {
	// All shims name their socket after this hash, runtime-rs in capitals.
	socket := fmt.Sprintf("%x", sha256.Sum256([]byte(filepath.Join(e.Address, e.Namespace, e.ID))))
	errs := []error{vm.RemoveTree(filepath.Join(defaults.DefaultStateDir, "runc", e.Namespace, e.ID))}
	for _, state := range []string{filepath.Dir(e.Address), defaults.DefaultStateDir} {
		for _, name := range []string{socket, strings.ToUpper(socket)} {
			errs = append(errs, ignoreMissing(os.Remove(filepath.Join(state, "s", name))))
		}
	}
	for _, dir := range kataDirs {
		errs = append(errs, vm.RemoveTree(filepath.Join(dir, e.ID)))
	}
	return errors.Join(errs...)
}

// forget removes containerd's record of a reaped VM, and then ours. containerd has dropped the task
// by itself, on losing the shim.
func (l ledger) forget(ctx context.Context, e entry) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	return withClient(ctx, e.Address, e.Namespace, func(ctx context.Context, c *client.Client) error {
		if err := c.ContainerService().Delete(ctx, e.ID); err != nil && !errdefs.IsNotFound(err) {
			return err
		}
		// This is refused while the namespace has other containers, and the next one makes it again.
		_ = c.NamespaceService().Delete(ctx, e.Namespace)
		return ignoreMissing(os.Remove(l.path(e.ID, reapedSuffix)))
	})
}

// sweep finishes what Reap could not while containerd was down.
func (l ledger) sweep(ctx context.Context) {
	files, _ := os.ReadDir(l.dir) // There is none before the first VM.
	for _, file := range files {
		if !strings.HasSuffix(file.Name(), reapedSuffix) {
			continue
		}
		e, found, err := l.load(filepath.Join(l.dir, file.Name()))
		if found {
			err = l.forget(ctx, e)
		}
		if err != nil {
			l.log.Warn().Err(err).Msg("cannot remove containerd's record of a VM that is gone")
		}
	}
}

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
