package cli

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func (a *app) waitCommand() *cobra.Command {
	var (
		goal    string
		timeout time.Duration
	)
	cmd := &cobra.Command{
		Use:   "wait ID",
		Short: "Wait until a session has ended, or runs",
		Long: `Wait until a session has ended, or runs.
It exits 0 at the end, whatever the exit code of the session's command.
With --for running it takes a parked session too, and fails if the session has ended.`,
		Example: `  bulkhead session wait "$ID"
  bulkhead session wait "$ID" --for running --timeout 2m`,
		Args: takes("ID"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			if goal != "ended" && goal != api.SessionRunning {
				return usagef("--for is %q; it takes running or ended", goal)
			}
			session, err := a.getSession(ctx, args[0])
			if err != nil {
				return err
			}
			if timeout > 0 {
				var cancel context.CancelFunc
				ctx, cancel = context.WithTimeoutCause(ctx, timeout, fmt.Errorf("session %s is not %s after %s", session.Id, goal, timeout))
				defer cancel()
			}
			// A parked session takes commands as one that runs does.
			session, err = a.await(ctx, session, func(s *pb.Session) bool {
				return goal == api.SessionRunning && (s.State == api.SessionRunning || s.State == api.SessionParked)
			})
			if err != nil {
				return err
			}
			if goal == api.SessionRunning && api.Ended(session.State) {
				return fmt.Errorf("session %s will not run again: it is %s", session.Id, formatOutcome(session))
			}
			return a.print(session, func(p *page) { p.linef("%s %s", session.Id, formatOutcome(session)) })
		}),
	}
	cmd.Flags().StringVar(&goal, "for", "ended", "what to wait for: running or ended")
	offer(cmd, "for", api.SessionRunning, "ended")
	cmd.Flags().DurationVar(&timeout, "timeout", 0, "fail after this long (default: never)")
	return cmd
}
