package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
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
	return noun("receipt", "See who has carried out a pause, resume or revoke", show)
}

func (a *app) printReceipt(receipt *pb.Receipt) error {
	return a.print(receipt, func(p *page) {
		p.linef("%s", headline(receipt))
		p.gap()
		p.field("Receipt", receipt.Id)
		p.field("Sessions", receipt.Sessions)
		p.field("Acknowledged", formatTime(receipt.AcknowledgedAt))
		if !receipt.Confirmed {
			p.field("Deadline", formatDeadline(receipt))
		}
		p.field("Hold", receipt.Hold.GetId())
		p.field("By", receipt.Hold.GetWho())
		p.field("Reason", receipt.Hold.GetReason())
		renderParties(p, receipt)
		if !receipt.Confirmed {
			p.gap()
			p.lines(meaningOfUnconfirmed[receipt.Action])
		}
		renderHoldSection(p, "Lifted:", receipt.Lifted)
		renderHoldsInForce(p, "STILL HELD by:", receipt.Remaining)
	})
}

var meaningOfUnconfirmed = map[string]string{
	api.ActionPause: "Sessions on an unconfirmed node may run until the deadline.\n" +
		"By then its lease has ended and, if the host is honest, they are frozen.",
	api.ActionRevoke: "Sessions on an unconfirmed node may run until the deadline.\n" +
		"By then its lease has ended and, if the host is honest, they are frozen. They never run again.",
	api.ActionResume: "Sessions on an unconfirmed node stay frozen until it is back in contact.",
}

func headline(receipt *pb.Receipt) string {
	subject := receipt.Action + " of " + formatScope(receipt.Scope)
	switch {
	case !receipt.Confirmed:
		return fmt.Sprintf("UNCONFIRMED: %s, by %s", subject, unconfirmedParties(receipt))
	case receipt.Action == api.ActionResume && len(receipt.Lifted) == 0:
		return "Nothing to lift: no hold is on " + formatScope(receipt.Scope) + " itself"
	case len(receipt.Parties) == 0:
		return "Confirmed: " + subject + " (no node had a session in scope)"
	default:
		return "Confirmed: " + subject
	}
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
			p.row(party.Kind+" "+party.Name, party.Sessions, "confirmed after "+party.ConfirmedAfter.AsDuration().Round(100*time.Microsecond).String())
		}
	}
	for _, party := range receipt.Parties {
		if !party.Confirmed {
			p.row(party.Kind+" "+party.Name, party.Sessions, "UNCONFIRMED, deadline "+formatDeadline(receipt))
		}
	}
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
