// Package containerd is the production runtime: Kata Containers, driven through containerd. The same
// code drives runc, which isolates nothing and is for tests.
//
// containerd is asked only to start a container, whose init is bulkhead-guest. The root file system,
// the network and the cgroup are made here, and the VMM is watched, frozen and killed from the host.
// So a VM depends neither on containerd staying up nor on anything that its guest answers.
//
// Inside a VM's cgroup:
//
//	vm/...   the VMM, virtiofsd and their kernel threads; during the boot, the shim too
//	awake    the shim, since containerd forgets a task whose shim does not answer
package containerd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/containerd/containerd/v2/pkg/identifiers"
	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
)

// The values of Config.Handler.
const (
	HandlerKata = "kata"
	HandlerRunc = "runc"
)

// DefaultAddress is where containerd listens unless it is told otherwise.
const DefaultAddress = "/run/containerd/containerd.sock"

const (
	// kataOverheadMiB covers QEMU, the shim and virtiofsd, and leaves some page cache for the root file system.
	kataOverheadMiB = 256
	// runcOverheadMiB covers the shim and runc.
	runcOverheadMiB = 48
)

// Config says which containerd and which shim to use.
type Config struct {
	Address string // containerd's socket; the default is DefaultAddress
	Handler string // HandlerKata or HandlerRunc
	// Shim and KataConfig are absolute paths, for Kata only. ResolveKata fills in those left empty.
	Shim, KataConfig string
	// GuestBinary defaults to bulkhead-guest beside the executable.
	GuestBinary string
	// Name is vm.Config.Name. It is also the node's namespace in containerd.
	Name string
	// StateDir may be shared with vm.Config: the runtime keeps to a subdirectory.
	StateDir string
	Log      zerolog.Logger
}

// Runtime implements vm.Runtime.
type Runtime struct {
	ledger
	config Config
	kata   *Kata // nil for runc
	mkfs   string

	threads kernelThreads
}

var _ vm.Runtime = (*Runtime)(nil)

// New checks the configuration, Kata's included. It does not need containerd to be up: see Check.
func New(_ context.Context, config Config) (*Runtime, error) {
	r, err := newRuntime(config)
	if err != nil {
		return nil, fmt.Errorf("cannot use the %s runtime: %w", cmp.Or(config.Handler, "containerd"), err)
	}
	if r.kata == nil {
		config.Log.Warn().Msg("sessions are runc containers, which share the host's kernel and are not a security boundary")
	}
	return r, nil
}

func newRuntime(config Config) (*Runtime, error) {
	if err := config.complete(); err != nil {
		return nil, err
	}
	r := &Runtime{ledger: newLedger(config.StateDir, config.Log), config: config}
	if config.Handler == HandlerKata {
		kata, err := ResolveKata(config.Shim, config.KataConfig)
		if err != nil {
			return nil, err
		}
		if err := errors.Join(CheckKataConfig(kata)...); err != nil {
			return nil, err
		}
		r.kata = &kata
	}
	if _, err := os.Stat(config.GuestBinary); err != nil {
		return nil, fmt.Errorf("the guest's init is missing (%w); install bulkhead-guest beside bulkhead", err)
	}
	for _, candidate := range []string{"mkfs.ext4", "/usr/sbin/mkfs.ext4", "/sbin/mkfs.ext4"} {
		if path, err := exec.LookPath(candidate); err == nil {
			r.mkfs = path
			return r, nil
		}
	}
	return nil, errors.New("mkfs.ext4 is missing; install the package e2fsprogs")
}

func (c *Config) complete() error {
	switch {
	case c.Handler != HandlerKata && c.Handler != HandlerRunc:
		return fmt.Errorf("handler %q is unknown; use %s or %s", c.Handler, HandlerKata, HandlerRunc)
	case c.Handler == HandlerRunc && c.Shim+c.KataConfig != "":
		return errors.New("a shim and its configuration can be given only for Kata")
	case c.StateDir == "":
		return errors.New("no state directory given")
	}
	if err := identifiers.Validate(c.Name); err != nil {
		return fmt.Errorf("the node's name cannot be a namespace in containerd: %w", err)
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	c.GuestBinary = cmp.Or(c.GuestBinary, filepath.Join(filepath.Dir(self), "bulkhead-guest"))
	c.Address, err = filepath.Abs(cmp.Or(c.Address, DefaultAddress))
	return err
}

// Name implements vm.Runtime.
func (r *Runtime) Name() string { return r.config.Handler }

// Isolation implements vm.Runtime.
func (r *Runtime) Isolation() vm.Isolation {
	if r.kata == nil {
		return vm.Process
	}
	return vm.KVM
}

// OverheadMiB implements vm.Runtime.
func (r *Runtime) OverheadMiB() int {
	if r.kata == nil {
		return runcOverheadMiB
	}
	return kataOverheadMiB
}

// Check reports whether a VM could be started now. It also removes containerd's records of the VMs
// that were destroyed while it was down, so call it now and then.
func (r *Runtime) Check(ctx context.Context) error {
	if _, err := Version(ctx, r.config.Address); err != nil {
		return err
	}
	r.sweep(ctx)
	return r.checkKata()
}

// checkKata is repeated, because the shim reads its configuration anew for each VM.
func (r *Runtime) checkKata() error {
	if r.kata == nil {
		return nil
	}
	return errors.Join(CheckKataConfig(*r.kata)...)
}
