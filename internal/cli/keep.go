package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func isCapturing(party *pb.Party) bool { return party.Capturing > 0 }

// awaitCaptures goes on past a revoke's deadline, which promises only the freeze, for as long as nodes
// answer that they are at work. It returns the latest receipt that it has.
func (a *app) awaitCaptures(ctx context.Context, receipt *pb.Receipt) *pb.Receipt {
	said := map[string]bool{}
	say := func(format string, args ...any) {
		if note := fmt.Sprintf(format, args...); !said[note] {
			said[note] = true
			a.notef("%s", note)
		}
	}
	for slices.ContainsFunc(receipt.Parties, isCapturing) {
		for _, party := range receipt.Parties {
			if !isCapturing(party) {
				continue
			}
			say("node %s has frozen its sessions for good, and destroys each once it is captured; still waiting", party.Name)
			list, err := a.client.Evidence.ListEvidence(ctx, &pb.ListEvidenceRequest{Node: party.Name})
			if err != nil || len(list.UnreachableNodes) > 0 {
				return receipt
			}
			for _, e := range list.Evidence {
				if e.Problem != "" {
					say("node %s cannot keep session %s: %s", e.Node, e.Session, e.Problem)
					say("it tries again until %s, and then destroys the VM; `bulkhead session capture %s` works until then", formatTime(e.ExpiresAt), e.Session)
				}
			}
		}
		select {
		case <-time.After(a.explainEvery):
		case <-ctx.Done():
			return receipt
		}
		latest, err := a.client.Stops.GetReceipt(ctx, &pb.GetReceiptRequest{Id: receipt.Id})
		if err != nil {
			return receipt
		}
		receipt = latest
	}
	return receipt
}

// reportEvidence follows a confirmed revoke, and fails unless each session that had run was kept.
func (a *app) reportEvidence(ctx context.Context, receipt *pb.Receipt) error {
	filter := &pb.SessionFilter{States: []string{api.SessionRevoked, api.SessionLost}}
	switch name := receipt.Scope.GetName(); receipt.Scope.GetKind() {
	case api.ScopeSession:
		filter = &pb.SessionFilter{Ids: []string{name}}
	case api.ScopePool:
		filter.Pool = name
	case api.ScopeTenant:
		filter.Tenant = name
	}
	sessions, _, err := fetchPages(0, func(size uint32, token string) ([]*pb.Session, string, error) {
		response, err := a.client.Sessions.ListSessions(ctx, &pb.ListSessionsRequest{Filter: filter, PageSize: size, PageToken: token})
		return response.GetSessions(), response.GetNextPageToken(), err
	})
	if err != nil {
		return fmt.Errorf("the revoke is confirmed, but cannot tell what was kept: %w; see `bulkhead evidence list`", err)
	}
	kept := 0
	for _, session := range sessions {
		switch earlier := session.EndedAt.AsTime().Before(receipt.AcknowledgedAt.AsTime()); {
		case earlier && len(filter.Ids) == 0:
		case session.Evidence == api.EvidenceKept:
			kept++
		case session.Evidence == api.EvidenceFailed:
			err = errors.Join(err, fmt.Errorf("session %s was %s", session.Id, session.Reason))
		case session.StartedAt != nil:
			err = errors.Join(err, fmt.Errorf("no evidence of session %s was kept: it had ended, or been revoked, before", session.Id))
		}
	}
	a.notef("evidence of %s is kept; see `bulkhead evidence list`", plural(kept, "session"))
	return err
}
