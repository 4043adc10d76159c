package pause

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/outage"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/rig"
)

const (
	clients  = 64
	lifetime = time.Second
	// leastAccepted is the share of the load that must have been taken for a run to count.
	leastAccepted = 0.9
)

// withCreate gives use a function that creates one session, for the load's tenants and over its clients in turn.
func (f *fleet) withCreate(ctx context.Context, use func(create func(context.Context) error) error) error {
	var serial atomic.Int64
	return f.WithClients(ctx, clients, func(connected []*api.Client) error {
		return use(func(ctx context.Context) error {
			i := int(serial.Add(1))
			_, err := connected[i%clients].Sessions.CreateSessions(ctx, &pb.CreateSessionsRequest{Sessions: []*pb.SessionSpec{rig.SessionSpec(rig.PoolName(i))}})
			return err
		})
	})
}

// findPeak returns creates a second.
func (f *fleet) findPeak(ctx context.Context) (rate float64, _ error) {
	err := f.withCreate(ctx, func(create func(context.Context) error) error {
		began := time.Now()
		var calls errgroup.Group
		calls.SetLimit(clients)
		for range f.peakCreates {
			calls.Go(func() error { return create(ctx) })
		}
		if err := calls.Wait(); err != nil {
			return err
		}
		err := rig.Poll(ctx, 5*time.Millisecond, func() error {
			if started := f.ends.Len(); started < f.peakCreates {
				return fmt.Errorf("%d of %d sessions have started", started, f.peakCreates)
			}
			return nil
		})
		rate = float64(f.peakCreates) / time.Since(began).Seconds()
		return err
	})
	if err != nil {
		return 0, err
	}
	f.bench.Logf("the peak is %.0f creates a second", rate)
	return rate, f.clearLoad(ctx)
}

func (f *fleet) clearLoad(ctx context.Context) error {
	err := rig.SlowlyUntil(ctx, func() error {
		f.ends.End(0)
		values, err := f.LeaderMetrics(ctx)
		if err == nil && values.Sum("bulkhead_fleet_sessions", `"pending"`)+values.Sum("bulkhead_fleet_sessions", `"starting"`)+values.Sum("bulkhead_fleet_sessions", `"running"`) != float64(f.sessions()) {
			err = errors.New("the load's sessions have not all ended")
		}
		return err
	})
	if err != nil {
		return err
	}
	return f.AwaitRunning(ctx, f.sessions())
}

// loaded is what was measured under the load.
type loaded struct {
	samples
	// accepted is in creates a second.
	accepted                    float64
	snapshotCopy, snapshotWrite time.Duration
}

func (f *fleet) sampleUnderLoad(ctx context.Context, rate float64) (l loaded, _ error) {
	err := f.withCreate(ctx, func(create func(context.Context) error) error {
		var accepted atomic.Int64
		done := make(chan struct{})
		load, ctx := errgroup.WithContext(ctx)
		load.Go(func() error {
			return rig.Pace(ctx, done, rate, func() error { defer accepted.Add(1); return create(ctx) })
		})
		load.Go(func() error {
			return rig.Pace(ctx, done, 100, func() error { f.ends.End(lifetime); return nil })
		})
		load.Go(func() (err error) {
			defer close(done)
			time.Sleep(lifetime) // Until as many end as start.
			l, err = f.sampleMeanwhile(ctx, &accepted)
			return err
		})
		return load.Wait()
	})
	if err != nil {
		return l, err
	}
	f.bench.Logf("meanwhile %.0f creates a second were accepted", l.accepted)
	if l.accepted < leastAccepted*rate && !f.bench.Quick {
		return l, fmt.Errorf("the load was %.0f creates a second, and should have been %.0f", l.accepted, rate)
	}
	return l, f.clearLoad(ctx)
}

// sampleMeanwhile lasts until the leader has written a snapshot, too.
func (f *fleet) sampleMeanwhile(ctx context.Context, accepted *atomic.Int64) (l loaded, _ error) {
	before, err := f.LeaderMetrics(ctx)
	if err != nil {
		return l, err
	}
	began, had := time.Now(), accepted.Load()
	if l.samples, err = f.sample(ctx, "loaded", f.p99Samples); err != nil {
		return l, err
	}
	l.accepted = float64(accepted.Load()-had) / time.Since(began).Seconds()
	return l, rig.SlowlyUntil(ctx, func() error {
		after, err := f.LeaderMetrics(ctx)
		if err != nil {
			return err
		}
		var written int
		_, l.snapshotCopy = outage.SnapshotCopy.Between(before, after)
		if written, l.snapshotWrite = outage.SnapshotWrite.Between(before, after); written == 0 {
			return errors.New("the leader has written no snapshot")
		}
		return nil
	})
}
