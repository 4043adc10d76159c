package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

const (
	exampleApproval = `"$REQUEST"`
	// maxSummaryRunes keeps a request to one row of a list.
	maxSummaryRunes = 80
)

func (a *app) approvalCommand() *cobra.Command {
	return noun("approval", "See and decide what waits in supervised pools", a.approvalListCommand(), a.approvalShowCommand(),
		a.decideCommand("approve", "Let one request go ahead, once; the token that asked cannot", `"checked with the customer"`),
		a.decideCommand("deny", "Refuse a request", `"not during the incident"`))
}

func (a *app) approvalListCommand() *cobra.Command {
	var (
		filter = &pb.ApprovalFilter{}
		limit  uint
		watch  bool
	)
	cmd := &cobra.Command{
		Use:     "list",
		Aliases: []string{"ls"},
		Short:   "List the requests that wait, oldest first",
		Example: "  bulkhead approval list --pool acme/support\n  bulkhead approval list --watch",
		Args:    takes(),
		RunE: a.online(func(ctx context.Context, _ []string) error {
			if watch && limit > 0 {
				return usagef("--watch and --limit exclude each other")
			}
			if watch {
				return a.watchApprovals(ctx, filter)
			}
			list, err := fetchPages(ctx, a.client.Approvals.ListApprovals, &pb.ListApprovalsRequest{Filter: filter}, limit)
			if err != nil {
				return err
			}
			return a.print(list, func(p *page) {
				p.row(approvalColumns...)
				for _, approval := range list.Approvals {
					p.row(approvalRow(approval)...)
				}
			})
		}),
	}
	cmd.Flags().StringVar(&filter.Pool, "pool", "", "only requests in this `TENANT/POOL`")
	cmd.Flags().StringVar(&filter.Session, "session", "", "only requests of the session with this `ID`")
	cmd.Flags().BoolVarP(&watch, "watch", "w", false, "go on, and print each request when it comes and when it is settled")
	addLimitFlag(cmd, &limit)
	return cmd
}

func (a *app) watchApprovals(ctx context.Context, filter *pb.ApprovalFilter) error {
	// A wrong address should fail now, not after the time that a watch allows for a restart.
	if _, err := a.client.Approvals.ListApprovals(ctx, &pb.ListApprovalsRequest{Filter: filter, PageSize: 1}); err != nil {
		return err
	}
	var table growingTable
	rows, begun := [][]any{approvalColumns}, false
	for update, err := range a.client.WatchApprovals(ctx, filter) {
		if err != nil {
			return err
		}
		if update.Approval == nil {
			if begun {
				a.notef("back in contact; of the earlier requests, only those that are printed again still wait")
			}
			begun = true
			continue
		}
		err := a.printItem(update, func(p *page) {
			table.write(p, append(rows, approvalRow(update.Approval)))
			rows = nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

var approvalColumns = []any{"ID", "STATE", "POOL", "SESSION", "AGE", "REQUEST"}

func approvalRow(approval *pb.Approval) []any {
	summary := []rune(summarize(approval))
	if len(summary) > maxSummaryRunes {
		summary = append(summary[:maxSummaryRunes], []rune("... (more in `approval show`)")...)
	}
	return []any{approval.Id, stateCell(approval.State), approval.Pool, approval.Session, formatAge(approval.CreatedAt), string(summary)}
}

// summarize names first whatever else a request has, so that a long command cannot push that out of sight.
func summarize(approval *pb.Approval) string {
	switch asked := approval.Request.(type) {
	case *pb.Approval_Exec:
		if len(asked.Exec.Env) > 0 {
			return fmt.Sprintf("exec, with %s: %s", plural(len(asked.Exec.Env), "variable"), formatSpelt(asked.Exec.Command))
		}
		return "exec: " + formatSpelt(asked.Exec.Command)
	case *pb.Approval_Input:
		return fmt.Sprintf("input of %s: %s", plural(asked.Input.Data.GetSize(), "byte"), asked.Input.Data.GetPreview())
	case *pb.Approval_Call:
		call := asked.Call
		return strings.TrimSuffix(fmt.Sprintf("call, with %s: %s %s%s?%s", plural(call.Body.GetSize(), "byte"), call.Method, call.Host, call.Path, call.Query), "?")
	}
	return approval.Reason
}

// formatSpelt is formatWords for words whose escapes are written already. Escaped again, a new line would read as plain text.
func formatSpelt(words []string) string {
	words = slices.Clone(words)
	for i, word := range words {
		if word == "" || strings.ContainsAny(word, ` "`) {
			words[i] = `"` + strings.ReplaceAll(word, `"`, `\"`) + `"`
		}
	}
	return strings.Join(words, " ")
}

func (a *app) approvalShowCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "show ID",
		Short:   "Show all that a request asks for, or what became of it",
		Example: "  bulkhead approval show " + exampleApproval,
		Args:    takes("ID"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			return a.printApproval(a.client.Approvals.GetApproval(ctx, &pb.GetApprovalRequest{Id: args[0]}))
		}),
	}
}

func (a *app) decideCommand(verb, short, exampleReason string) *cobra.Command {
	request := &pb.DecisionRequest{}
	cmd := &cobra.Command{
		Use:     verb + " ID",
		Short:   short,
		Example: "  bulkhead approval " + verb + " " + exampleApproval + " --reason " + exampleReason,
		Args:    takes("ID"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			if request.Id = args[0]; verb == "deny" {
				return a.printApproval(a.client.Approvals.Deny(ctx, request))
			}
			return a.printApproval(a.client.Approvals.Approve(ctx, request))
		}),
	}
	cmd.Flags().StringVar(&request.Reason, "reason", "", "why, for the record; after a denial, whoever asked is told")
	return cmd
}

func (a *app) printApproval(approval *pb.Approval, err error) error {
	if err != nil {
		return err
	}
	return a.print(approval, func(p *page) {
		p.field("ID", approval.Id)
		p.field("State", stateCell(approval.State))
		p.field("Decided by", approval.DecidedBy)
		p.field("Reason", approval.Reason)
		p.field("Session", approval.Session)
		p.field("Pool", approval.Pool)
		p.field("User", approval.User)
		p.field("Asked by", approval.AskedBy)
		p.field("Asked", formatTime(approval.CreatedAt))
		if approval.State == api.ApprovalPending {
			p.field("Expires", fmt.Sprintf("%s (in %s)", formatTime(approval.ExpiresAt), max(time.Until(approval.ExpiresAt.AsTime()), 0).Round(time.Second)))
		}
		renderRequest(p, approval)
	})
}

func renderRequest(p *page, approval *pb.Approval) {
	switch asked := approval.Request.(type) {
	case *pb.Approval_Exec:
		exec := asked.Exec
		p.field("Command", formatSpelt(exec.Command))
		for _, variable := range exec.Env {
			p.field("Variable", variable)
		}
		p.field("Directory", exec.Workdir)
		p.field("Unix user", exec.UnixUser)
		p.field("Process", exec.Process)
		if exec.Stdin {
			p.field("Input", "open; each write needs an approval of its own")
		}
		if exec.Terminal {
			p.field("Terminal", "yes")
		}
		if exec.Timeout != nil {
			p.field("Killed after", exec.Timeout.AsDuration().String())
		}
		if exec.DropUnread {
			p.field("Output", "dropped while nobody reads it")
		}
	case *pb.Approval_Input:
		where := fmt.Sprintf("at offset %d; what was already written there is dropped from the start of this", asked.Input.Offset)
		if asked.Input.Append {
			where = "after all earlier input"
		}
		p.field("Input to", "process "+asked.Input.Process+", "+where)
		renderPayload(p, "Data", asked.Input.Data)
	case *pb.Approval_Call:
		call := asked.Call
		p.field("Tool", call.Destination+"/"+call.Tool)
		p.field("Method", call.Method)
		p.field("Host", call.Host)
		p.field("Path", call.Path)
		p.field("Query", call.Query)
		for _, header := range call.Headers {
			p.field("Header", header)
		}
		renderPayload(p, "Body", call.Body)
	}
}

func renderPayload(p *page, name string, payload *pb.Payload) {
	if payload == nil {
		p.field(name, "none")
		return
	}
	p.field(name, plural(payload.Size, "byte")+", sha256 "+payload.Sha256)
	p.field("Preview", payload.Preview)
	if payload.Unshown > 0 {
		p.field("NOT SHOWN", "the last "+plural(payload.Unshown, "byte"))
	}
}
