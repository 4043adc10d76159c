package vm

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/crashpoint"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/cgroup"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/gate"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestclient"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
)

var (
	errDestroyed = errors.New("the VM was destroyed")
	errClosed    = errors.New("the handle on the VM was closed")
)

// A VM is a handle on one virtual machine. It is safe for concurrent use.
type VM struct {
	host  *Host
	spec  Spec
	group *cgroup.Group
	guest *guestclient.Client
	done  chan struct{}

	// lifetime ends, with errDestroyed or errClosed, when the handle is given up.
	lifetime context.Context
	cancel   context.CancelCauseFunc
	// booting is held throughout Boot, so that nothing is made once clean-up has begun.
	booting sync.Mutex
	// pinning guards cpus, and is held while the cgroup is made to match them.
	pinning sync.Mutex
	cpus    []int

	mu        sync.Mutex
	gate      *gate.Gate
	vmm       Monitor
	isolation Isolation
	err       error // set when done is closed
}

func newVM(host *Host, spec Spec, group *cgroup.Group) *VM {
	v := &VM{host: host, spec: spec, group: group, cpus: spec.CPUs, done: make(chan struct{})}
	v.lifetime, v.cancel = context.WithCancelCause(context.Background())
	v.guest = guestclient.New(v.dial)
	return v
}

// ID returns the id from the VM's Spec.
func (v *VM) ID() string { return v.spec.ID }

// Guest returns the client of the service inside the VM. Its calls fail once the VMM has gone.
func (v *VM) Guest() *guestclient.Client { return v.guest }

// Gate returns the far end of the VM's link. It is nil before Boot and after Close.
func (v *VM) Gate() *gate.Gate {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.gate
}

// RunDir is a directory that goes with the VM, and does not outlast the host's boot.
func (v *VM) RunDir() string { return v.host.runDir(v.ID()) }

// Freeze stops the VM without asking the guest and without writing to disk.
// It may be called before or during Boot: a VMM that starts later is frozen as it joins the cgroup.
func (v *VM) Freeze(ctx context.Context) error {
	if crashpoint.Removed("freezer") {
		return nil
	}
	return v.group.Freeze(ctx)
}

// BeginFreeze lets many VMs stop at once. Only a Freeze that follows says whether one has.
func (v *VM) BeginFreeze() {
	if !crashpoint.Removed("freezer") {
		_ = v.group.BeginFreeze()
	}
}

// Thaw lets a frozen VM run again.
func (v *VM) Thaw() error { return v.group.Thaw() }

// Frozen asks the kernel whether the VM is frozen.
func (v *VM) Frozen() (bool, error) { return v.group.Frozen() }

// Confine checks that every thread of the VM is held to its CPUs, and repairs any drift.
func (v *VM) Confine() (repaired bool, err error) {
	v.pinning.Lock()
	defer v.pinning.Unlock()
	return v.confine()
}

func (v *VM) confine() (repaired bool, err error) {
	limits := v.host.limits(v.spec)
	limits.CPUs = v.cpus
	return v.group.Confine(limits)
}

// Repin moves every host thread of the VM to other CPUs, and checks that they are there. After an
// error it may be anywhere, and must not be thawed.
func (v *VM) Repin(cpus []int) error {
	v.pinning.Lock()
	defer v.pinning.Unlock()
	v.cpus = cpus
	if _, err := v.confine(); err != nil {
		return err
	}
	v.mu.Lock()
	vmm, ok := v.vmm.(Pinner)
	v.mu.Unlock()
	if ok {
		return vmm.PinOutsiders(cpus)
	}
	return nil
}

// CPUs returns those of the Spec, or of the last Repin.
func (v *VM) CPUs() []int {
	v.pinning.Lock()
	defer v.pinning.Unlock()
	return v.cpus
}

// CPUTime returns the processor time that the VM has cost the host.
func (v *VM) CPUTime() (time.Duration, error) { return v.group.CPUTime() }

// Resting reports whether no thread of the VM runs, or waits for a CPU or a disk, at this moment.
func (v *VM) Resting() bool {
	resting, err := v.group.Resting()
	return resting && err == nil
}

// Isolation is what the host saw when the VM was booted or adopted. Before that it is empty.
func (v *VM) Isolation() Isolation {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.isolation
}

// Done is closed when the VMM has gone, and not before, even during Destroy. Close stops the watching.
func (v *VM) Done() <-chan struct{} { return v.done }

// Err says why the VM ended. It is nil until Done is closed.
func (v *VM) Err() error {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.err
}

// Destroy is Host.Destroy for this VM.
func (v *VM) Destroy(ctx context.Context) error { return v.host.Destroy(ctx, v.ID()) }

// Close releases this process's handles and leaves the VM as it is. It cancels a Boot in progress.
func (v *VM) Close() error {
	defer v.host.forget(v)
	return v.release()
}

func (v *VM) release() error {
	v.cancel(errClosed)
	v.booting.Lock()
	defer v.booting.Unlock()
	v.mu.Lock()
	link, vmm := v.gate, v.vmm
	v.gate, v.vmm = nil, nil
	v.mu.Unlock()

	errs := []error{v.guest.Close()}
	if link != nil {
		errs = append(errs, link.Close())
	}
	if vmm != nil {
		errs = append(errs, vmm.Close())
	}
	return errors.Join(errs...)
}

func (v *VM) dial(ctx context.Context) (net.Conn, error) {
	v.mu.Lock()
	link, err := v.gate, v.err
	v.mu.Unlock()
	switch {
	case err != nil:
		return nil, err
	case link == nil:
		return nil, errors.New("the VM is not running")
	}
	return link.Dial(ctx, guestproto.Port)
}

func (v *VM) machine() Machine {
	return Machine{
		ID:        v.ID(),
		VCPUs:     v.spec.VCPUs,
		MemoryMiB: v.spec.MemoryMiB,
		DiskMiB:   v.spec.DiskMiB,
		StateDir:  v.host.stateDir(v.ID()),
		RunDir:    v.host.runDir(v.ID()),
		Group:     v.group,
	}
}

func (v *VM) adopt() error {
	pids, err := v.group.Pids()
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if len(pids) == 0 {
		return ErrGone
	}
	machine := v.machine()
	machine.Gate, err = gate.Open(v.host.netns(v.ID()))
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w: it has no gate", ErrGone)
	} else if err != nil {
		return err
	}
	v.setGate(machine.Gate)
	vmm, err := v.host.config.Runtime.Adopt(machine)
	if err != nil {
		return err
	}
	v.watch(vmm)
	v.observeIsolation(vmm)
	return nil
}

func (v *VM) setGate(link *gate.Gate) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.gate = link
}

// watch ends the VM when its VMM goes.
func (v *VM) watch(vmm Monitor) {
	v.mu.Lock()
	v.vmm = vmm
	v.mu.Unlock()
	go func() {
		select {
		case <-vmm.Done():
		case <-v.lifetime.Done():
		}
		if v.lifetime.Err() != nil {
			return
		}
		reason := errors.New("the VMM " + vmm.Exit())
		if v.group.OOMKilled() {
			reason = errors.New("the VMM ran out of memory and was killed")
		}
		v.finish(WithConsole(reason, vmm.Console()))
		// A dead guest resets no connections, so calls in flight would wait for ever.
		_ = v.guest.Close()
	}()
}

func (v *VM) finish(reason error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.err == nil {
		v.err = reason
		close(v.done)
	}
}

// observeIsolation believes neither the runtime nor the guest: only a process that holds a KVM
// virtual machine counts as one.
func (v *VM) observeIsolation(vmm Monitor) Isolation {
	seen := Emulated
	if v.host.config.Runtime.Isolation() == Process {
		seen = Process
	}
	dir := fmt.Sprintf("/proc/%d/fd", vmm.PID())
	descriptors, _ := dirNames(dir) // What cannot be read earns the weaker label.
	for _, name := range descriptors {
		if target, _ := os.Readlink(filepath.Join(dir, name)); target == "anon_inode:kvm-vm" {
			seen = KVM
		}
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	v.isolation = seen
	return seen
}
