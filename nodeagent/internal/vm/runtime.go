// Package vm owns the whole life of a VM on the host: its image, cgroup, gate and directories.
// It is the same for every runtime; a Runtime only unpacks images and starts and reaps VMMs.
//
// A VM is made in two steps. Create makes its cgroup, so that it can be frozen from the very
// start, and Boot makes the rest. VMs outlive the process that made them. Everything a VM owns is
// named after its id, so a later process can List, Adopt and Destroy them with no record to trust.
package vm

import (
	"context"
	"errors"

	"github.com/bulkhead-fleet/bulkhead/internal/image"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/cgroup"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/gate"
)

// Isolation is what separates a guest from the host.
type Isolation string

// Only KVM is a security boundary.
const (
	KVM      Isolation = "kvm"
	Emulated Isolation = "emulated"
	Process  Isolation = "process"
)

// ErrGone means that there is no VMM to adopt. Leftovers may remain, so call Host.Destroy.
var ErrGone = errors.New("the VMM is gone")

// A Runtime is one way to run VMs. Its methods are called concurrently.
type Runtime interface {
	Name() string
	// Isolation is what the runtime claims. Boot checks the claim against what the host sees.
	Isolation() Isolation
	// OverheadMiB is the host memory that one VM needs on top of its guest's.
	OverheadMiB() int
	// Unpack writes what it takes to boot the image into dir, which is empty and will be renamed.
	Unpack(ctx context.Context, source *image.Image, dir string) error
	// Start starts a VMM that is inside the machine's cgroup before it runs, and that outlives the
	// caller. It does not wait for the guest.
	Start(ctx context.Context, machine Machine) (Monitor, error)
	// Adopt finds the VMM that an earlier process started, or returns ErrGone. It may be frozen.
	Adopt(machine Machine) (Monitor, error)
	Reaper
}

// A Reaper is the part of a Runtime that destroying a VM takes.
type Reaper interface {
	// Reap releases whatever the runtime still holds for a VM whose cgroup has been emptied.
	// The id may be one that it has never seen.
	Reap(ctx context.Context, id string) error
}

// A Machine is what the host gives a runtime for one VM.
type Machine struct {
	ID                        string
	VCPUs, MemoryMiB, DiskMiB int

	ImageDir string // filled by Unpack; empty when adopting
	StateDir string // on disk, removed with the VM along with any mounts in it
	RunDir   string // for sockets, removed with the VM

	Group *cgroup.Group
	Gate  *gate.Gate
}

// A Monitor is a handle on a VMM, the host process that runs a guest.
type Monitor interface {
	PID() int
	// Done is closed when the process has gone.
	Done() <-chan struct{}
	// Exit says how the process ended, as the rest of a sentence that begins "the VMM".
	// It is valid once Done is closed.
	Exit() string
	// Console returns the last output of the guest and the VMM. It is untrusted.
	Console() []byte
	// Close releases the handle and leaves the process running.
	Close() error
}

// A Pinner is a Monitor whose VMM has threads working for it outside the VM's cgroup.
type Pinner interface {
	// PinOutsiders holds those threads to the CPUs that the cgroup has been moved to.
	PinOutsiders(cpus []int) error
}
