// Package outage kills and restarts a fleet's servers, and times what follows, for both `make bench` and `make scale`.
package outage

import (
	"context"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/rig"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/scrape"
)

// Probe returns how long a pause of an empty pool takes to be acknowledged, and lifts it.
func Probe(ctx context.Context, f *rig.Fleet) (time.Duration, error) {
	request := &pb.StopRequest{Scope: &pb.Scope{Kind: api.ScopePool, Name: rig.EmptyPool}, Wait: durationpb.New(0)}
	began := time.Now()
	if _, err := f.Client.Stops.Pause(ctx, request); err != nil {
		return 0, err
	}
	took := time.Since(began)
	_, err := f.Client.Stops.Resume(ctx, request)
	return took, err
}

// Recovery is how long after an outage began a pause was acknowledged, and every node had a new lease.
type Recovery struct{ Acknowledged, Renewed time.Duration }

// AwaitService times the end of an outage. The servers that it is about must be dead by now.
func AwaitService(ctx context.Context, f *rig.Fleet, leases *Leases, began time.Time) (Recovery, error) {
	dead, asked := host.Uptime(), time.Since(began)
	took, err := Probe(ctx, f)
	if err == nil {
		err = leases.AwaitRenewed(ctx, dead)
	}
	return Recovery{asked + took, time.Since(began)}, err
}

// KillLeader returns once the other servers have taken over.
func KillLeader(ctx context.Context, f *rig.Fleet, leases *Leases) (killed *rig.Server, _ Recovery, err error) {
	if killed, _, err = f.Roles(ctx); err != nil {
		return nil, Recovery{}, err
	}
	began := time.Now()
	killed.Kill()
	recovery, err := AwaitService(ctx, f, leases, began)
	return killed, recovery, err
}

// Restart starts a server that was killed. It returns how long that took to be ready, and its metrics then.
func Restart(ctx context.Context, s *rig.Server) (time.Duration, scrape.Values, error) {
	began := time.Now()
	if err := s.Start(); err != nil {
		return 0, nil, err
	}
	if err := s.AwaitReady(ctx); err != nil {
		return 0, nil, err
	}
	took := time.Since(began)
	values, err := scrape.Metrics(ctx, s.Metrics)
	return took, values, err
}

// A Step is something that a server does with snapshots, and times.
type Step string

// No entry is applied during SnapshotCopy. SnapshotWrite runs in the background.
const (
	SnapshotCopy  Step = "snapshot_copy"
	SnapshotWrite Step = "snapshot_write"
	SnapshotLoad  Step = "restore"
)

// Between returns how often a server took the step between two scrapes, and the mean time. Before may be nil.
func (s Step) Between(before, after scrape.Values) (times int, mean time.Duration) {
	rise := func(suffix string) float64 {
		name, label := "bulkhead_raft_duration_seconds"+suffix, `step="`+string(s)+`"`
		return after.Sum(name, label) - before.Sum(name, label)
	}
	return int(rise("_count")), time.Duration(rise("_sum") / max(1, rise("_count")) * float64(time.Second))
}
