// Package pause measures a large stop, and what a failover and a snapshot take in the same fleet.
//
// Three real servers with default settings have 1,000 SIMULATED nodes, each with its own mTLS connection. One tenant has
// the same number of sessions on every node, in 20 pools. A sample is the time from the operator's request to pause that
// tenant to its full receipt. It counts only if the receipt lists every node and session as confirmed, and the nodes
// then have that many frozen. A resume follows, with its own full receipt. The tenant is paused, and not the fleet,
// because a paused fleet would refuse the creates that are meant to compete.
//
//   - pause_growth is the median with 100 sessions to a node over that with 10. The fleet is filled only once, so all
//     runs of the smaller come first.
//   - pause_under_load is the p99 with 100,000 sessions while other tenants create sessions, over that just before.
//     A run's p99 is the worst of 69 samples, which is as likely to be above the true p99 as below it.
//   - Each run first finds the peak: 64 clients create 5,000 sessions, one to a request, and the clock stops when all
//     run. The load is half that rate. It keeps to its schedule whatever the replies, and a run fails if less than nine
//     tenths of it was accepted in time. Its sessions end after a second, which the peak's do not.
//   - A snapshot's times are the leader's own, for those that it took under that load.
//   - Last, the leader is killed once in each run, and started again, as in `make scale`.
//
// A simulated node marks each session frozen in memory. A real one also closes its egress, freezes its cgroup and
// waits for that, and audits it, which costs by its sessions but runs on all hosts at once. So these figures are of the
// servers and the protocol. There is no gateway, watcher or network, and nodes and clients share the servers' CPUs.
package pause

import (
	"context"
	"path/filepath"
	"time"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/outage"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/rig"
	"github.com/bulkhead-fleet/bulkhead/internal/simnode"
)

// Suite has pause_growth and pause_under_load.
var Suite = measure.Suite{Name: "pause", Run: run}

const (
	few, many = 10, 100
	// spareCores on each node are for the load.
	spareCores = 28
	timeout    = 30 * time.Minute
)

type sizes struct{ nodes, medianSamples, p99Samples, peakCreates int }

// fleet is what is being measured.
type fleet struct {
	*rig.Fleet
	sizes
	bench  *measure.Bench
	leases *outage.Leases
	ends   *rig.Ender
	// perNode is how many sessions the paused tenant has on each.
	perNode int
	results results
}

func run(ctx context.Context, b *measure.Bench) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return rig.WithFleet(ctx, b.Dir, 3, func(ctx context.Context, founded *rig.Fleet) error {
		f := &fleet{Fleet: founded, bench: b, leases: outage.NewLeases(), ends: rig.NewEnder(founded)}
		f.sizes = measure.Size(b, sizes{1000, 11, 69, 5000}, sizes{10, 3, 3, 100})
		if err := f.JoinNodes(ctx, f.nodes, many+spareCores, f.observe); err != nil {
			return err
		}
		for _, step := range []struct {
			perNode int
			take    func(context.Context) error
		}{{few, f.pauseFew}, {many, f.pauseMany}, {many, f.failOver}} {
			if err := f.fill(ctx, step.perNode); err != nil {
				return err
			}
			for range b.Runs {
				if err := step.take(ctx); err != nil {
					return err
				}
			}
		}
		f.results.record(b, f.nodes)
		return nil
	})
}

func (f *fleet) observe(event simnode.Event) {
	if f.leases.Observe(event); event.Kind == simnode.Started && !isPaused(event.Pool) {
		f.ends.Add(event)
	}
}

func (f *fleet) pauseFew(ctx context.Context) error {
	idle, err := f.sample(ctx, "few", f.medianSamples)
	f.results.few = append(f.results.few, idle)
	return err
}

func (f *fleet) pauseMany(ctx context.Context) error {
	idle, err := f.sample(ctx, "many", f.p99Samples)
	if err != nil {
		return err
	}
	peak, err := f.findPeak(ctx)
	if err != nil {
		return err
	}
	loaded, err := f.sampleUnderLoad(ctx, peak/2)
	r := &f.results
	r.many, r.peak, r.loaded = append(r.many, idle), append(r.peak, peak), append(r.loaded, loaded)
	return err
}

func (f *fleet) failOver(ctx context.Context) error {
	f.leases.Take()
	killed, recovery, err := outage.KillLeader(ctx, f.Fleet, f.leases)
	if err != nil {
		return err
	}
	lapsed := f.leases.Lost()
	ready, values, err := outage.Restart(ctx, killed)
	if err != nil {
		return err
	}
	_, loading := outage.SnapshotLoad.Between(nil, values)
	found := failover{recovery, lapsed, ready, loading}
	f.bench.Logf("a failover: %+v", found)
	f.results.failovers = append(f.results.failovers, found)
	return f.AwaitRunning(ctx, f.sessions())
}

// profile runs work, with the leader under the profiler if that was asked for.
func (f *fleet) profile(ctx context.Context, leader *rig.Server, name string, work func() error) error {
	if f.bench.ProfileDir == "" {
		return work()
	}
	return leader.Profile(ctx, filepath.Join(f.bench.ProfileDir, "pause-"+name), work)
}
