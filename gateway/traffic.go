package gateway

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"time"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/internal/lease"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

const (
	// trafficPeriod is how much counting a crash can lose.
	trafficPeriod = 5 * time.Second
	// lastTraffic is how long a gateway that is stopping tries to report the rest. It outlasts an election.
	lastTraffic = 5 * time.Second
)

// trafficReporter tells the servers what the proxy has passed on, for billing. It repeats a report
// until that is answered, and they count each mark once.
type trafficReporter struct {
	take func() (_ []*wire.SessionTraffic, more bool)
	send func(context.Context, *wire.ReportRequest) (*wire.ReportResponse, error)
	log  zerolog.Logger

	run, sequence uint64
	unanswered    *wire.TrafficReport
}

func (g *gateway) newTrafficReporter() *trafficReporter {
	var run [8]byte
	rand.Read(run[:])
	return &trafficReporter{take: g.proxy.TakeTraffic, send: g.uplink.Sync.Report, log: g.Log, run: binary.BigEndian.Uint64(run[:])}
}

func (r *trafficReporter) keepReporting(ctx context.Context) error {
	for {
		select {
		case <-time.After(trafficPeriod):
		case <-ctx.Done():
			return ctx.Err()
		}
		if err := r.flush(ctx); err != nil {
			return err
		}
	}
}

// finish is called once nothing is forwarded any more, and keepReporting has returned.
func (r *trafficReporter) finish(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), lastTraffic)
	defer cancel()
	if err := r.flush(ctx); err != nil {
		r.log.Warn().Err(err).Msg("cannot report the last bytes that were passed on, so they will not be billed")
	}
}

func (r *trafficReporter) flush(ctx context.Context) error {
	for more := true; more; {
		if r.unanswered == nil {
			var sessions []*wire.SessionTraffic
			if sessions, more = r.take(); len(sessions) == 0 {
				continue
			}
			r.sequence++
			r.unanswered = &wire.TrafficReport{Mark: &wire.TrafficMark{Run: r.run, Sequence: r.sequence}, Sessions: sessions}
		}
		err := lease.RetryCall(ctx, r.log, "report traffic", func(ctx context.Context) error {
			_, err := r.send(ctx, &wire.ReportRequest{Traffic: r.unanswered})
			return err
		})
		if err != nil {
			return err
		}
		r.unanswered = nil
	}
	return nil
}
