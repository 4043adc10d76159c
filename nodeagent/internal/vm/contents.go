package vm

import "path/filepath"

// What every runtime calls, in a VM's state directory, the disk that takes the guest's writes and, if
// it is the host that mounts that, its mount point.
const (
	ScratchDisk  = "scratch.ext4"
	ScratchMount = "scratch"
)

// Contents says where on the host a VM's disk and memory are.
type Contents struct {
	Runtime   string
	Isolation Isolation
	// Disk is a file. DiskMount exists only if the host has mounted it.
	Disk, DiskMount string
	// VMM is the process that has the guest's memory. Under Process isolation it is the guest's init,
	// and the guest's other processes are among Pids.
	VMM       int
	Pids      []int
	MemoryMiB int
}

// Contents is for a VM that has booted, and stays true for as long as that is frozen.
func (v *VM) Contents() (Contents, error) {
	v.mu.Lock()
	vmm, isolation, ended := v.vmm, v.isolation, v.err
	v.mu.Unlock()
	if ended != nil {
		return Contents{}, ended
	} else if vmm == nil {
		return Contents{}, errClosed
	}
	pids, err := v.group.Pids()
	dir := v.host.stateDir(v.ID())
	return Contents{
		Runtime: v.host.config.Runtime.Name(), Isolation: isolation,
		Disk: filepath.Join(dir, ScratchDisk), DiskMount: filepath.Join(dir, ScratchMount),
		VMM: vmm.PID(), Pids: pids, MemoryMiB: v.spec.MemoryMiB,
	}, err
}
