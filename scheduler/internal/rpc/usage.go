package rpc

import (
	"cmp"
	"context"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// These bound how much one call looks through for its page. Sessions are read under the state's lock.
const (
	maxRecordsSearched  = 20_000
	maxSessionsSearched = 4096
)

type usageService struct{ *Backend }

// newUsageFilter is a filter of sessions, since it must refuse the same things.
func newUsageFilter(caller authz.Caller, f *pb.UsageFilter) (filter, error) {
	sessions := &pb.SessionFilter{Tenant: f.GetTenant(), Pool: f.GetPool(), Labels: f.GetLabels()}
	if f.GetSession() != "" {
		sessions.Ids = []string{f.GetSession()}
	}
	return newFilter(caller, sessions)
}

func (f filter) matchesUsage(record *pb.UsageRecord) bool {
	return f.matchesLabels(record.GetLabels()) && f.caller.OwnsPool(record.GetPool()) && (len(f.ids) == 0 || f.ids[record.GetSession()]) &&
		unsetOr(f.GetTenant(), record.GetTenant()) && unsetOr(f.GetPool(), record.GetPool())
}

func (v usageService) ListUsage(ctx context.Context, request *pb.ListUsageRequest) (*pb.ListUsageResponse, error) {
	f, err := newUsageFilter(authz.CallerOf(ctx), request.GetFilter())
	if err != nil {
		return nil, err
	}
	var ledger state.Ledger
	v.State.Read(func(s *state.State) {
		ledger = s.Ledger(cmp.Or(f.caller.Tenant, f.GetTenant(), fleet.TenantOf(f.GetPool())))
	})
	cursor, incompleteUntil, err := ledger.Seek(request.GetCursor(), request.GetSkipGap())
	if err != nil {
		return nil, err
	}
	page, searched := &pb.ListUsageResponse{}, 0
	if !incompleteUntil.IsZero() {
		page.IncompleteUntil = timestamppb.New(incompleteUntil)
	}
	for next, record := range ledger.After(cursor) {
		written := record.GetEndTime().AsTime()
		if request.Until != nil && !written.Before(request.Until.AsTime()) { // So are all that follow.
			break
		}
		if page.More = len(page.Records) == pageSize(request.GetPageSize()) || searched == maxRecordsSearched; page.More {
			break
		}
		if f.matchesUsage(record) && !written.Before(request.GetSince().AsTime()) {
			page.Records = append(page.Records, record)
		}
		cursor, searched = next, searched+1
	}
	page.Cursor = cursor.String()
	return page, nil
}

func (v usageService) ListLiveUsage(ctx context.Context, request *pb.ListLiveUsageRequest) (*pb.ListLiveUsageResponse, error) {
	f, err := newUsageFilter(authz.CallerOf(ctx), request.GetFilter())
	if err != nil {
		return nil, err
	}
	after, err := parsePageToken(request.GetPageToken())
	if err != nil {
		return nil, err
	}
	page, searched := &pb.ListLiveUsageResponse{}, 0
	v.State.Read(func(s *state.State) {
		now := time.Now()
		for session := range f.candidates(s, after) {
			if len(page.Records) == pageSize(request.GetPageSize()) || searched == maxSessionsSearched {
				page.NextPageToken = pageToken(after)
				return
			}
			if after, searched = session.Sequence, searched+1; !f.matches(s, session) {
				continue
			}
			if record := s.LiveUsage(session, now); record != nil {
				page.Records = append(page.Records, record)
			}
		}
	})
	return page, nil
}
