// Package boot turns a kernel that has just started into a machine that can run an image:
// drivers, a writable root, the usual mounts and the link to the gate.
package boot

import (
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/microvm/bootspec"
)

// IsInit reports whether the kernel started this process from an initramfs, with just that argument.
func IsInit(arg string) bool {
	var root unix.Statfs_t
	return os.Getpid() == 1 && len(os.Args) == 2 && os.Args[1] == arg &&
		unix.Statfs("/", &root) == nil && (root.Type == unix.TMPFS_MAGIC || root.Type == unix.RAMFS_MAGIC)
}

// Setup prepares the machine. It would wreck any other, so call it only if IsInit.
func Setup() error {
	for _, step := range []struct {
		action string
		run    func() error
	}{
		{"load drivers", loadModules},
		{"mount the root file system", switchRoot},
		{"mount the system's file systems", mountSystem},
		{"set up the network", setUpNetwork},
		{"write to /etc", writeNameFiles},
		{"raise the limit on open files", raiseFileLimit},
	} {
		if err := step.run(); err != nil {
			return fmt.Errorf("cannot %s: %w", step.action, err)
		}
	}
	calmSysmon()
	return nil
}

// End stops the machine. If init just exited, the kernel's panic would bury its last words.
func End() {
	const drain = 1
	_ = unix.IoctlSetInt(unix.Stdout, unix.TCSBRK, drain)
	_ = unix.Reboot(unix.LINUX_REBOOT_CMD_RESTART)
	os.Exit(1)
}

func loadModules() error {
	modules, err := os.ReadDir("/" + bootspec.ModuleDir)
	if err != nil {
		return err
	}
	for _, module := range modules {
		path := filepath.Join("/", bootspec.ModuleDir, module.Name())
		image, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		if err := unix.InitModule(image, ""); err != nil {
			return fmt.Errorf("%s: %w", module.Name(), err)
		}
	}
	// The initramfs takes up the guest's memory.
	return os.RemoveAll("/" + bootspec.ModuleDir)
}

// raiseFileLimit replaces the kernel's default of 1024, which package managers and builds exceed.
func raiseFileLimit() error {
	return unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 1 << 16, Max: 1 << 20})
}
