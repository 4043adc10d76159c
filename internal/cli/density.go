package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func (a *app) wakeCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "wake ID...",
		Short: "Give parked sessions cores again, and wait until they run",
		Long: `Give parked sessions cores again, one after another, and wait until each runs.

A session that runs already starts its idle time afresh. Waking lifts no hold: a paused session refuses.`,
		Example: "  bulkhead session wake " + exampleID,
		Args:    takes("ID..."),
		RunE: a.online(func(ctx context.Context, ids []string) error {
			var result error
			for _, id := range ids {
				session, err := a.wake(ctx, id)
				if err != nil {
					a.report(fmt.Errorf("%s: %w", id, err))
					result = exitStatus(exitFailure)
				} else if err := a.printItem(session, func(p *page) { p.linef("%s %s", session.Id, formatOutcome(session)) }); err != nil {
					return err
				}
			}
			return result
		}),
	}
}

func (a *app) wake(ctx context.Context, id string) (*pb.Session, error) {
	if err := a.awaitStart(ctx, id); err != nil {
		return nil, err
	}
	defer a.explainWake(ctx, id)()
	if _, err := a.client.Guest.Wake(ctx, &pb.WakeRequest{Session: id}); err != nil {
		return nil, err
	}
	return a.getSession(ctx, id)
}

// formatParked is empty for a session that is not parked.
func formatParked(session *pb.Session) string {
	switch {
	case session.ParkedAt == nil:
		return ""
	case session.Waking:
		return "since " + formatTime(session.ParkedAt) + ", and waits for cores; `bulkhead session explain " + session.Id + "` says why"
	default:
		return "since " + formatTime(session.ParkedAt)
	}
}

func formatState(session *pb.Session) string {
	if session.Waking && session.State == api.SessionParked {
		return "parked (waking)"
	}
	return session.State
}
