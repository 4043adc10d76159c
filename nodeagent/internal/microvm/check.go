package microvm

import (
	"context"
	"errors"
	"os"
	"path/filepath"
)

// CheckPrograms reports the programs that New would miss.
func CheckPrograms() error {
	_, qemu := findProgram("qemu-system-x86_64", "qemu-system-x86")
	_, setpriv := findProgram("setpriv", "util-linux")
	_, mkfs := findProgram("mkfs.ext4", "e2fsprogs")
	return errors.Join(qemu, setpriv, mkfs)
}

// CheckKernel returns the path of the guest kernel, and why New would refuse it or its modules.
func CheckKernel(config Config) (string, error) {
	if err := config.setDefaultPaths(); err != nil {
		return "", err
	}
	path := filepath.Join(config.AssetDir, "kernel", "image")
	kernel, err := openKernel(path)
	if err != nil {
		return path, err
	}
	defer kernel.Close()
	_, err = usableModules(filepath.Join(config.AssetDir, "kernel", "modules"))
	return path, err
}

// CheckGuest returns the path of bulkhead-guest, and why it could not run as a guest's init.
func CheckGuest(config Config) (string, error) {
	if err := config.setDefaultPaths(); err != nil {
		return "", err
	}
	_, err := readGuest(config.GuestBinary)
	return config.GuestBinary, err
}

// ProbeKVM returns why a guest cannot boot under KVM. It needs root. If a node has used StateDir,
// the two share their verdict; nothing else there is touched, so the node may be running.
func ProbeKVM(ctx context.Context, config Config) error {
	accel, err := hardware(kvmDevice)
	if err != nil {
		return err
	}
	scratch, err := os.MkdirTemp("", "bulkhead-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch) //nolint:errcheck // it is under the system's temporary directory
	r, err := newRuntime(ctx, Config{AssetDir: config.AssetDir, GuestBinary: config.GuestBinary, StateDir: scratch, Accel: accelTCG})
	if err != nil {
		return err
	}
	defer r.kernel.Close()
	defer r.initramfs.Close()

	probe := func() error { return r.probe(ctx, accel, probeTimeout) }
	node := &Runtime{dir: filepath.Join(config.StateDir, "microvm"), log: config.Log}
	if _, err := os.Stat(node.dir); err != nil {
		return probe()
	}
	return node.rememberedProbe(ctx, config.Accel == accelKVM, probe)
}
