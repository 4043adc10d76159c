package doctor

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// From linux/kvm.h.
const (
	kvmGetAPIVersion = 0xAE00
	kvmCreateVM      = 0xAE01
	kvmCreateVCPU    = 0xAE41
	kvmAPIVersion    = 12
)

const enableKVM = "turn on virtualisation in the firmware, or nested virtualisation on the outer host, and load kvm_intel or kvm_amd"

// kvmTests are the two ways to try KVM.
type kvmTests struct {
	// boot runs a guest. It is nil if that cannot be done here, and whyNoBoot says why.
	boot      func() error
	whyNoBoot string
	create    func(device string) error
}

func (c Config) kvm(tests kvmTests) Finding {
	const emulated = "emulated, which is no security boundary and needs --min-isolation emulated"
	if c.Runtime == runtimeMicroVM && c.Accel == "tcg" {
		return warnf("not used: VMs are %s", emulated).fix("leave out --accel tcg")
	}
	f := c.kvmDevice()
	if f.Status == OK {
		f = tests.run(c.path("dev/kvm"))
	}
	if f.Status == Fail && c.Runtime == runtimeMicroVM && c.Accel != "kvm" {
		f.Status, f.Seen = Warn, "VMs will be "+emulated+": "+f.Seen
	}
	return f
}

func (c Config) kvmDevice() Finding {
	switch _, err := os.Stat(c.path("dev/kvm")); {
	case errors.Is(err, os.ErrNotExist):
		return failf("there is no /dev/kvm").fix(enableKVM)
	case err != nil:
		return unchecked(err)
	}
	return okf("/dev/kvm exists")
}

func (t kvmTests) run(device string) Finding {
	if t.boot != nil {
		if err := t.boot(); err != nil {
			return failf("%v", err)
		}
		return okf("a guest booted under KVM")
	}
	switch err := t.create(device); {
	case errors.Is(err, os.ErrPermission):
		return unchecked(err)
	case err != nil:
		return failf("%v", err).fix("unload any other hypervisor, " + enableKVM)
	}
	return warnf("KVM made a VM and a vCPU, which is weaker than a boot: some nested hosts get this far and cannot run a guest").
		fix("%s", t.whyNoBoot)
}

// createVM makes a VM with one vCPU, and runs nothing in it.
func createVM(device string) error {
	file, err := os.OpenFile(device, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	switch version, err := unix.IoctlRetInt(int(file.Fd()), kvmGetAPIVersion); {
	case err != nil:
		return fmt.Errorf("cannot use %s as KVM: %w", device, err)
	case version != kvmAPIVersion:
		return fmt.Errorf("cannot use %s: its API version is %d, not %d", device, version, kvmAPIVersion)
	}
	machine, err := createObject(int(file.Fd()), kvmCreateVM)
	if err != nil {
		return fmt.Errorf("cannot create a VM: %w", err)
	}
	vcpu, err := createObject(machine, kvmCreateVCPU)
	if err != nil {
		return errors.Join(fmt.Errorf("cannot create a vCPU: %w", err), unix.Close(machine))
	}
	return errors.Join(unix.Close(vcpu), unix.Close(machine))
}

// createObject retries because KVM gives up at any pending signal, and Go sends itself many.
func createObject(parent int, request uint) (fd int, err error) {
	for {
		if fd, err = unix.IoctlRetInt(parent, request); !errors.Is(err, unix.EINTR) {
			return fd, err
		}
	}
}

func onlyForRoot(device string) bool {
	var stat unix.Stat_t
	return unix.Stat(device, &stat) == nil && stat.Mode&0o006 != 0o006 && (stat.Mode&0o060 != 0o060 || stat.Gid == 0)
}
