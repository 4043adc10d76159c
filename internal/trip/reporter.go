package trip

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/rs/zerolog"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/lease"
	"github.com/bulkhead-fleet/bulkhead/internal/metrics"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

const (
	// MaxPerReport is how many trips one call to the servers may carry.
	MaxPerReport = 32
	// maxLogged bounds the trips that stopped nothing and wait to be reported. Stops need no bound:
	// a session has at most one for each tripwire.
	maxLogged   = 256
	callTimeout = 10 * time.Second
)

// Servers is the part of the sync protocol that takes trips.
type Servers interface {
	Report(context.Context, *wire.ReportRequest) (*wire.ReportResponse, error)
}

// Reporter serves all the watches of one node or gateway.
type Reporter struct {
	trail audit.Recorder
	log   zerolog.Logger
	news  chan struct{}

	mu            sync.Mutex
	stops, logged []*wire.TripReport
	totals        map[string]uint64
}

// NewReporter tells the servers nothing until Run.
func NewReporter(trail audit.Recorder, log zerolog.Logger) *Reporter {
	r := &Reporter{trail: audit.OrDiscard(trail), log: log, news: make(chan struct{}, 1), totals: map[string]uint64{}}
	for _, name := range fleet.TripwireNames() {
		r.totals[name] = 0
	}
	return r
}

// Collect adds the metrics of a "node" or a "gateway".
func (r *Reporter) Collect(s metrics.Scrape, daemon string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s.Counters(daemon+"_trips_total", "Trips that were seen here, whatever their action.", "tripwire", r.totals)
	s.Gauge(daemon+"_unreported_stops", "Stops by tripwires that are enforced here, and that the servers have yet to hear of.", float64(len(r.stops)))
}

func (r *Reporter) report(at time.Time, subject Subject, report *wire.TripReport, action string) {
	r.mu.Lock()
	r.totals[report.GetTripwire()]++
	r.mu.Unlock()
	r.enqueue(report)
	r.trail.Record(&pb.AuditEvent{
		Time: timestamppb.New(at), Kind: audit.KindTripwire, Action: action, Outcome: audit.Denied, Rule: report.GetTripwire(), Reason: report.GetReason(),
		Session: subject.Session, Pool: subject.Pool, Node: subject.Node, Traceparent: subject.Traceparent,
	})
	r.log.Warn().Str("event", "tripwire").Str("session", subject.Session).Str("pool", subject.Pool).
		Str("tripwire", report.GetTripwire()).Str("action", action).Msg(report.GetReason())
}

func (r *Reporter) enqueue(report *wire.TripReport) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case report.GetStopped() && !slices.Contains(r.stops, report):
		r.stops = append(r.stops, report)
	case !report.GetStopped() && len(r.logged) < maxLogged:
		r.logged = append(r.logged, report)
	}
	select {
	case r.news <- struct{}{}:
	default:
	}
}

// Run reports until ctx ends, or the caller turns out to be revoked.
func (r *Reporter) Run(ctx context.Context, servers Servers) error {
	for {
		select {
		case <-r.news:
		case <-ctx.Done():
			return nil
		}
		if err := lease.Retry(ctx, r.log, "report a trip", func(ctx context.Context) error { return r.flush(ctx, servers) }); err != nil {
			return err
		}
	}
}

func (r *Reporter) flush(ctx context.Context, servers Servers) error {
	for {
		queue, batch := r.next()
		if len(batch) == 0 {
			return nil
		}
		call, cancel := context.WithTimeout(ctx, callTimeout)
		_, err := servers.Report(call, &wire.ReportRequest{Trips: batch})
		cancel()
		if err != nil {
			return err
		}
		r.mu.Lock()
		*queue = slices.Delete(*queue, 0, len(batch))
		r.mu.Unlock()
	}
}

// next returns the start of a queue. Stops go first.
func (r *Reporter) next() (queue *[]*wire.TripReport, batch []*wire.TripReport) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if queue = &r.stops; len(r.stops) == 0 {
		queue = &r.logged
	}
	return queue, slices.Clone((*queue)[:min(len(*queue), MaxPerReport)])
}
