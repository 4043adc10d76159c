package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

var holdHelp = map[string]string{
	api.ActionPause:  "Nothing new starts in the scope meanwhile.",
	api.ActionResume: "It lifts those on exactly this scope, and lists what still holds with the command that lifts it.",
	api.ActionRevoke: "On a terminal you type the name to confirm; elsewhere it needs --yes. The scope stays held until resumed.",
}

// holdVerbs returns pause, resume and revoke for one kind of scope. The fleet alone has no argument.
func (a *app) holdVerbs(kind, argument, example string) []*cobra.Command {
	verb := func(action, short string) *cobra.Command {
		var yes, noWait bool
		request := &pb.StopRequest{Scope: &pb.Scope{Kind: kind}, Wait: durationpb.New(firstWait)}
		cmd := &cobra.Command{
			Use:     strings.TrimSpace(action + " " + argument),
			Short:   short,
			Long:    short + ".\n" + holdHelp[action] + "\nWaits for the nodes and gateways, prints the receipt, and exits 0 only if all of them confirmed.",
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
		cmd.Flags().BoolVar(&noWait, "no-wait", false, "give them one second to confirm, not until the deadline")
		if action == api.ActionRevoke {
			cmd.Flags().BoolVar(&request.KeepEvidence, "keep-evidence", false, "capture each VM's disk and memory on its node before it is destroyed (not for a node)")
		}
		if action == api.ActionResume {
			cmd.Flags().BoolVar(&request.DryRun, "dry-run", false, "show what would be lifted and what would run, and change nothing")
		}
		if action == api.ActionResume && kind != api.ScopeSession {
			cmd.Flags().Uint32Var(&request.Rate, "rate", 0, "let at most `N` sessions a second run again, oldest first (default: all at once)")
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
	call := map[string]stopCall{
		api.ActionPause:  a.client.Stops.Pause,
		api.ActionResume: a.client.Stops.Resume,
		api.ActionRevoke: a.client.Stops.Revoke,
	}[action]
	receipt, err := a.order(ctx, action, call, request)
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

func (a *app) holdCommand() *cobra.Command {
	var limit uint
	list := &cobra.Command{
		Use:     "list [SCOPE [NAME]]",
		Aliases: []string{"ls"},
		Short:   "List the holds in force, oldest first, and then the nodes' local ones",
		Example: "  bulkhead hold list\n  bulkhead hold list pool acme/support",
		Long:    "List the holds and supervisions in force, oldest first, and then the nodes' local ones.\n" + scopeFilterHelp,
		Args:    takes("[SCOPE]", "[NAME]"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			list, err := fetchPages(ctx, a.client.Stops.ListHolds, &pb.ListHoldsRequest{Scope: scopeFilter(args)}, limit)
			if err != nil {
				return err
			}
			return a.print(list, func(p *page) { renderHolds(p, list.Holds) })
		}),
	}
	list.ValidArgsFunction = a.completeScope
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
