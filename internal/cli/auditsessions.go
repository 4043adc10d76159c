package cli

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
)

// activity is what a search has found of one session. Events that were only counted are included.
type activity struct {
	Session string    `json:"session"`
	Pool    string    `json:"pool"`
	Node    string    `json:"node"`
	Events  uint64    `json:"events"`
	Denials uint64    `json:"denials"`
	Trips   uint64    `json:"trips"`
	First   time.Time `json:"first"`
	Last    time.Time `json:"last"`
	// Rules counts the denials and trips by what refused them.
	Rules map[string]uint64 `json:"rules"`
}

func (s *activity) add(event *pb.AuditEvent) {
	count := uint64(1)
	if event.GetKind() == audit.KindDropped {
		count = event.GetCount()
	}
	s.Pool, s.Node, s.Last = cmp.Or(s.Pool, event.GetPool()), cmp.Or(s.Node, event.GetNode()), event.GetTime().AsTime()
	s.Events += count
	switch {
	case event.GetKind() == audit.KindTripwire:
		s.Trips++
	case event.GetOutcome() == audit.Denied:
		s.Denials += count
	default:
		return
	}
	if event.GetRule() != "" {
		s.Rules[event.GetRule()]++
	}
}

func bySuspicion(a, b *activity) int {
	return cmp.Or(cmp.Compare(b.Trips, a.Trips), cmp.Compare(b.Denials, a.Denials), cmp.Compare(b.Events, a.Events), strings.Compare(a.Session, b.Session))
}

// searchBySession keeps one page of records at a time.
func (a *app) searchBySession(ctx context.Context, filter *pb.SearchAuditRequest, limit uint) error {
	byID := map[string]*activity{}
	for more := true; more; more = filter.PageToken != "" {
		filter.PageSize = maxPageSize
		found, err := a.client.Audit.SearchAudit(ctx, filter)
		if err != nil {
			return err
		}
		for _, record := range found.GetRecords() {
			if event := record.GetEvent(); event.GetSession() != "" {
				if byID[event.GetSession()] == nil {
					byID[event.GetSession()] = &activity{Session: event.GetSession(), First: event.GetTime().AsTime(), Rules: map[string]uint64{}}
				}
				byID[event.GetSession()].add(event)
			}
		}
		filter.PageToken = found.GetNextPageToken()
	}
	sessions := slices.AppendSeq([]*activity{}, maps.Values(byID))
	slices.SortFunc(sessions, bySuspicion)
	if limit > 0 {
		sessions = sessions[:min(limit, uint(len(sessions)))]
	}
	return a.print(map[string]any{"sessions": sessions}, func(p *page) {
		p.row("SESSION", "POOL", "NODE", "TRIPS", "DENIALS", "EVENTS", "LAST", "RULES")
		for _, s := range sessions {
			p.row(s.Session, s.Pool, s.Node, s.Trips, s.Denials, s.Events, s.Last.Format(time.RFC3339), formatWords(slices.Sorted(maps.Keys(s.Rules))))
		}
	})
}
