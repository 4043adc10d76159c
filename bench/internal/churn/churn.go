// Package churn checks that nothing grows under a steady load.
//
// Three real servers have 100 SIMULATED nodes, and one real node agent whose sessions run under runc. Each second:
//
//   - 100 sessions are created, one to a request, and exit after ten seconds. Each has a group and labels of its own.
//     One in ten is of a pool that keeps warm VMs, and parks and wakes at random;
//   - 10 more are watched until they run, paused, resumed, and then stopped or revoked;
//   - 5 pools are paused and resumed;
//   - one session runs a command on the real node, which has two at a time at most.
//
// Some things are meant to grow up to a limit. So the warm-up runs at five times that pace until each limit has been
// seen to bite: those on ended sessions, usage records, both kinds of receipt, snapshots, the audit trail, and the real
// node's logs. Sessions have 2 KiB of labels to get there sooner, and the audit trail and the real node's spool are set
// small. No other limit differs from its default. A minute at the usual pace follows, and then the time given by -churn.
// The warm-up leaves raft.db, which never shrinks, larger than that pace needs, so growth inside it would show late.
//
// Each daemon is sampled every five seconds, between the real node's sessions: Go's heap goal, which is twice what is
// live, its resident memory, goroutines, descriptors, and the blocks of its data directory. A leak lifts the floor,
// whatever is in flight, so a stretch counts by its tenth percentile. Each ratio is the last third of the run over the
// first, in the daemon where that is highest, and is flat if it is at most 1.1. There is no gateway, and no exec.
package churn

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/rig"
)

// Suite has the ratios whose keys begin with churn_.
var Suite = measure.Suite{Name: "churn", Run: run, Isolated: true}

const (
	coresPerNode = 64
	warmUpPace   = 5
	samplePeriod = 5 * time.Second
	// minSamples leaves some in each third.
	minSamples = 6
)

func run(ctx context.Context, b *measure.Bench) error {
	return rig.WithFleet(ctx, b.Dir, 3, func(ctx context.Context, f *rig.Fleet) error {
		l, err := newLoad(ctx, f, measure.Size(b, 100, 10))
		if err != nil {
			return err
		}
		return withRealNode(ctx, b, f, func(node daemon) error {
			daemons := []daemon{node}
			for _, s := range f.Servers {
				daemons = append(daemons, daemon{s.Name, measure.Simulated, s.PID(), s.Metrics, s.Dir})
			}
			if !b.Quick {
				if err := l.during(ctx, warmUpPace, func(ctx context.Context) error { return l.awaitLimits(ctx, b) }); err != nil {
					return err
				}
			}
			return l.during(ctx, measure.Size(b, 1, 0.2), func(ctx context.Context) error { return watch(ctx, b, l, daemons) })
		})
	}, "--audit-size", "16MiB", "--min-isolation", api.IsolationProcess)
}

// during keeps up the load while work runs.
func (l *load) during(ctx context.Context, pace float64, work func(context.Context) error) error {
	done := make(chan struct{})
	group, ctx := errgroup.WithContext(ctx)
	for _, stream := range l.streams() {
		group.Go(func() error { return rig.Pace(ctx, done, pace*stream.rate, func() error { return stream.call(ctx) }) })
	}
	group.Go(func() error {
		defer close(done)
		return work(ctx)
	})
	return group.Wait()
}

func watch(ctx context.Context, b *measure.Bench, l *load, daemons []daemon) error {
	if err := sleep(ctx, measure.Size(b, time.Minute, 0)); err != nil {
		return err
	}
	first, err := l.LeaderMetrics(ctx)
	if err != nil {
		return err
	}
	began, before, history := time.Now(), l.tally.read(), make([][]sample, len(daemons))
	for i := 0; i < minSamples || !b.Quick && time.Since(began) < b.Churn; i++ {
		if err := sleep(ctx, measure.Size(b, samplePeriod, 2*time.Second)); err != nil {
			return err
		}
		for d, daemon := range daemons {
			l.realAtRest.Lock()
			s, err := daemon.sample(ctx)
			l.realAtRest.Unlock()
			if err != nil {
				return err
			}
			if history[d] = append(history[d], s); i%int(time.Minute/samplePeriod) == 0 {
				b.Logf("%s: %s", daemon.name, s)
			}
		}
	}
	last, err := l.LeaderMetrics(ctx)
	if err != nil {
		return err
	}
	const term = "bulkhead_raft_term"
	b.Figure(measure.Figure{Name: "elections, which make a new leader seem to grow", Unit: "terms", Runs: []float64{last[term] - first[term]}})
	judge(b, daemons, history)
	return l.tally.record(b, before, time.Since(began))
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
