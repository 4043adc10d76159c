// Package microvm is the embedded runtime: QEMU's microvm machine with the distribution's kernel.
//
// A guest boots from an initramfs that holds bulkhead-guest, and lays a size-limited scratch disk
// over its read-only image. Each VMM runs as a user of its own, without capabilities, under
// seccomp, in an empty network namespace, and reaches its files only through descriptors.
package microvm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/gate"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/microvm/bootspec"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
)

// The values of Config.Accel.
const (
	accelAuto = "auto"
	accelKVM  = "kvm"
	accelTCG  = "tcg"
)

const (
	// minMemoryMiB is the least in which the kernel boots and leaves room for a workload.
	minMemoryMiB = 128
	// minDiskMiB is the smallest scratch disk.
	minDiskMiB = 16

	// overheadMiB covers QEMU itself, its copy of the kernel and, when emulating, translated code.
	overheadMiB = 128
)

// Config says where the runtime finds its files.
type Config struct {
	// AssetDir is where scripts/fetch-kernel put the kernel. The default is $BULKHEAD_ASSETS, or
	// else ../lib/bulkhead from the executable.
	AssetDir string
	// GuestBinary defaults to bulkhead-guest beside the executable.
	GuestBinary string
	// StateDir may be shared with vm.Config: the runtime keeps to a subdirectory.
	StateDir string
	// Accel is "kvm", "tcg" (software emulation) or "auto", the default, which lets a probe boot decide.
	Accel string
	Log   zerolog.Logger
}

// Runtime implements vm.Runtime.
type Runtime struct {
	dir string
	log zerolog.Logger

	qemu, setpriv, mkfs string
	// These stay open, so that a kernel fetched later is never booted with the modules of this one.
	kernel, initramfs *os.File
	accel             accelerator

	mu       sync.Mutex
	children map[string]*process // by VM id, until reaped
}

var _ vm.Runtime = (*Runtime)(nil)

// New checks that the host has all it takes to boot VMs, and chooses between KVM and emulation.
func New(ctx context.Context, config Config) (*Runtime, error) {
	r, err := newRuntime(ctx, config)
	if err != nil {
		return nil, fmt.Errorf("cannot use the microvm runtime: %w", err)
	}
	if r.Isolation() == vm.Emulated {
		r.log.Warn().Msg("VMs are emulated in software, which is slow and is not a security boundary")
	}
	return r, nil
}

func newRuntime(ctx context.Context, config Config) (r *Runtime, err error) {
	accel := cmp.Or(config.Accel, accelAuto)
	switch {
	case runtime.GOARCH != "amd64":
		return nil, fmt.Errorf("it supports only amd64, and this host is %s", runtime.GOARCH)
	case accel != accelAuto && accel != accelKVM && accel != accelTCG:
		return nil, fmt.Errorf("accelerator %q is unknown; use auto, kvm or tcg", accel)
	case config.StateDir == "":
		return nil, errors.New("no state directory given")
	}
	if err := config.setDefaultPaths(); err != nil {
		return nil, err
	}
	if err := keepDescriptorsFromChildren(); err != nil {
		return nil, err
	}
	r = &Runtime{dir: filepath.Join(config.StateDir, "microvm"), log: config.Log, children: map[string]*process{}}
	if r.qemu, err = findProgram("qemu-system-x86_64", "qemu-system-x86"); err != nil {
		return nil, err
	}
	if r.setpriv, err = findProgram("setpriv", "util-linux"); err != nil {
		return nil, err
	}
	if r.mkfs, err = findProgram("mkfs.ext4", "e2fsprogs"); err != nil {
		return nil, err
	}
	if r.kernel, err = openKernel(filepath.Join(config.AssetDir, "kernel", "image")); err != nil {
		return nil, err
	}
	if r.initramfs, err = openInitramfs(r.dir, config.GuestBinary, filepath.Join(config.AssetDir, "kernel", "modules")); err != nil {
		return nil, errors.Join(err, r.kernel.Close())
	}
	if r.accel, err = r.chooseAccelerator(ctx, accel, kvmDevice); err != nil {
		return nil, errors.Join(err, r.kernel.Close(), r.initramfs.Close())
	}
	return r, nil
}

func (c *Config) setDefaultPaths() error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	c.AssetDir = cmp.Or(c.AssetDir, host.AssetDir())
	c.GuestBinary = cmp.Or(c.GuestBinary, filepath.Join(filepath.Dir(self), "bulkhead-guest"))
	return nil
}

func findProgram(name, debianPackage string) (string, error) {
	for _, candidate := range []string{name, "/usr/sbin/" + name, "/sbin/" + name} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s is missing; run `make setup`, or install the package %s", name, debianPackage)
}

func openKernel(path string) (*os.File, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, fmt.Errorf("the guest kernel is missing (%w); run %s, or in a clone run `make setup`, or set BULKHEAD_ASSETS to where the kernel is",
			err, filepath.Join(host.AssetDir(), "fetch-guest"))
	}
	if info.Mode()&0o004 == 0 {
		return nil, fmt.Errorf("unprivileged VMMs cannot read the guest kernel; run `chmod a+r %s`", path)
	}
	return os.Open(path)
}

// Name implements vm.Runtime.
func (r *Runtime) Name() string { return "microvm" }

// OverheadMiB implements vm.Runtime.
func (r *Runtime) OverheadMiB() int { return overheadMiB }

// Isolation implements vm.Runtime.
func (r *Runtime) Isolation() vm.Isolation { return r.accel.isolation }

// Start implements vm.Runtime.
func (r *Runtime) Start(ctx context.Context, machine vm.Machine) (vm.Monitor, error) {
	if machine.MemoryMiB < minMemoryMiB || machine.DiskMiB < minDiskMiB {
		return nil, fmt.Errorf("a VM needs at least %d MiB of memory and %d MiB of disk, and this one has %d and %d",
			minMemoryMiB, minDiskMiB, machine.MemoryMiB, machine.DiskMiB)
	}
	root, err := os.Open(filepath.Join(machine.ImageDir, rootDiskFile))
	if err != nil {
		return nil, err
	}
	defer root.Close()
	scratch, err := r.makeScratchDisk(ctx, filepath.Join(machine.StateDir, scratchDiskFile), machine.DiskMiB)
	if err != nil {
		return nil, err
	}
	defer scratch.Close()
	tap, err := machine.Gate.Tap()
	if err != nil {
		return nil, err
	}
	defer tap.Close()

	qemu := r.command(r.accel, machine.VCPUs, machine.MemoryMiB, bootspec.ServeArg)
	qemu.add("-name", "bulkhead-"+machine.ID)
	qemu.addRootDisk(root)
	qemu.addScratchDisk(scratch)
	qemu.addNetwork(tap, gate.GuestMAC.String())
	child, err := r.launch(qemu, launchOptions{
		runDir:       machine.RunDir,
		maxFileBytes: uint64(machine.DiskMiB) << 20,
		confine:      machine.Group.Add,
	})
	if err != nil {
		return nil, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.children[machine.ID] = child
	return child, nil
}

// Adopt implements vm.Runtime.
func (r *Runtime) Adopt(machine vm.Machine) (vm.Monitor, error) {
	pids, err := machine.Group.Pids()
	if err != nil {
		return nil, err
	}
	// The cgroup may also hold KVM's kernel threads, or a launcher that never became a VMM.
	for _, pid := range pids {
		adopted, err := adoptProcess(pid, machine.RunDir)
		if err == nil {
			return adopted, nil
		}
		if !errors.Is(err, vm.ErrGone) {
			return nil, fmt.Errorf("cannot watch process %d: %w", pid, err)
		}
	}
	return nil, vm.ErrGone
}

// Reap implements vm.Runtime. It waits until a VMM that is our own child has left no zombie.
func (r *Runtime) Reap(ctx context.Context, id string) error {
	r.mu.Lock()
	child := r.children[id]
	r.mu.Unlock()
	if child == nil {
		return nil
	}
	select {
	case <-child.Done():
	case <-ctx.Done():
		return ctx.Err()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.children, id)
	return nil
}
