package cli

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func (a *app) stopCommand() *cobra.Command {
	var (
		grace  time.Duration
		noWait bool
	)
	cmd := &cobra.Command{
		Use:   "stop ID...",
		Short: "End sessions: SIGTERM, then the end of the VM",
		Long: `End sessions: SIGTERM, then the end of the VM.
It waits until they have ended. Unlike a revoke, it leaves no hold.`,
		Example: "  bulkhead session stop " + exampleID + " --grace 30s",
		Args:    takes("ID..."),
	}
	cmd.RunE = a.online(func(ctx context.Context, ids []string) error {
		if !cmd.Flags().Changed("grace") {
			return a.stopSessions(ctx, ids, nil, !noWait)
		}
		return a.stopSessions(ctx, ids, durationpb.New(grace), !noWait)
	})
	cmd.Flags().DurationVar(&grace, "grace", 0, "how long the command has after SIGTERM (default: 10s)")
	cmd.Flags().BoolVar(&noWait, "no-wait", false, "do not wait until they have ended")
	return cmd
}

// stopSessions asks for every stop before it waits for any, and one bad id spares no other session.
func (a *app) stopSessions(ctx context.Context, ids []string, grace *durationpb.Duration, wait bool) error {
	var result error
	fail := func(id string, err error) {
		a.report(fmt.Errorf("%s: %w", id, err))
		result = exitStatus(exitFailure)
	}
	var stopping []*pb.Session
	for _, id := range ids {
		session, err := a.client.Sessions.StopSession(ctx, &pb.StopSessionRequest{Id: id, Grace: grace})
		if err != nil {
			fail(id, err)
			continue
		}
		stopping = append(stopping, session)
	}
	for _, session := range stopping {
		if wait {
			ended, err := a.await(ctx, session, func(*pb.Session) bool { return false })
			if err != nil {
				fail(session.Id, err)
				continue
			}
			session = ended
		}
		if err := a.printItem(session, func(p *page) { p.linef("%s %s", session.Id, formatOutcome(session)) }); err != nil {
			return err
		}
	}
	return result
}
