package churn

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/outage"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/rig"
)

// These are the daemons' own limits.
const (
	keptSessions  = 10_000
	keptLogs      = 1000
	keptSnapshots = 2
)

// awaitLimits returns once all that is meant to grow up to a limit has reached it.
func (l *load) awaitLimits(ctx context.Context, b *measure.Bench) error {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Minute)
	defer cancel()
	began, logged := time.Now(), ""
	err := rig.Poll(ctx, samplePeriod, func() error {
		values, err := l.LeaderMetrics(ctx)
		if err != nil {
			return err
		}
		snapshots, _ := outage.SnapshotWrite.Between(nil, values)
		var growing []string
		for name, reached := range map[string]bool{
			"ended sessions":       l.tally[exits].Load() > keptSessions,
			"snapshots":            snapshots > keptSnapshots,
			"usage records":        values["bulkhead_fleet_usage_dropped_timestamp_seconds"] > 0,
			"the audit trail":      values["bulkhead_audit_evicted_records_total"] > 0,
			"receipts of sessions": l.isDropped(ctx, &l.firstNarrow),
			"receipts of pools":    l.isDropped(ctx, &l.firstWide),
			"the real node's logs": l.tally[commands].Load() > keptLogs,
		} {
			if !reached {
				growing = append(growing, name)
			}
		}
		if slices.Sort(growing); len(growing) == 0 {
			return nil
		}
		if err = fmt.Errorf("these are under their limits: %s", strings.Join(growing, ", ")); err.Error() != logged {
			logged = err.Error()
			b.Logf("after %.0f s %s", time.Since(began).Seconds(), logged)
		}
		return err
	})
	b.Figure(measure.Figure{Name: "the warm-up", Unit: "minutes", Runs: []float64{time.Since(began).Minutes()}})
	return err
}

func (l *load) isDropped(ctx context.Context, receipt *atomic.Pointer[string]) bool {
	id := receipt.Load()
	if id == nil {
		return false
	}
	_, err := l.Client.Stops.GetReceipt(ctx, &pb.GetReceiptRequest{Id: *id, Wait: durationpb.New(0)})
	return connect.CodeOf(err) == connect.CodeNotFound
}
