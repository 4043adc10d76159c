package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// maxNamedParties keeps a one-line message short. The receipt names them all.
const maxNamedParties = 5

func (a *app) receiptCommand() *cobra.Command {
	var wait bool
	show := &cobra.Command{
		Use:   "show ID",
		Short: "Show a receipt as it stands now",
		Example: `  bulkhead receipt show "$RECEIPT"
  bulkhead receipt show "$RECEIPT" --wait`,
		Args: takes("ID"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			receipt, err := a.client.Stops.GetReceipt(ctx, &pb.GetReceiptRequest{Id: args[0], Wait: durationpb.New(0)})
			if err != nil {
				return err
			}
			if wait {
				return a.settle(ctx, receipt, true)
			}
			return a.printReceipt(receipt)
		}),
	}
	show.Flags().BoolVar(&wait, "wait", false, "wait until the deadline, and exit 0 only if all confirmed")
	return noun("receipt", "See who has carried out a pause, resume or revoke", a.receiptListCommand(), show)
}

func (a *app) receiptListCommand() *cobra.Command {
	var limit uint
	cmd := &cobra.Command{
		Use:     "list [SCOPE [NAME]]",
		Aliases: []string{"ls"},
		Short:   "List the receipts that are kept, newest first",
		Long:    "List the receipts that are kept, newest first.\n" + scopeFilterHelp,
		Example: "  bulkhead receipt list --limit 20\n  bulkhead receipt list pool acme/support",
		Args:    takes("[SCOPE]", "[NAME]"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			list, err := fetchPages(ctx, a.client.Stops.ListReceipts, &pb.ListReceiptsRequest{Scope: scopeFilter(args)}, limit)
			if err != nil {
				return err
			}
			return a.print(list, func(p *page) { renderReceipts(p, list.Receipts) })
		}),
	}
	cmd.ValidArgsFunction = a.completeScope
	addLimitFlag(cmd, &limit)
	return cmd
}

func renderReceipts(p *page, receipts []*pb.Receipt) {
	p.row("RECEIPT", "ACTION", "SCOPE", "SESSIONS", "STATUS", "BY", "AT", "REASON")
	for _, receipt := range receipts {
		status := tinted{good, "confirmed"}
		if !receipt.Confirmed {
			status = tinted{bad, fmt.Sprintf("UNCONFIRMED by %d", receipt.Unconfirmed)}
		}
		p.row(receipt.Id, receipt.Action, formatScope(receipt.Scope), receipt.Sessions, status, receipt.Who, formatTime(receipt.AcknowledgedAt), receipt.Reason)
	}
}

func (a *app) printReceipt(receipt *pb.Receipt) error {
	return a.print(receipt, func(p *page) {
		p.tintedf(headlineTint(receipt), "%s", headline(receipt))
		p.gap()
		p.field("Receipt", receipt.Id)
		p.field("Sessions", receipt.Sessions)
		if receipt.Action == api.ActionResume {
			p.field("Let run", formatFreed(receipt))
		}
		p.field("Acknowledged", formatTime(receipt.AcknowledgedAt))
		p.field("Deadline", formatDeadline(receipt))
		p.field("Hold", receipt.Hold.GetId())
		if receipt.KeepEvidence {
			p.field("Evidence", "asked for; `bulkhead evidence list` shows what is kept")
		}
		p.field("By", receipt.Who)
		p.field("Reason", receipt.Reason)
		renderParties(p, receipt)
		if !receipt.Confirmed {
			p.gap()
			explainUnconfirmed(p, receipt)
		}
		if spared := keptRunning(receipt); spared > 0 {
			p.tintedf(bad, "EXCEPT that %s will NOT be frozen by the deadline, because of on_disconnect: keep_running.", plural(spared, "session"))
			p.linef("To stop those now, run `bulkhead node local pause` as root on their hosts.")
		}
		renderCaptures(p, receipt)
		renderNomadJobs(p, receipt)
		renderHoldSection(p, "Lifted:", receipt.Lifted)
		renderHoldsInForce(p, "STILL HELD by:", receipt.Remaining)
		renderHoldsInForce(p, "Supervised by:", receipt.Supervisions)
	})
}

func renderPreview(p *page, preview *pb.Receipt) {
	p.linef("Dry run: nothing was changed")
	p.gap()
	p.field("Scope", formatScope(preview.Scope))
	p.field("Sessions", preview.Sessions)
	p.field("Would run", formatFreed(preview))
	if len(preview.Lifted) == 0 {
		p.gap()
		p.linef("%s", nothingLifted(preview))
	}
	renderNomadJobs(p, preview)
	renderHoldSection(p, "Would lift:", preview.Lifted)
	renderHoldsInForce(p, "Would STILL be held by:", preview.Remaining)
	renderHoldsInForce(p, "Supervised by:", preview.Supervisions)
}

func formatFreed(receipt *pb.Receipt) string {
	if receipt.Rate == 0 {
		return fmt.Sprint(receipt.Freed)
	}
	takes := time.Duration((uint64(receipt.Freed)+uint64(receipt.Rate)-1)/uint64(receipt.Rate)) * time.Second
	return fmt.Sprintf("%d, at %d a second (about %s)", receipt.Freed, receipt.Rate, takes)
}

// keptRunning counts the sessions for which the deadline promises nothing.
func keptRunning(receipt *pb.Receipt) (sessions uint32) {
	for _, party := range receipt.Parties {
		if !party.Confirmed {
			sessions += party.KeepRunning
		}
	}
	return sessions
}

func nothingLifted(receipt *pb.Receipt) string {
	if slices.ContainsFunc(receipt.Remaining, func(hold *pb.Hold) bool { return proto.Equal(hold.Scope, receipt.Scope) }) {
		return "Nothing to lift: this token may lift none of the holds on " + formatScope(receipt.Scope)
	}
	return "Nothing to lift: no hold is on " + formatScope(receipt.Scope) + " itself"
}

var meaningOfUnconfirmed = map[string]string{
	api.ActionPause: "Sessions on an unconfirmed node may run until the deadline.\n" +
		"By then its lease has ended and, if the host is honest, they are frozen.",
	api.ActionRevoke: "Sessions on an unconfirmed node may run until the deadline.\n" +
		"By then its lease has ended and, if the host is honest, they are frozen. They never run again.",
	api.ActionResume: "Sessions on an unconfirmed node stay frozen until it is back in contact.",
}

func explainUnconfirmed(p *page, receipt *pb.Receipt) {
	owing := map[string]bool{}
	for _, party := range receipt.Parties {
		owing[party.Kind] = owing[party.Kind] || !party.Confirmed
	}
	if isSupervision(receipt) {
		explainUnconfirmedSupervision(p, receipt, owing)
		return
	}
	if owing[api.PartyNode] || !owing[api.PartyGateway] {
		p.lines(meaningOfUnconfirmed[receipt.Action])
	}
	switch {
	case !owing[api.PartyGateway]:
	case receipt.Action == api.ActionResume:
		p.linef("An unconfirmed gateway may still refuse these sessions; `bulkhead gateway list` shows why.")
	default:
		p.linef("An unconfirmed gateway may forward until the deadline, when its lease has ended.")
		p.linef("If it is gone for good, run `bulkhead gateway remove`.")
	}
}

func headline(receipt *pb.Receipt) string {
	subject := receipt.Action + " of " + formatScope(receipt.Scope)
	switch {
	case !receipt.Confirmed:
		return fmt.Sprintf("UNCONFIRMED: %s, by %s", subject, unconfirmedParties(receipt))
	case isSupervision(receipt):
		return supervisionHeadline(receipt)
	case receipt.Action == api.ActionResume && len(receipt.Lifted) == 0:
		return nothingLifted(receipt)
	case receipt.Rate > 0:
		return "Under way: " + subject + "; `bulkhead hold list` shows its ramp until it is done"
	case !slices.ContainsFunc(receipt.Parties, func(party *pb.Party) bool { return party.Kind == api.PartyNode }):
		return "Confirmed: " + subject + " (no node had a session in scope)"
	default:
		return "Confirmed: " + subject
	}
}

func headlineTint(receipt *pb.Receipt) tint {
	switch {
	case !receipt.Confirmed:
		return bad
	case len(receipt.Remaining) > 0 || receipt.Action == api.ActionUnsupervise && len(receipt.Supervisions) > 0:
		return notable
	}
	return good
}

func renderParties(p *page, receipt *pb.Receipt) {
	if len(receipt.Parties) == 0 {
		return
	}
	p.gap()
	p.row("PARTY", "SESSIONS", "STATUS")
	// The unconfirmed come last, where a long list leaves them on the screen.
	for _, party := range receipt.Parties {
		if party.Confirmed {
			p.row(party.Kind+" "+party.Name, sessionsOf(party), "confirmed after "+party.ConfirmedAfter.AsDuration().Round(100*time.Microsecond).String())
		}
	}
	for _, party := range receipt.Parties {
		if !party.Confirmed {
			p.row(party.Kind+" "+party.Name, sessionsOf(party), tinted{bad, formatUnconfirmed(receipt, party)})
		}
	}
}

// sessionsOf is empty for a gateway, which any session may use.
func sessionsOf(party *pb.Party) string {
	if party.Kind == api.PartyGateway {
		return ""
	}
	return fmt.Sprint(party.Sessions)
}

func formatUnconfirmed(receipt *pb.Receipt, party *pb.Party) string {
	status := "UNCONFIRMED, deadline " + formatDeadline(receipt)
	if party.KeepRunning > 0 {
		status += fmt.Sprintf("; %d will NOT be frozen by then", party.KeepRunning)
	}
	if party.Removed {
		status += "; it has been removed"
	}
	return status
}

func renderHoldSection(p *page, title string, holds []*pb.Hold) {
	if len(holds) > 0 {
		p.gap()
		p.linef("%s", title)
		renderHolds(p, holds)
	}
}

func renderHoldsInForce(p *page, title string, holds []*pb.Hold) {
	renderHoldSection(p, title, holds)
	for _, command := range liftCommands(holds) {
		p.linef("To lift: %s", command)
	}
}

func unconfirmedParties(receipt *pb.Receipt) string {
	var names []string
	for _, party := range receipt.Parties {
		if !party.Confirmed {
			names = append(names, party.Kind+" "+party.Name)
		}
	}
	if extra := len(names) - maxNamedParties; extra > 0 {
		names = slices.Replace(names, maxNamedParties, len(names), fmt.Sprintf("and %d more", extra))
	}
	return cmp.Or(strings.Join(names, ", "), "the nodes")
}

func formatDeadline(receipt *pb.Receipt) string {
	deadline := receipt.Deadline.AsTime()
	// Rounding down would promise a stop sooner than the fleet does.
	shown := formatTime(timestamppb.New(deadline.Add(time.Second - 1)))
	if left := time.Until(deadline); left > 0 {
		return fmt.Sprintf("%s (in %s)", shown, (left + time.Second - 1).Truncate(time.Second))
	}
	return shown + " (passed)"
}
