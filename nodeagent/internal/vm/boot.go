package vm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/crashpoint"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/gate"
)

const (
	// bootTimeout allows for Kata inside an emulated, busy host. Time spent frozen does not count.
	bootTimeout = 6 * time.Minute
	// pingInterval is how often Boot tries a guest whose service is not up yet.
	pingInterval = 20 * time.Millisecond
)

// Boot makes the VM's gate and disk and starts its VMM. It returns when the guest answers and the
// VMM is known to be held to its CPUs. While the VM is frozen it waits. After an error, call Destroy.
func (v *VM) Boot(ctx context.Context) error {
	v.booting.Lock()
	defer v.booting.Unlock()
	if err := v.boot(ctx); err != nil {
		return fmt.Errorf("cannot boot the VM: %w", err)
	}
	return nil
}

func (v *VM) boot(ctx context.Context) error {
	if err := errors.Join(context.Cause(v.lifetime), ctx.Err()); err != nil {
		return err
	}
	if v.spec.Image == nil {
		return errors.New("it was adopted, so it has booted before")
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() { cancel(v.superviseBoot(ctx)) }()

	vmm, err := v.start(ctx)
	if err != nil {
		return err
	}
	crashpoint.Reach("create: vmm")
	v.watch(vmm)
	if err := v.awaitGuest(ctx); err != nil {
		if ended := v.Err(); ended != nil {
			return ended
		}
		return WithConsole(err, vmm.Console())
	}
	if _, err := v.Confine(); err != nil {
		return err
	}
	if seen, claimed := v.observeIsolation(vmm), v.host.config.Runtime.Isolation(); seen != claimed {
		return fmt.Errorf("the runtime claims %s isolation, but the host sees %s", claimed, seen)
	}
	return nil
}

func (v *VM) start(ctx context.Context) (Monitor, error) {
	machine := v.machine()
	machine.ImageDir = v.spec.Image.dir
	for _, dir := range []string{machine.StateDir, machine.RunDir} {
		if err := os.MkdirAll(filepath.Dir(dir), 0o700); err != nil {
			return nil, err
		}
		// This also refuses a second Boot.
		if err := os.Mkdir(dir, 0o700); err != nil {
			return nil, err
		}
	}
	err := os.Symlink(machine.ImageDir, v.host.imageLink(v.ID()))
	if err != nil {
		return nil, err
	}
	if machine.Gate, err = gate.Create(v.host.netns(v.ID())); err != nil {
		return nil, err
	}
	crashpoint.Reach("create: gate")
	v.setGate(machine.Gate)
	return v.host.config.Runtime.Start(ctx, machine)
}

// superviseBoot returns the reason to give up on a boot, once there is one.
func (v *VM) superviseBoot(ctx context.Context) error {
	const step = time.Second
	tick := time.NewTicker(step)
	defer tick.Stop()
	for left := bootTimeout; left > 0; {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-v.lifetime.Done():
			return context.Cause(v.lifetime)
		case <-v.done:
			return v.Err()
		case <-tick.C:
			if frozen, _ := v.Frozen(); !frozen {
				left -= step
			}
		}
	}
	return fmt.Errorf("the guest did not answer within %s", bootTimeout)
}

func (v *VM) awaitGuest(ctx context.Context) error {
	tick := time.NewTicker(pingInterval)
	defer tick.Stop()
	for v.guest.Ping(ctx) != nil {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-tick.C:
		}
	}
	return nil
}
