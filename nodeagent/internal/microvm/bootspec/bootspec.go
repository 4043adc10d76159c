// Package bootspec is what the microvm runtime and the guest's init agree on.
// The two are always built and shipped together.
package bootspec

// The kernel command line gives init exactly one of these arguments.
const (
	// ServeArg asks init to set the machine up and serve.
	ServeArg = "bulkhead-serve"
	// ProbeArg asks init only to print ProbeMarker and end the machine.
	ProbeArg = "bulkhead-probe"
)

// ProbeMarker on the console shows that the guest kernel got as far as running a program.
const ProbeMarker = "bulkhead-guest: alive"

// ModuleDir is the directory in the initramfs whose files are kernel modules, to be loaded in name order.
const ModuleDir = "modules"

// The guest tells its disks apart by serial number, since their names depend on probing order.
const (
	RootDisk    = "root"
	ScratchDisk = "scratch"
)
