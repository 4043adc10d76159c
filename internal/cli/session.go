package cli

import (
	"context"
	"fmt"
	"slices"

	"github.com/spf13/cobra"
	"k8s.io/utils/cpuset"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
)

// exampleID stands for a session's id in examples, as `ID=$(bulkhead run -d ...)` would set it.
const exampleID = `"$ID"`

func (a *app) sessionCommand() *cobra.Command {
	return noun("session", "Inspect, enter and stop sessions", slices.Concat([]*cobra.Command{
		a.sessionListCommand(), a.sessionShowCommand(), a.explainCommand(), a.timelineCommand(), a.waitCommand(), a.wakeCommand(),
		a.execCommand(), a.logsCommand(), a.copyCommand(), a.forwardCommand(), a.captureCommand(), a.stopCommand(),
	}, a.holdVerbs(api.ScopeSession, "ID", exampleID))...)
}

func (a *app) sessionListCommand() *cobra.Command {
	var (
		filter = &pb.SessionFilter{}
		limit  uint
		watch  bool
	)
	cmd := &cobra.Command{
		Use:     "list",
		Aliases: []string{"ls"},
		Short:   "List sessions, oldest first",
		Long: `List sessions, oldest first.
Those that have ended are listed until they are pruned.`,
		Example: `  bulkhead session list --pool acme/triage --state pending,running
  bulkhead session list --label job=nightly --watch --json`,
		Args: takes(),
		RunE: a.online(func(ctx context.Context, _ []string) error {
			switch {
			case watch && limit > 0:
				return usagef("--watch and --limit exclude each other")
			case watch:
				return a.watchSessions(ctx, filter)
			default:
				return a.listSessions(ctx, filter, limit)
			}
		}),
	}
	flags := cmd.Flags()
	flags.StringVar(&filter.Tenant, "tenant", "", "only sessions of this tenant")
	flags.StringVar(&filter.Pool, "pool", "", "only sessions of this `TENANT/POOL`")
	flags.StringVar(&filter.Node, "node", "", "only sessions on this node")
	flags.StringVar(&filter.Group, "group", "", "only sessions in this group")
	flags.StringVar(&filter.User, "user", "", "only sessions that act for this user")
	flags.StringSliceVar(&filter.States, "state", nil, "only sessions in one of these `states` (default: all)")
	flags.Var((*pairs)(&filter.Labels), "label", "only sessions with this label (repeatable)")
	flags.BoolVarP(&watch, "watch", "w", false, "go on, and print each session again when it changes")
	offer(cmd, "state", fleet.SessionStates...)
	addLimitFlag(cmd, &limit)
	return cmd
}

func (a *app) listSessions(ctx context.Context, filter *pb.SessionFilter, limit uint) error {
	list, err := fetchPages(ctx, a.client.Sessions.ListSessions, &pb.ListSessionsRequest{Filter: filter}, limit)
	if err != nil {
		return err
	}
	return a.print(list, func(p *page) {
		p.row(sessionColumns...)
		for _, session := range list.Sessions {
			p.row(sessionRow(session)...)
		}
	})
}

func (a *app) watchSessions(ctx context.Context, filter *pb.SessionFilter) error {
	// A wrong address should fail now, not after the time that a watch allows for a restart.
	if _, err := a.client.Sessions.ListSessions(ctx, &pb.ListSessionsRequest{Filter: filter, PageSize: 1}); err != nil {
		return err
	}
	var table growingTable
	rows := [][]any{sessionColumns}
	for update, err := range a.client.Watch(ctx, filter) {
		if err != nil {
			return err
		}
		err := a.printItem(update, func(p *page) {
			for _, session := range update.Sessions {
				rows = append(rows, sessionRow(session))
			}
			table.write(p, rows)
			rows = nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

var sessionColumns = []any{"ID", "POOL", "STATE", "EXIT", "NODE", "CPUS", "AGE", "REASON"}

func sessionRow(session *pb.Session) []any {
	return []any{
		session.Id, session.Pool, tinted{stateTints[session.State], formatState(session)}, formatOptional(session.ExitCode, ""), session.Node,
		formatCPUs(session.Cpus), formatAge(session.CreatedAt), session.Reason,
	}
}

func (a *app) sessionShowCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "show ID",
		Short:   "Show one session, with the holds that cover it",
		Example: "  bulkhead session show " + exampleID,
		Args:    takes("ID"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			session, err := a.getSession(ctx, args[0])
			if err != nil {
				return err
			}
			return a.print(session, func(p *page) { renderSession(p, session) })
		}),
	}
}

func (a *app) getSession(ctx context.Context, id string) (*pb.Session, error) {
	return a.client.Sessions.GetSession(ctx, &pb.GetSessionRequest{Id: id})
}

func renderSession(p *page, session *pb.Session) {
	p.field("ID", session.Id)
	p.field("State", stateCell(session.State))
	p.field("Parked", formatParked(session))
	p.field("Exit code", formatOptional(session.ExitCode, ""))
	p.field("Reason", session.Reason)
	p.field("Evidence", session.Evidence)
	p.field("Pool", session.Pool)
	p.field("Sensitivity", session.Sensitivity)
	p.field("Image", session.Image)
	p.field("Command", formatWords(session.Command))
	p.field("Size", plural(session.Vcpus, "vCPU")+", "+formatMiB(session.MemoryMib))
	p.field("Node", session.Node)
	p.field("Host CPUs", formatCPUs(session.Cpus))
	p.field("Isolation", formatIsolation(session.Isolation))
	p.field("SPIFFE ID", session.SpiffeId)
	p.field("Group", session.Group)
	p.field("User", session.User)
	p.field("Params", formatPairs(session.Params))
	p.field("Labels", formatPairs(session.Labels))
	p.field("Nomad", formatNomadTask(session.Nomad))
	p.field("Created", formatTime(session.CreatedAt))
	p.field("Started", formatTime(session.StartedAt))
	if session.WarmStart {
		p.field("Warm start", "yes")
	}
	p.field("Ended", formatTime(session.EndedAt))
	renderHoldsInForce(p, "Held by:", session.Holds)
	renderHoldsInForce(p, "Supervised by:", session.Supervisions)
}

func formatCPUs(cpus []uint32) string {
	ids := make([]int, len(cpus))
	for i, cpu := range cpus {
		ids[i] = int(cpu)
	}
	return cpuset.New(ids...).String()
}

func formatIsolation(isolation string) string {
	if isolation == "" || isolation == api.IsolationKVM {
		return isolation
	}
	return isolation + " (not a security boundary)"
}

// formatOutcome is a session's state with what is known of why: "exited with code 143: stopped".
func formatOutcome(session *pb.Session) string {
	outcome := session.State
	if session.ExitCode != nil {
		outcome += fmt.Sprintf(" with code %d", *session.ExitCode)
	}
	if session.Reason != "" {
		outcome += ": " + session.Reason
	}
	return outcome
}

func (a *app) explainCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "explain ID",
		Short:   "Say what keeps a session from being placed, from starting or from waking",
		Example: "  bulkhead session explain " + exampleID,
		Args:    takes("ID"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			explanation, err := a.client.Sessions.ExplainSession(ctx, &pb.ExplainSessionRequest{Id: args[0]})
			if err != nil {
				return err
			}
			return a.print(explanation, func(p *page) { renderExplanation(p, explanation) })
		}),
	}
}

func renderExplanation(p *page, explanation *pb.Explanation) {
	p.field("State", stateCell(explanation.State))
	p.field("Summary", explanation.Summary)
	if explanation.State == api.SessionPending {
		p.field("Nodes considered", explanation.NodesConsidered)
	}
	if explanation.State == api.SessionPending || explanation.QueuedAhead > 0 {
		p.field("Queued ahead", explanation.QueuedAhead)
	}
	if len(explanation.Obstacles) > 0 {
		p.gap()
		p.row("RULE", "NODES", "DETAIL")
	}
	for _, obstacle := range explanation.Obstacles {
		var nodes any = ""
		if obstacle.Nodes > 0 {
			nodes = obstacle.Nodes
		}
		p.row(obstacle.Rule, nodes, obstacle.Detail)
	}
}
