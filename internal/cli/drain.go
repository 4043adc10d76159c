package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// maxAwaited is how many of the sessions that a drain waits for are named at a time.
const maxAwaited = 20

func (a *app) nodeDrainCommand() *cobra.Command {
	var (
		deadline       time.Duration
		noWait, cancel bool
	)
	cmd := &cobra.Command{
		Use:   "drain NAME",
		Short: "Give a node no new session, and wait until it is empty",
		Long: `Give a node no new session, and wait until it is empty.
Sessions run to their end, or are stopped at the deadline. One that is held is stopped only once it is resumed.
The drain goes on if this command is interrupted. Draining again replaces the deadline.
It says on stderr which sessions it waits for. With --json it prints the node.`,
		Example: `  bulkhead node drain node-1 --deadline 30m
  bulkhead node drain node-1 --cancel`,
		Args: takes("NAME"),
		PreRunE: func(cmd *cobra.Command, _ []string) error {
			if cancel && cmd.Flags().Changed("deadline") {
				return usagef("--cancel takes no --deadline")
			}
			return nil
		},
	}
	cmd.RunE = a.online(func(ctx context.Context, args []string) error {
		if cancel {
			node, err := a.client.Nodes.CancelDrain(ctx, &pb.CancelDrainRequest{Name: args[0]})
			if err != nil {
				return err
			}
			return a.print(node, func(p *page) { p.linef("Node %s has no drain, and is %s", node.Name, node.State) })
		}
		request := &pb.DrainNodeRequest{Name: args[0]}
		if cmd.Flags().Changed("deadline") {
			request.Deadline = durationpb.New(deadline)
		}
		return a.drain(ctx, request, !noWait)
	})
	cmd.Flags().DurationVar(&deadline, "deadline", 0, "stop the sessions that remain after this long (default: never)")
	cmd.Flags().BoolVar(&noWait, "no-wait", false, "do not wait until the node is empty")
	cmd.Flags().BoolVar(&cancel, "cancel", false, "end the drain, so that the node takes sessions again")
	return cmd
}

func (a *app) drain(ctx context.Context, request *pb.DrainNodeRequest, wait bool) error {
	node, err := a.client.Nodes.DrainNode(ctx, request)
	if err == nil && wait {
		node, err = a.awaitEmpty(ctx, node)
	}
	if err != nil {
		return err
	}
	return a.print(node, func(p *page) {
		if node.Sessions == 0 {
			p.linef("Node %s is drained", node.Name)
		} else {
			p.linef("Node %s is draining: %s left, %s", node.Name, plural(node.Sessions, "session"), formatDrainDeadline(node.Drain))
		}
	})
}

// awaitEmpty says what the drain waits for, and then whatever is new. It outlasts a restart of the server.
func (a *app) awaitEmpty(ctx context.Context, node *pb.Node) (*pb.Node, error) {
	var said []string
	for name := node.Name; node.Drain != nil; {
		if node.Sessions == 0 {
			return node, nil
		}
		lines, err := a.drainProgress(ctx, node)
		if err == nil {
			said = a.noteNew(lines, said)
		}
		if !sleep(ctx, a.explainEvery) {
			return nil, ctx.Err()
		}
		switch latest, err := a.client.Nodes.GetNode(ctx, &pb.GetNodeRequest{Name: name}); {
		case err == nil:
			node = latest
		case isOutage(err):
			said = a.noteNew([]string{"the drain stands, but no server answers; trying again"}, said)
		default:
			return nil, fmt.Errorf("cannot wait for node %s: %w", name, err)
		}
	}
	return nil, fmt.Errorf("the drain of node %s was cancelled", node.Name)
}

func (a *app) noteNew(lines, said []string) []string {
	for _, line := range lines {
		if !slices.Contains(said, line) {
			a.notef("%s", line)
		}
	}
	return lines
}

func (a *app) drainProgress(ctx context.Context, node *pb.Node) ([]string, error) {
	lines := []string{fmt.Sprintf("node %s has %s left; %s", node.Name, plural(node.Sessions, "session"), formatDrainDeadline(node.Drain))}
	if node.Problem != "" {
		lines = append(lines, fmt.Sprintf("node %s cannot report its sessions: %s; if its host is gone, run `bulkhead node revoke %[1]s`, then `bulkhead node remove %[1]s`", node.Name, node.Problem))
	}
	// Held sessions have a list of their own, since they are the ones that need somebody to act.
	for _, states := range [][]string{{api.SessionPaused}, {api.SessionStarting, api.SessionRunning, api.SessionParked, api.SessionStopping}} {
		page, err := a.client.Sessions.ListSessions(ctx, &pb.ListSessionsRequest{Filter: &pb.SessionFilter{Node: node.Name, States: states}, PageSize: maxAwaited})
		if err != nil {
			return nil, err
		}
		for _, session := range page.Sessions {
			lines = append(lines, fmt.Sprintf("waiting for session %s of %s: %s", session.Id, session.Pool, whyAwaited(session)))
		}
		if page.NextPageToken != "" {
			lines = append(lines, fmt.Sprintf("waiting for more sessions; `bulkhead session list --node %s` shows them all", node.Name))
		}
	}
	return slices.Compact(lines), nil
}

func whyAwaited(session *pb.Session) string {
	if session.State != api.SessionPaused {
		return "it is " + session.State
	}
	return "it is held, and a drain ends no held session; run `" + strings.Join(liftCommands(session.Holds), "` and `") + "`, or revoke it"
}

func formatDrain(drain *pb.Drain) string {
	if drain == nil {
		return ""
	}
	return fmt.Sprintf("by %s since %s, %s", drain.Who, formatTime(drain.StartedAt), formatDrainDeadline(drain))
}

func formatDrainDeadline(drain *pb.Drain) string {
	switch {
	case drain == nil:
		return ""
	case drain.Deadline == nil:
		return "no deadline"
	case drain.Expired:
		return "deadline passed"
	}
	return "deadline " + drain.StartedAt.AsTime().Add(drain.Deadline.AsDuration()).Format(time.RFC3339)
}
