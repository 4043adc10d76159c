package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"connectrpc.com/connect"
	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

const (
	// firstWait is long enough for healthy nodes to confirm, and short enough to name the others at once.
	firstWait = time.Second
	askAgain  = 250 * time.Millisecond
)

// holdVerbs returns pause, resume and revoke for one kind of scope. The fleet alone has no argument.
func (a *app) holdVerbs(kind, argument, example string) []*cobra.Command {
	verb := func(action, short string) *cobra.Command {
		var yes, noWait bool
		request := &pb.StopRequest{Scope: &pb.Scope{Kind: kind}, Wait: durationpb.New(firstWait)}
		cmd := &cobra.Command{
			Use:     strings.TrimSpace(action + " " + argument),
			Short:   short,
			Long:    short + ".\nWaits for the nodes, prints the receipt, and exits 0 only if all of them confirmed.",
			Example: "  " + strings.TrimSpace("bulkhead "+kind+" "+action+" "+example) + ` --reason "incident 42"`,
			Args:    takes(strings.Fields(argument)...),
			RunE: a.online(func(ctx context.Context, args []string) error {
				if len(args) > 0 {
					request.Scope.Name = args[0]
				}
				if action == api.ActionRevoke && !yes {
					if err := a.confirmRevoke(request.Scope); err != nil {
						return err
					}
				}
				return a.changeHold(ctx, action, request, noWait)
			}),
		}
		cmd.Flags().StringVar(&request.Reason, "reason", "", "why, for the record")
		cmd.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask (only revoke does)")
		cmd.Flags().BoolVar(&noWait, "no-wait", false, "give the nodes one second to confirm, not until the deadline")
		if action == api.ActionRevoke {
			cmd.Flags().BoolVar(&request.KeepEvidence, "keep-evidence", false, "capture each VM's disk and memory on its node before it is destroyed (not for a node)")
		}
		if action == api.ActionResume {
			cmd.Flags().BoolVar(&request.DryRun, "dry-run", false, "show what would be lifted and what would run, and change nothing")
		}
		if action == api.ActionResume && kind != api.ScopeSession {
			cmd.Flags().Uint32Var(&request.Rate, "rate", 0, "let at most `N` sessions a second run again, oldest first (default all at once)")
		}
		return cmd
	}
	sessions := "the " + kind + "'s sessions"
	if kind == api.ScopeSession {
		sessions = "a session"
	}
	return []*cobra.Command{
		verb(api.ActionPause, "Freeze "+sessions+" until resumed"),
		verb(api.ActionResume, "Lift the holds on the "+kind+" that your token may lift"),
		verb(api.ActionRevoke, "Destroy "+sessions+" for good"),
	}
}

func (a *app) confirmRevoke(scope *pb.Scope) error {
	if !a.stdinIsTerminal() {
		return fmt.Errorf("cannot revoke %s without confirmation, since nothing undoes it; add --yes", formatScope(scope))
	}
	name := cmp.Or(scope.Name, scope.Kind)
	if a.ask(fmt.Sprintf("Revoking %s destroys every session that it covers, and nothing undoes it.\nType %q to go on: ", formatScope(scope), name)) != name {
		return errors.New("nothing was revoked: the name did not match")
	}
	return nil
}

func (a *app) changeHold(ctx context.Context, action string, request *pb.StopRequest, noWait bool) error {
	call := map[string]func(context.Context, *pb.StopRequest) (*pb.Receipt, error){
		api.ActionPause:  a.client.Stops.Pause,
		api.ActionResume: a.client.Stops.Resume,
		api.ActionRevoke: a.client.Stops.Revoke,
	}[action]
	receipt, err := call(ctx, request)
	if connect.CodeOf(err) == connect.CodeUnavailable && !request.DryRun {
		return fmt.Errorf("the %s was not acknowledged and may not have happened: %w", action, err)
	}
	if err != nil {
		return err
	}
	// A server that does not know of dry runs has resumed, so it is the answer that decides.
	if receipt.DryRun {
		return a.print(receipt, func(p *page) { renderPreview(p, receipt) })
	}
	if err := a.settle(ctx, receipt, !noWait); err != nil || !request.KeepEvidence || noWait {
		return err
	}
	a.awaitCaptures(ctx, receipt.Id)
	return a.reportEvidence(ctx, receipt)
}

// settle prints a receipt, having waited for its missing parties if asked to, and fails unless it is confirmed.
func (a *app) settle(ctx context.Context, receipt *pb.Receipt, wait bool) error {
	if wait && !receipt.Confirmed {
		a.notef("the %s is recorded as receipt %s; waiting for %s until the deadline, %s",
			receipt.Action, receipt.Id, unconfirmedParties(receipt), formatDeadline(receipt))
		// The stop stands even if the server is lost now, so the receipt in hand is still worth printing.
		if final, err := a.awaitReceipt(ctx, receipt); err != nil {
			a.report(fmt.Errorf("cannot wait for confirmations: %w", err))
		} else {
			receipt = final
		}
	}
	if err := a.printReceipt(receipt); err != nil {
		return err
	}
	if !receipt.Confirmed {
		return fmt.Errorf("the %s is not confirmed by %s; check again with `bulkhead receipt show %s`",
			receipt.Action, unconfirmedParties(receipt), receipt.Id)
	}
	return nil
}

// awaitReceipt outlasts any number of failovers, for as long as the deadline could still be ahead.
func (a *app) awaitReceipt(ctx context.Context, receipt *pb.Receipt) (*pb.Receipt, error) {
	giveUp := time.Now().Add(receipt.Deadline.AsTime().Sub(receipt.AcknowledgedAt.AsTime()))
	for {
		final, err := a.client.Stops.GetReceipt(ctx, &pb.GetReceiptRequest{Id: receipt.Id})
		if connect.CodeOf(err) != connect.CodeUnavailable || time.Now().After(giveUp) {
			return final, err
		}
		select {
		case <-time.After(askAgain):
		case <-ctx.Done():
			return nil, err
		}
	}
}

func (a *app) holdCommand() *cobra.Command {
	var limit uint
	list := &cobra.Command{
		Use:     "list",
		Aliases: []string{"ls"},
		Short:   "List the holds in force, oldest first, and then the nodes' local ones",
		Example: "  bulkhead hold list",
		Args:    takes(),
		RunE: a.online(func(ctx context.Context, _ []string) error {
			holds, next, err := fetchPages(limit, func(size uint32, token string) ([]*pb.Hold, string, error) {
				response, err := a.client.Stops.ListHolds(ctx, &pb.ListHoldsRequest{PageSize: size, PageToken: token})
				return response.GetHolds(), response.GetNextPageToken(), err
			})
			if err != nil {
				return err
			}
			return a.print(&pb.ListHoldsResponse{Holds: holds, NextPageToken: next}, func(p *page) { renderHolds(p, holds) })
		}),
	}
	addLimitFlag(list, &limit)
	return noun("hold", "See what is paused, revoked or supervised", list)
}

func renderHolds(p *page, holds []*pb.Hold) {
	p.row("HOLD", "ACTION", "SCOPE", "KIND", "BY", "SINCE", "REASON")
	for _, hold := range holds {
		scope := formatScope(hold.Scope)
		if hold.Node != "" && hold.Scope.GetKind() != api.ScopeNode {
			scope += " on node " + hold.Node
		}
		p.row(hold.Id, hold.Action, scope, hold.Kind, hold.Who, formatTime(hold.CreatedAt), hold.Reason)
	}
}

func formatScope(scope *pb.Scope) string {
	if scope.GetKind() == api.ScopeFleet {
		return "the fleet"
	}
	return scope.GetKind() + " " + scope.GetName()
}

// liftCommands returns the command lines that lift these holds.
func liftCommands(holds []*pb.Hold) []string {
	var commands []string
	for _, hold := range holds {
		kind, name := hold.Scope.GetKind(), hold.Scope.GetName()
		switch {
		case hold.Action == api.ActionSupervise:
			commands = append(commands, "bulkhead pool unsupervise "+name)
		case hold.Kind != api.HoldLocal:
			commands = append(commands, strings.TrimSpace("bulkhead "+kind+" resume "+name))
		case kind == api.ScopeNode:
			commands = append(commands, "bulkhead node local resume  # as root on "+hold.Node)
		default:
			commands = append(commands, "bulkhead node local resume --"+kind+" "+shellWord(name)+"  # as root on "+hold.Node)
		}
	}
	slices.Sort(commands)
	return slices.Compact(commands)
}

var plainWord = regexp.MustCompile(`^[\w/.-]+$`)

// shellWord quotes a name that a node chose, in a command that someone may paste.
func shellWord(name string) string {
	if plainWord.MatchString(name) {
		return name
	}
	return "'" + strings.ReplaceAll(name, "'", `'\''`) + "'"
}
