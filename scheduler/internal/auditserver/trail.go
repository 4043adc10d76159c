// Package auditserver is the servers' part in the audit trail. The leader takes each producer's records,
// confirms them once another server has them too, anchors the chains in the log, and answers readers.
package auditserver

import (
	"context"
	"errors"
	"net/http"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"connectrpc.com/connect"
	"github.com/rs/zerolog"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit/spool"
	"github.com/bulkhead-fleet/bulkhead/internal/metrics"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/auditstore"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/cluster"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/keyring"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	// anchorPeriod is also how often each server deletes what has expired.
	anchorPeriod = 10 * time.Second
	// lastWords is how long a server that is stopping waits for its own records to be shipped.
	lastWords = 500 * time.Millisecond
)

// Config describes one server.
type Config struct {
	Dir string
	// ID is the server's in the cluster.
	ID         string
	Limits     auditstore.Limits
	SpoolBytes int
	State      *state.Store
	Keyring    *keyring.Keyring
	Log        zerolog.Logger
}

// Trail is what lasts from one term to the next.
type Trail struct {
	Config
	// Spool records the server's own events.
	Spool *spool.Spool

	opened time.Time
	store  *auditstore.Store
	leader atomic.Pointer[leader]

	evicted, disowned atomic.Uint64
}

// Open must be followed by Close.
func Open(config Config) (*Trail, error) {
	store, err := auditstore.Open(config.Dir, config.Limits)
	if err != nil {
		return nil, err
	}
	t := &Trail{Config: config, opened: time.Now(), store: store}
	t.Spool, err = spool.Open(spool.Config{
		Dir: filepath.Join(config.Dir, "spool"), Writer: "server/" + cluster.NameOf(config.ID), MaxBytes: config.SpoolBytes, Log: config.Log,
	})
	return t, err
}

// Close writes the last of the server's own events to its spool.
func (t *Trail) Close() { t.Spool.Close() }

// Run ships the server's own records, and deletes what has expired, until ctx ends. The cluster
// should outlast it, for the last records to get away.
func (t *Trail) Run(ctx context.Context, c *cluster.Cluster) {
	defer t.Spool.Ship(toLeader{t, wireconnect.NewTrailServiceClient(c, transport.BaseURL)})(lastWords)
	for transport.Sleep(ctx, anchorPeriod) {
		// A server that is still replaying its log would take anchored chains for abandoned ones.
		if c.CatchUp(ctx) == nil {
			t.sweep()
		}
	}
}

// now is retention's clock. It does not follow the wall clock forward, where one wrong step would expire everything.
func (t *Trail) now() time.Time {
	wall := time.Now().Round(0)
	if steady := t.opened.Round(0).Add(time.Since(t.opened)); steady.Before(wall) {
		return steady
	}
	return wall
}

func (t *Trail) sweep() {
	if err := t.store.Sweep(t.anchors, t.now()); err != nil {
		t.Log.Error().Err(err).Msg("cannot delete expired audit records")
	}
}

type toLeader struct {
	trail  *Trail
	remote spool.Servers
}

func (to toLeader) ShipTrail(ctx context.Context, request *wire.ShipTrailRequest) (*wire.ShipTrailResponse, error) {
	if l := to.trail.leader.Load(); l != nil {
		return l.take(ctx, request.GetPiece(), nil)
	}
	return to.remote.ShipTrail(ctx, request)
}

func (t *Trail) anchors() (anchors map[string]*pb.AuditAnchor) {
	t.State.Read(func(s *state.State) { anchors = s.AuditAnchors() })
	return anchors
}

func (t *Trail) anchor(producer string) (anchor *pb.AuditAnchor) {
	t.State.Read(func(s *state.State) { anchor = s.AuditAnchor(producer) })
	return anchor
}

// Mount adds what every server answers itself.
func (t *Trail) Mount(mux *http.ServeMux, options connect.HandlerOption) {
	mux.Handle(wireconnect.NewTrailCopyServiceHandler(copyService{t}, options))
}

// Collect adds the trail's metrics to a scrape. A nil trail has none.
func (t *Trail) Collect(s metrics.Scrape) {
	if t == nil {
		return
	}
	t.Spool.Collect(s)
	s.Gauge("audit_store_bytes", "The size of this server's copy of the audit trail.", float64(t.store.Size()))
	s.Counter("audit_evicted_records_total", "Audit records that this server, as leader, gave up for want of room.", float64(t.evicted.Load()))
	s.Counter("audit_disowned_records_total", "Audit records that this server, as leader, found not to be their producer's to make.", float64(t.disowned.Load()))
}

// together runs work for each index, a few at a time, so that their fsyncs overlap.
func together(count int, work func(i int) error) error {
	var running sync.WaitGroup
	slots, failures := make(chan struct{}, 16), make([]error, count)
	for i := range count {
		slots <- struct{}{}
		running.Go(func() {
			failures[i] = work(i)
			<-slots
		})
	}
	running.Wait()
	return errors.Join(failures...)
}
