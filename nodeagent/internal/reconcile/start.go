package reconcile

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/crashpoint"
	"github.com/bulkhead-fleet/bulkhead/internal/random"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/guestproto"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/record"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
)

var (
	errInterrupted = errors.New("a hold interrupted the boot")
	errStopped     = errors.New("it was stopped")
)

// start gets the session a VM. Nothing of the tenant's has run when it returns, and nothing is recorded.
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

	if w.claimed != nil {
		return w.takeOver(ctx)
	}
	return w.bootUninterrupted(ctx)
}

// prepare gives a session that has its VM a log, its listeners and a record, which is yet to be saved.
func (w *worker) prepare() error {
	crashpoint.Reach("create: booted")
	run, err := w.newRun()
	if err != nil {
		return err
	}
	if w.output, err = w.r.Logs.Append(w.assignment.GetSession()); err != nil {
		return fmt.Errorf("its node cannot keep its log: %w", err)
	}
	if err := w.bind(run, false); err != nil {
		return err
	}
	w.run = run
	return nil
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

// bootUninterrupted boots afresh until no freeze has come in between.
func (w *worker) bootUninterrupted(ctx context.Context) error {
	for {
		if err := w.boot(ctx); !errors.Is(err, errInterrupted) {
			return err
		}
		if err := w.discardVM(); err != nil {
			return err
		}
	}
}

// discardVM leaves a session that has not started as it was before it had a VM or cores.
func (w *worker) discardVM() error {
	w.halt()
	if err := w.destroy(); err != nil {
		return err
	}
	w.r.admission.release(w.assignment.GetSession())
	w.r.update(func() { w.s.turn, w.s.seat, w.s.forTurn = turn{}, seated, false })
	return nil
}

func (w *worker) boot(ctx context.Context) error {
	first, err := w.takeFirstTurn(ctx)
	if err != nil {
		return err
	}
	if w.image, err = w.r.Host.Unpack(ctx, w.pool.Tenant, w.pool.Spec.GetImage()); err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	// A session that has no command is not worth a boot.
	if _, err := w.argv(); err != nil && !w.assignment.GetWarm() {
		return err
	}
	w.vmID = "vm-" + random.Text(16)
	machine, err := w.r.Host.Create(w.vmSpec(first))
	if err != nil {
		return err
	}

	booting, cancel := context.WithCancel(ctx)
	defer cancel()
	// A local pause that this reading misses is yet to look for cgroups, and will find this one.
	w.r.readLocalHolds()
	// From here converge has the VM, and cancels the boot if a hold has come in the meantime.
	w.r.update(func() { w.s.vm, w.s.cancelBoot = machine, cancel })
	w.log.Info().Str("vm", w.vmID).Uints32("cpus", first.cpus).Msg("booting")
	w.r.record(w.assignment, audit.KindSession, "boot", "in "+w.vmID)
	if err = machine.Boot(booting); err == nil && w.assignment.GetWarm() {
		w.rehearse(booting, machine)
	}
	w.r.update(func() {
		if booting.Err() != nil {
			err = cmp.Or(context.Cause(ctx), errInterrupted)
		} else if err == nil {
			w.machine, w.s.cancelBoot, w.s.isolation = machine, nil, string(machine.Isolation())
		}
	})
	return err
}

func (w *worker) argv() ([]string, error) {
	return w.image.Config.Argv(w.assignment.GetSpec().GetEntrypoint(), w.assignment.GetSpec().GetCommand())
}

func (w *worker) newRun() (*wire.Run, error) {
	argv, err := w.argv()
	config := w.image.Config
	return &wire.Run{
		Version: record.Version, Assignment: w.assignment, Vm: w.vmID, Isolation: string(w.machine.Isolation()),
		Argv: argv, User: config.User, Workdir: config.Workdir,
		Env: slices.Concat(config.Env, guestproto.TrustEnv(), Environ(w.pool.Spec.GetEnv()), Environ(w.assignment.GetSpec().GetEnv())),
	}, err
}

func (w *worker) vmSpec(t turn) vm.Spec {
	place := w.assignment.GetPlacement().Decode()
	spec := vm.Spec{ID: w.vmID, Image: w.image, VCPUs: w.pool.VCPUs, MemoryMiB: w.pool.MemoryMiB, DiskMiB: w.pool.DiskMiB, CPUs: wire.Convert[int](t.cpus)}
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
