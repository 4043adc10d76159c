package main

import (
	"context"
	"fmt"
	"io"
	"runtime"
	"time"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/outage"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/rig"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
)

// fleet is what is being measured.
type fleet struct {
	*rig.Fleet
	report
	size  size
	nodes *nodes
}

// run takes a new fleet in dir through every step, each of which must leave it full and running.
func run(ctx context.Context, size size, dir string, out io.Writer) error {
	return rig.WithFleet(ctx, dir, 3, func(ctx context.Context, founded *rig.Fleet) error {
		seen := &nodes{Leases: outage.NewLeases(), starts: map[string]int{}}
		return (&fleet{founded, report{out}, size, seen}).takeSteps(ctx)
	})
}

func (f *fleet) takeSteps(ctx context.Context) error {
	fmt.Fprintf(f, "3 servers, %d SIMULATED nodes and %d sessions, all on one machine with %d CPUs\n", f.size.nodes, f.size.sessions, runtime.NumCPU())
	for _, step := range []struct {
		title string
		take  func(context.Context) error
	}{
		{"Filling the fleet", f.fill},
		{"At rest", f.rest},
		{"A snapshot, and a follower that needs it", f.snapshot},
		{"A follower is killed, and restarts from its disk", f.restartFollower},
		{"The leader is killed", f.failOver},
		{"The fleet is paused", f.pause},
		{"Every server is killed, and restarts from its disk", f.restartAll},
		{"The queue is long", f.queue},
	} {
		f.heading(step.title)
		if err := step.take(ctx); err != nil {
			return fmt.Errorf("%s: %w", step.title, err)
		}
		if err := f.settle(ctx); err != nil {
			return fmt.Errorf("%s: afterwards, %w", step.title, err)
		}
	}
	return f.nodes.checkStartedOnce()
}

// settle checks that nothing was lost, and reports on the leases and memory during the step.
func (f *fleet) settle(ctx context.Context) error {
	if !f.size.hasty {
		if err := f.nodes.AwaitRenewed(ctx, host.Uptime()); err != nil {
			return err
		}
	}
	if err := f.AwaitRunning(ctx, f.size.sessions); err != nil {
		return err
	}
	leases := f.nodes.Take()
	if len(leases.Times) > 0 {
		f.figure("nodes that lost their lease", "%d; the least that one had left was %s", len(leases.Lapsed), round(max(0, leases.Closest)))
		f.figure("most renewals in 100 ms", "%d", leases.Busiest(100*time.Millisecond))
	}
	var resident, peak int64
	for _, s := range f.Servers {
		memory, err := measure.MemoryOf(s.PID())
		if err != nil {
			return err
		}
		resident, peak = max(resident, memory.Resident), max(peak, memory.Peak)
	}
	f.figure("memory of the largest server", "%s, and %s at its peak", mib(resident), mib(peak))
	return nil
}
