// Package vms compares how fast Bulkhead freezes, starts and wakes real VMs with how fast its peers do the like for
// plain processes. The fleet is `bulkhead dev` with the microvm runtime. Its VMs are EMULATED, on any host, so the
// figures can be had where there is no KVM. A run's figure is the median of its samples.
//
// # Freezing
//
// 32 idle VMs of one group are booted once. Their pool is paused and resumed many times, with rests between. A pause is timed
// from before its request until the client has the confirmed receipt. The kernel must then say that every VMM's
// cgroup is frozen, and after the resume that none is.
//
// The fleet then ends, and each of Nomad 1.6.3 and 1.11.3 runs a server and a client, with their data on the same disk,
// and 32 allocations of one raw_exec task. 32 open connections, straight to the Nomad client, ask at once for a SIGSTOP
// each. That is timed until all have their reply and the kernel says that their tasks are stopped. The better Nomad counts.
// Nomad has no TLS or ACLs, and its signal is no durable hold: it passes through neither its server nor Raft.
//
// The node agent's memory is how far its anonymous resident set has grown by the last pause, since before the first
// session, divided by 32. That includes garbage, and what only the first session needs.
//
// # Starting and waking
//
// Both sides run `echo ready` from the same busybox image, which is unpacked already, and are timed until the first
// byte of its output arrives. The peer is `ctr run --rm` with runc, on a containerd of the suite's own, timed from before
// the process starts. Its container has no network to set up. In each run the sides take turns, and nothing else is booting.
//
// A warm start is a create and an attach, and must have claimed a warm VM. A quota of one core keeps the pool from
// booting the next VM until the session has ended; the figure without that quota is given too. A wake is an exec and an
// attach in a session that the servers show as parked.
//
// The ratios are for the Go client on an open connection, as an agent's harness has, whereas ctr is a process that
// must start and connect. So the same is also timed through the bulkhead command, and `ctr version` shows that part of
// ctr's time. The figures for sessions under runc show how much of Bulkhead's time is the emulated guest's.
package vms

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
)

// The suites are isolated for Nomad's and containerd's sake.
var (
	Freeze = measure.Suite{Name: "freeze", Run: compareFreezes, Isolated: true}
	Start  = measure.Suite{Name: "start", Run: compareStarts, Isolated: true}
)

const (
	emulated = "emulated VMs"
	busybox  = "builtin:busybox"
	// rest comes before each sample, so that what the last one left to do is not part of it.
	rest = 100 * time.Millisecond
)

var (
	emulationFlags = []string{"--runtime", "microvm", "--accel", "tcg"}
	idleCommand    = []string{"/bin/sleep", "86400"}
)

// A trial does something once, and returns the time of the part that counts.
type trial func(context.Context) (time.Duration, error)

// A series is a figure in the making.
type series struct {
	measure.Figure
	samples int
	trial   trial
}

func newSeries(b *measure.Bench, name, label string, samples int, trial trial) *series {
	return &series{measure.Figure{Name: name, Unit: "ms", Label: label}, measure.Size(b, samples, 1), trial}
}

// takeTurns adds every run to each series.
func takeTurns(ctx context.Context, b *measure.Bench, all ...*series) error {
	for run := range b.Runs {
		for _, s := range all {
			times := make([]float64, s.samples)
			for i := range times {
				time.Sleep(rest)
				took, err := s.trial(ctx)
				if err != nil {
					return fmt.Errorf("%s: %w", s.Name, err)
				}
				times[i] = measure.Milliseconds(took)
			}
			s.Runs = append(s.Runs, measure.Median(times))
			b.Logf("run %d, %s: %.1f ms, from %.1f to %.1f", run+1, s.Name, s.Runs[run], slices.Min(times), slices.Max(times))
		}
	}
	return nil
}
