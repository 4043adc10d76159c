package containerd

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/pkg/identifiers"
	"github.com/containerd/containerd/v2/plugins"
	"github.com/containerd/typeurl/v2"

	"github.com/bulkhead-fleet/bulkhead/internal/crashpoint"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
)

const (
	// minKataMemoryMiB is the least that the Go shim accepts.
	minKataMemoryMiB = 256
	minDiskMiB       = 16

	pollInterval = 20 * time.Millisecond
)

// Start implements vm.Runtime. Under Kata it returns only when the guest's kernel is up. The calls
// that wait for that end with ctx, whose deadline allows for time spent frozen.
func (r *Runtime) Start(ctx context.Context, machine vm.Machine) (vm.Monitor, error) {
	monitor, err := r.start(ctx, machine)
	if err != nil && ctx.Err() != nil {
		return nil, context.Cause(ctx)
	} else if err != nil {
		return nil, err
	}
	return monitor, nil
}

func (r *Runtime) start(ctx context.Context, machine vm.Machine) (*process, error) {
	switch {
	case machine.DiskMiB < minDiskMiB:
		return nil, fmt.Errorf("a VM needs at least %d MiB of disk, and this one has %d", minDiskMiB, machine.DiskMiB)
	case r.kata != nil && machine.MemoryMiB < minKataMemoryMiB:
		return nil, fmt.Errorf("a Kata VM needs at least %d MiB of memory, and this one has %d", minKataMemoryMiB, machine.MemoryMiB)
	}
	if err := identifiers.Validate(machine.ID); err != nil {
		return nil, fmt.Errorf("containerd does not accept the VM's id: %w", err)
	}
	if err := r.checkKata(); err != nil {
		return nil, err
	}
	entry := entry{ID: machine.ID, Address: r.config.Address, Namespace: r.config.Name}
	if err := r.save(entry); err != nil {
		return nil, err
	}
	container, err := r.prepare(ctx, machine)
	if err != nil {
		return nil, err
	}
	// The shims' time-outs run on while they are frozen, so none is started only to wait.
	if err := poll(ctx, func() (bool, error) { frozen, err := machine.Group.Frozen(); return !frozen, err }); err != nil {
		return nil, err
	}
	err = withClient(ctx, entry.Address, entry.Namespace, func(ctx context.Context, c *client.Client) (err error) {
		entry.PID, err = run(ctx, c, container)
		return err
	})
	if err != nil {
		return nil, err
	}
	vmm, err := watch(entry.PID, machine.Group, &r.threads)
	if err != nil {
		return nil, fmt.Errorf("cannot find process %d, which containerd started, in the VM's cgroup: %w", entry.PID, err)
	}
	if err = r.settle(machine, entry); err == nil {
		err = r.save(entry)
	}
	if err != nil {
		return nil, errors.Join(err, vmm.Close())
	}
	return vmm, nil
}

// prepare makes all that the container refers to.
func (r *Runtime) prepare(ctx context.Context, machine vm.Machine) (container containers.Container, err error) {
	if err := r.mountRoot(ctx, machine); err != nil {
		return container, err
	}
	if err := r.copyInit(machine); err != nil {
		return container, fmt.Errorf("cannot copy the guest's init: %w", err)
	}
	netns, err := machine.Gate.Veth()
	if err != nil {
		return container, err
	}
	shimCgroup, err := machine.Group.Nest("shim")
	if err != nil {
		return container, err
	}

	// Kata's shim joins the container's cgroup by itself, before it starts anything.
	var options any = &runcoptions.Options{ShimCgroup: shimCgroup}
	container = containers.Container{ID: machine.ID, Runtime: containers.RuntimeInfo{Name: plugins.RuntimeRuncV2}}
	if r.kata != nil {
		container.Runtime.Name, options = r.kata.Shim, &runtimeoptions.Options{ConfigPath: r.kata.Config}
	}
	if container.Runtime.Options, err = typeurl.MarshalAny(options); err != nil {
		return container, err
	}
	container.Spec, err = typeurl.MarshalAny(r.spec(machine, site{netns: netns, cgroup: path.Dir(shimCgroup)}))
	return container, err
}

// run returns the host's process that stands for the container: the VMM, or under runc the init.
// The task has no standard streams, so nothing that a guest writes passes through containerd.
func run(ctx context.Context, c *client.Client, container containers.Container) (pid int, err error) {
	// Not cancelled, or the record could appear after Reap has looked for it.
	brief, cancel := context.WithTimeout(context.WithoutCancel(ctx), callTimeout)
	defer cancel()
	if _, err := c.ContainerService().Create(brief, container); err != nil {
		return 0, fmt.Errorf("cannot create the container: %w", err)
	}
	crashpoint.Reach("create: container")
	if _, err := c.TaskService().Create(ctx, &tasks.CreateTaskRequest{ContainerID: container.ID}); err != nil {
		return 0, fmt.Errorf("cannot create the container's task: %w", err)
	}
	crashpoint.Reach("create: task")
	started, err := c.TaskService().Start(ctx, &tasks.StartRequest{ContainerID: container.ID})
	if err != nil {
		return 0, fmt.Errorf("cannot start the container's task: %w", err)
	}
	return int(started.GetPid()), nil
}

// settle checks what the shim has started, and takes the shim out of the set that gets frozen.
// No code of the tenant's has run yet, so processes are what they say they are.
func (r *Runtime) settle(machine vm.Machine, e entry) error {
	all, err := listProcesses()
	if err != nil {
		return err
	}
	members, err := machine.Group.Pids()
	if err != nil {
		return err
	}
	shim := slices.IndexFunc(all, func(p hostProcess) bool { return p.isShimOf(e) && slices.Contains(members, p.pid) })
	if shim < 0 {
		return errors.New("the shim is not in the VM's cgroup")
	}
	for _, p := range family(all, all[shim].pid, e.PID) {
		if !slices.Contains(members, p.pid) && p.alive() {
			return fmt.Errorf("process %d (%s) works for the VM but is not in its cgroup", p.pid, p.name)
		}
	}
	if r.kata != nil {
		image, err := r.kata.GuestImage()
		if image != "" {
			err = checkReadOnly(e.PID, image)
		}
		if err := errors.Join(err, checkVCPUs(e.PID, machine.VCPUs), pinTimer(all, e.PID)); err != nil {
			return err
		}
	}
	return machine.Group.KeepAwake(all[shim].pid)
}

// Adopt implements vm.Runtime. It does not involve containerd.
func (r *Runtime) Adopt(machine vm.Machine) (vm.Monitor, error) {
	e, found, err := r.load(r.path(machine.ID, liveSuffix))
	if err != nil {
		return nil, err
	}
	if !found || e.PID == 0 {
		return nil, vm.ErrGone
	}
	vmm, err := watch(e.PID, machine.Group, &r.threads)
	if err != nil {
		return nil, err
	}
	return vmm, nil
}

// poll calls done until it reports true, fails, or ctx ends.
func poll(ctx context.Context, done func() (bool, error)) error {
	for {
		if ok, err := done(); ok || err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(pollInterval):
		}
	}
}
