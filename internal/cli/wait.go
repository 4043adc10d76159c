package cli

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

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
	cmd.Flags().DurationVar(&timeout, "timeout", 0, "fail after this long (default never)")
	return cmd
}

func (a *app) stopCommand() *cobra.Command {
	var (
		grace  time.Duration
		noWait bool
	)
	cmd := &cobra.Command{
		Use:     "stop ID...",
		Short:   "End sessions: SIGTERM, then the end of the VM",
		Example: "  bulkhead session stop " + exampleID + " --grace 30s",
		Args:    takes("ID..."),
	}
	cmd.RunE = a.online(func(ctx context.Context, ids []string) error {
		if !cmd.Flags().Changed("grace") {
			return a.stopSessions(ctx, ids, nil, !noWait)
		}
		return a.stopSessions(ctx, ids, durationpb.New(grace), !noWait)
	})
	cmd.Flags().DurationVar(&grace, "grace", 0, "how long the command has after SIGTERM (default 10s)")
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

// awaitStart waits while a session is pending or starting. What it has become is for the next call to judge.
func (a *app) awaitStart(ctx context.Context, id string) error {
	session, err := a.getSession(ctx, id)
	if err != nil {
		return err
	}
	_, err = a.await(ctx, session, func(s *pb.Session) bool { return !isOnItsWay(s) })
	return err
}

func isOnItsWay(session *pb.Session) bool {
	return session.State == api.SessionPending || session.State == api.SessionStarting
}

// await follows a session until it satisfies done or has ended, and says why if it is kept from starting.
func (a *app) await(ctx context.Context, session *pb.Session, done func(*pb.Session) bool) (*pb.Session, error) {
	over := func() bool { return api.Ended(session.State) || done(session) }
	if over() {
		return session, nil
	}
	var explainer sync.WaitGroup
	defer explainer.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	id, known := session.Id, false
	if session.StartedAt == nil {
		explainer.Go(func() { a.explainWait(ctx, id) })
	}
	for update, err := range a.client.Watch(ctx, &pb.SessionFilter{Ids: []string{id}}) {
		if err != nil {
			return nil, err
		}
		for _, session = range update.Sessions {
			known = true
			if over() {
				return session, nil
			}
		}
		if update.CaughtUp && !known {
			break
		}
	}
	return nil, fmt.Errorf("cannot wait for session %s: the fleet no longer knows it", id)
}

// explainWait says why a session does not start, and again whenever the reason changes, until it is placed.
func (a *app) explainWait(ctx context.Context, id string) {
	a.explainWhile(ctx, id, func(explanation *pb.Explanation) (waits, over bool) {
		waits = explanation.State == api.SessionPending || explanation.State == api.SessionPaused
		return waits, !waits
	})
}

func (a *app) explainWhile(ctx context.Context, id string, judge func(*pb.Explanation) (waits, over bool)) {
	for said := ""; ; {
		select {
		case <-time.After(a.explainEvery):
		case <-ctx.Done():
			return
		}
		explanation, err := a.client.Sessions.ExplainSession(ctx, &pb.ExplainSessionRequest{Id: id})
		if err != nil {
			continue // If this lasts, the wait itself fails and says why.
		}
		waits, over := judge(explanation)
		if over {
			return
		}
		if waits && explanation.Summary != said {
			said = explanation.Summary
			a.notef("session %s is waiting: %s", id, said)
		}
	}
}
