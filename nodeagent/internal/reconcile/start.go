package reconcile

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/crashpoint"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/record"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
)

var (
	errInterrupted = errors.New("a hold interrupted the boot")
	errStopped     = errors.New("it was stopped")
)

// start boots the session's VM and records it. Nothing of the tenant's has run when it returns.
func (w *worker) start(ctx context.Context) error {
	if w.assignment.GetStarted() {
		return errors.New("its node has no record of it, and a session is never started twice")
	}
	if w.r.spent.has(w.assignment.GetSession()) {
		return errors.New("it has ended on its node before, and a session is never started twice")
	}
	if w.assignment.GetTermination() != nil {
		return errStopped
	}
	ctx, stopWatching := w.untilStopped(ctx)
	defer stopWatching()

	// The cores of a condemned VM may be the very ones that this session was given.
	if err := w.awaitPermission(ctx); err != nil {
		return err
	}
	if err := w.admit(); err != nil {
		return err
	}
	run, err := w.boot(ctx)
	for errors.Is(err, errInterrupted) {
		w.halt()
		if err = cmp.Or(w.destroy(), w.awaitPermission(ctx)); err == nil {
			run, err = w.boot(ctx)
		}
	}
	if err != nil {
		return err
	}
	crashpoint.Reach("create: booted")
	if w.output, err = w.r.Logs.Append(w.assignment.GetSession()); err != nil {
		return fmt.Errorf("its node cannot keep its log: %w", err)
	}
	if err := w.bind(run, false); err != nil {
		return err
	}
	w.run = run
	return w.save()
}

// untilStopped returns a context that also ends when the session is ordered to stop.
func (w *worker) untilStopped(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		if w.r.await(ctx, func() bool { return w.s.assignment.GetTermination() != nil }) == nil {
			cancel(errStopped)
		}
	}()
	return ctx, func() { cancel(nil) }
}

func (w *worker) awaitPermission(ctx context.Context) error {
	return w.r.await(ctx, func() bool {
		return w.r.leased() && w.r.problem == nil && !w.r.isHeld(w.s) && !w.r.destroying() && !w.r.keepingUnlisted()
	})
}

func (w *worker) boot(ctx context.Context) (*wire.Run, error) {
	image, err := w.r.Host.Unpack(ctx, w.pool.Tenant, w.pool.Spec.GetImage())
	if err != nil {
		return nil, cmp.Or(context.Cause(ctx), err)
	}
	spec := w.assignment.GetSpec()
	argv, err := image.Config.Argv(spec.GetEntrypoint(), spec.GetCommand())
	if err != nil {
		return nil, err
	}
	w.vmID = "vm-" + strings.ToLower(rand.Text()[:16])
	machine, err := w.r.Host.Create(w.vmSpec(image))
	if err != nil {
		return nil, err
	}

	booting, cancel := context.WithCancel(ctx)
	defer cancel()
	// A local pause that this reading misses is yet to look for cgroups, and will find this one.
	w.r.readLocalHolds()
	// From here converge has the VM, and cancels the boot if a hold has come in the meantime.
	w.r.update(func() { w.s.vm, w.s.cancelBoot = machine, cancel })
	w.log.Info().Str("vm", w.vmID).Uints32("cpus", w.assignment.GetPlacement().GetCpus()).Msg("booting")
	w.r.record(w.assignment, audit.KindSession, "boot", "in "+w.vmID)
	err = machine.Boot(booting)
	w.r.update(func() {
		if booting.Err() != nil {
			err = cmp.Or(context.Cause(ctx), errInterrupted)
		} else if err == nil {
			w.machine, w.s.cancelBoot, w.s.isolation = machine, nil, string(machine.Isolation())
		}
	})
	if err != nil {
		return nil, err
	}
	return &wire.Run{
		Version: record.Version, Assignment: w.assignment, Vm: w.vmID, Isolation: string(machine.Isolation()),
		Argv: argv, User: image.Config.User, Workdir: image.Config.Workdir,
		Env: slices.Concat(image.Config.Env, guestproto.TrustEnv(), Environ(w.pool.Spec.GetEnv()), Environ(spec.GetEnv())),
	}, nil
}

func (w *worker) vmSpec(image *vm.Image) vm.Spec {
	place := w.assignment.GetPlacement().Decode()
	spec := vm.Spec{ID: w.vmID, Image: image, VCPUs: w.pool.VCPUs, MemoryMiB: w.pool.MemoryMiB, DiskMiB: w.pool.DiskMiB, CPUs: place.CPUs}
	for _, memory := range place.Memory {
		spec.NUMANodes = append(spec.NUMANodes, memory.NUMA)
	}
	return spec
}

// Environ returns variables as NAME=VALUE, by name.
func Environ(env map[string]string) []string {
	var lines []string
	for _, name := range slices.Sorted(maps.Keys(env)) {
		lines = append(lines, name+"="+env[name])
	}
	return lines
}
