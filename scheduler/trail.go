package scheduler

import (
	"context"

	"github.com/bulkhead-fleet/bulkhead/internal/metrics"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/auditserver"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/auditstore"
)

const auditDir = "audit"

func (s *server) openTrail() error {
	trail, err := auditserver.Open(auditserver.Config{
		Dir: s.path(auditDir), ID: s.membership.GetId(), Limits: auditstore.Limits(s.AuditLimits), SpoolBytes: s.AuditSpoolBytes, State: s.state, Keyring: s.ring, Log: s.Log,
	})
	if err == nil {
		s.audit = trail.Spool
		s.trail.Store(trail)
	}
	return err
}

func (s *server) closeTrail() {
	if trail := s.trail.Load(); trail != nil {
		trail.Close()
	}
}

func (s *server) collectTrail(scrape metrics.Scrape) { s.trail.Load().Collect(scrape) }

// runTrail returns a context that ends a moment after ctx, once the server's last records have had their chance.
func (s *server) runTrail(ctx context.Context) (_ context.Context, stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	after, done := context.WithCancel(context.WithoutCancel(ctx))
	go func() {
		defer done()
		s.trail.Load().Run(ctx, s.cluster)
	}()
	return after, func() {
		cancel()
		<-after.Done()
	}
}
