package reconcile

import (
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// These bound one report. The rest follow once the servers have taken it.
const (
	maxStatuses     = 1000
	maxOutcomeBytes = 2 << 20
)

// News has a value whenever Report may have something new to say.
func (r *Reconciler) News() <-chan struct{} { return r.news }

func (r *Reconciler) announce() {
	select {
	case r.news <- struct{}{}:
	default:
	}
}

// Report returns all that the servers have not yet shown that they know, so losing one is harmless.
func (r *Reconciler) Report() *wire.ReportRequest {
	r.mu.Lock()
	defer r.mu.Unlock()
	report := &wire.ReportRequest{Progress: &wire.Progress{Frozen: r.progress.frozen, Destroyed: r.progress.destroyed, Thawed: r.progress.thawed}}
	var size int
	for id, s := range r.sessions {
		parked := r.parkedStatus(s)
		if s.outcome == nil && parked == nil && (!s.started || s.assignment.GetStarted()) {
			continue
		}
		if size += proto.Size(s.outcome); len(report.Sessions) == maxStatuses || size > maxOutcomeBytes {
			report.Progress.Destroyed = nil
			break
		}
		report.Sessions = append(report.Sessions, &wire.SessionStatus{Session: id, Started: s.started, Isolation: s.isolation, Outcome: s.outcome, Parked: parked})
	}
	return report
}
