package microvm

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/microvm/bootspec"
)

var kernelArgs = []string{
	"console=ttyS0", "quiet",
	// A panic reboots at once, by a triple fault, and with -no-reboot that ends the VMM.
	"panic=-1", "reboot=t",
	// On a busy host the timer self-test fails for no reason.
	"no_timer_check",
	// To the guest, a pause looks like a stall.
	"nowatchdog", "rcupdate.rcu_cpu_stall_suppress=1",
	// The machine has neither, and looking takes time.
	"pci=off", "i8042.noaux", "i8042.nokbd",
	"cryptomgr.notests",
}

// A command is QEMU's arguments and the open files that they refer to. It names no host path.
type command struct {
	args   []string
	files  []*os.File
	groups string // setpriv's option for the supplementary groups
}

// command describes a machine with no disk, network or console.
func (r *Runtime) command(accel accelerator, vcpus, memoryMiB int, initArg string) *command {
	c := &command{groups: accel.groups}
	c.add("-nodefaults", "-no-user-config", "-no-reboot", "-display", "none")
	c.add("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny")
	// Merged pages would be a side channel between guests.
	c.add("-machine", "microvm,acpi=on,rtc=on,mem-merge=off,dump-guest-core=off")
	c.add(accel.qemuArgs...)
	c.add("-smp", strconv.Itoa(vcpus), "-m", strconv.Itoa(memoryMiB))
	// QEMU takes these two only by name. Opening a descriptor's link checks the file's own mode
	// and not that of the directories above it.
	c.add("-kernel", fmt.Sprintf("/proc/self/fd/%d", c.pass(r.kernel)))
	c.add("-initrd", fmt.Sprintf("/proc/self/fd/%d", c.pass(r.initramfs)))
	c.add("-append", strings.Join(slices.Concat(kernelArgs, accel.kernelArgs, []string{"--", initArg}), " "))
	c.add("-device", "virtio-rng-device")
	return c
}

func (c *command) add(args ...string) { c.args = append(c.args, args...) }

// pass hands a file to QEMU and returns the descriptor that it will have there.
func (c *command) pass(file *os.File) int {
	const firstExtraFD = 3
	c.files = append(c.files, file)
	return firstExtraFD + len(c.files) - 1
}

func (c *command) addRootDisk(file *os.File) {
	c.addDisk(bootspec.RootDisk, file, "read-only=on", "")
}

// addScratchDisk keeps the guest's writes from piling up as dirty pages on the host, where they
// would count against the VM's memory limit and could get the VMM killed.
func (c *command) addScratchDisk(disk scratchDisk) {
	backend, device := "cache.direct=on,cache.no-flush=on", ""
	if !disk.direct {
		backend, device = "cache.direct=off", ",write-cache=off,config-wce=off"
	}
	// A full host disk must fail the guest's write; by default QEMU would stop the guest silently.
	c.addDisk(bootspec.ScratchDisk, disk.File, backend, ",werror=report,logical_block_size=4096,physical_block_size=4096"+device)
}

func (c *command) addDisk(serial string, file *os.File, backendOptions, deviceOptions string) {
	fd := c.pass(file)
	c.add("-add-fd", fmt.Sprintf("fd=%d,set=%[1]d", fd))
	c.add("-blockdev", fmt.Sprintf("driver=file,node-name=%s,filename=/dev/fdset/%d,locking=off,%s", serial, fd, backendOptions))
	c.add("-device", fmt.Sprintf("virtio-blk-device,drive=%s,serial=%[1]s%s", serial, deviceOptions))
}

func (c *command) addNetwork(tap *os.File, mac string) {
	c.add("-netdev", fmt.Sprintf("tap,id=link,fd=%d", c.pass(tap)))
	c.add("-device", "virtio-net-device,netdev=link,mac="+mac)
}

// addConsole makes QEMU serve the console on a listening socket. While nobody is connected QEMU
// drops the output, so the guest does not depend on the node agent being there.
func (c *command) addConsole(listener *os.File) {
	c.add("-chardev", fmt.Sprintf("socket,id=console,fd=%d,server=on,wait=off", c.pass(listener)))
	c.add("-serial", "chardev:console")
}
