package cli

import (
	"context"
	"errors"
	"fmt"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func renderCaptures(p *page, receipt *pb.Receipt) {
	var left int
	for _, party := range receipt.Parties {
		left += int(party.Capturing)
	}
	if left > 0 {
		p.gap()
		p.linef("Frozen for good, and to be destroyed once captured: %s. See `bulkhead evidence list`.", plural(left, "VM"))
	}
}

// awaitCaptures follows a confirmed revoke, for as long as nodes answer that they are at work.
func (a *app) awaitCaptures(ctx context.Context, receiptID string) {
	said := map[string]bool{}
	say := func(format string, args ...any) {
		if note := fmt.Sprintf(format, args...); !said[note] {
			said[note] = true
			a.notef("%s", note)
		}
	}
	for {
		receipt, err := a.client.Stops.GetReceipt(ctx, &pb.GetReceiptRequest{Id: receiptID})
		if err != nil {
			return
		}
		atWork := false
		for _, party := range receipt.Parties {
			if party.Capturing == 0 {
				continue
			}
			list, err := a.client.Evidence.ListEvidence(ctx, &pb.ListEvidenceRequest{Node: party.Name})
			if err != nil || len(list.UnreachableNodes) > 0 {
				continue
			}
			atWork = true
			say("waiting for node %s to capture its VMs; it goes on if you stop waiting", party.Name)
			for _, e := range list.Evidence {
				if e.Problem != "" {
					say("node %s cannot keep session %s: %s", e.Node, e.Session, e.Problem)
					say("it tries again until %s, and then destroys the VM; `bulkhead session capture %s` works until then", formatTime(e.ExpiresAt), e.Session)
				}
			}
		}
		if !atWork {
			return
		}
		if !sleep(ctx, a.explainEvery) {
			return
		}
	}
}

// reportEvidence follows a confirmed revoke, and fails unless each session that had run was kept.
func (a *app) reportEvidence(ctx context.Context, receipt *pb.Receipt) error {
	filter := &pb.SessionFilter{States: []string{api.SessionStopping, api.SessionRevoked, api.SessionLost}}
	switch name := receipt.Scope.GetName(); receipt.Scope.GetKind() {
	case api.ScopeSession:
		filter = &pb.SessionFilter{Ids: []string{name}}
	case api.ScopePool:
		filter.Pool = name
	case api.ScopeTenant:
		filter.Tenant = name
	}
	list, err := fetchPages(ctx, a.client.Sessions.ListSessions, &pb.ListSessionsRequest{Filter: filter}, 0)
	if err != nil {
		return fmt.Errorf("the revoke is confirmed, but cannot tell what was kept: %w; see `bulkhead evidence list`", err)
	}
	kept := 0
	for _, session := range list.Sessions {
		switch earlier := session.EndedAt.AsTime().Before(receipt.AcknowledgedAt.AsTime()); {
		case session.Evidence == api.EvidenceCapturing:
			err = errors.Join(err, fmt.Errorf("session %s is revoked, but node %s has yet to report its capture; see `bulkhead evidence list %[1]s`", session.Id, session.Node))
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
