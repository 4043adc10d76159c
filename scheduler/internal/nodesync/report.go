package nodesync

import (
	"context"
	"slices"

	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// Report commits endings before it confirms receipts, so that a confirmed revoke shows its sessions revoked.
func (v *Service) Report(ctx context.Context, request *wire.ReportRequest) (*wire.ReportResponse, error) {
	if request.GetTraffic() != nil {
		return &wire.ReportResponse{}, v.reportTraffic(ctx, request.GetTraffic())
	}
	if len(request.GetTrips()) > 0 {
		return &wire.ReportResponse{}, v.reportTrips(ctx, request.GetTrips())
	}
	caller := authz.CallerOf(ctx)
	if isGateway(ctx) {
		return v.reportGateway(caller, request.GetProgress())
	}
	news := &wire.ReportSessions{Node: caller.Name}
	v.State.Read(func(s *state.State) {
		seen := map[string]bool{}
		for _, status := range request.GetSessions() {
			if s.IsNews(caller.Name, status) && !seen[status.GetSession()] {
				seen[status.GetSession()] = true
				news.Sessions = append(news.Sessions, bounded(status))
			}
		}
	})
	if len(news.Sessions) > 0 {
		if _, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_ReportSessions{ReportSessions: news}}); err != nil {
			return nil, err
		}
	}

	var progress *wire.Progress
	v.State.Read(func(s *state.State) {
		progress = plausible(request.GetProgress(), s.Position())
		// A revoked node is told no positions. With no VM left, it has nothing more to stop.
		if node, err := s.Node(caller.Name); err == nil && node.Empty() {
			progress = &wire.Progress{Frozen: s.Position(), Destroyed: s.Position(), Thawed: s.Position()}
		}
	})
	v.Receipts.Advance(caller.Name, progress)
	return &wire.ReportResponse{}, nil
}

// ConfirmErasure checks before it proposes, so that a node that was not released cannot grow the log.
func (v *Service) ConfirmErasure(ctx context.Context, _ *wire.ConfirmErasureRequest) (*wire.ConfirmErasureResponse, error) {
	erasure, err := state.Query(v.State, func(s *state.State) (*wire.RecordErasure, error) {
		node, err := authz.CallerOf(ctx).Node(s)
		if err != nil {
			return nil, err
		}
		erasure := &wire.RecordErasure{Name: node.Name, KeyHash: node.KeyHash}
		return erasure, s.CheckErasure(erasure)
	})
	if err != nil {
		return nil, err
	}
	if _, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_RecordErasure{RecordErasure: erasure}}); err != nil {
		return nil, err
	}
	v.Presence.Forget(erasure.GetName())
	return &wire.ConfirmErasureResponse{}, nil
}

// plausible drops any position that is yet to come, which would confirm stops before they are made,
// and any of another epoch, which may be of a history that has lost them.
func plausible(claimed *wire.Progress, now *wire.Position) *wire.Progress {
	past := func(position *wire.Position) *wire.Position {
		if position.GetEpoch() != now.GetEpoch() || position.Compare(now) > 0 {
			return nil
		}
		return &wire.Position{Epoch: position.GetEpoch(), Index: position.GetIndex()}
	}
	return &wire.Progress{Frozen: past(claimed.GetFrozen()), Destroyed: past(claimed.GetDestroyed()), Thawed: past(claimed.GetThawed())}
}

func bounded(status *wire.SessionStatus) *wire.SessionStatus {
	copied := &wire.SessionStatus{Session: status.GetSession(), Started: status.GetStarted()}
	if slices.Contains(isolations, status.GetIsolation()) {
		copied.Isolation = status.GetIsolation()
	}
	if parked := status.GetParked(); parked != nil {
		copied.Parked = &wire.Parked{Wakes: parked.GetWakes(), Wake: parked.GetWake()}
	}
	if outcome := status.GetOutcome(); outcome != nil {
		copied.Outcome = &wire.Outcome{ExitCode: outcome.ExitCode, Failure: transport.Clip(outcome.GetFailure(), maxTextBytes)}
		copied.Outcome.EvidenceKept, copied.Outcome.EvidenceFailure = outcome.GetEvidenceKept(), transport.Clip(outcome.GetEvidenceFailure(), maxTextBytes)
		copied.Outcome.Artifacts = boundedExports(outcome.GetArtifacts())
	}
	return copied
}
