package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func (a *app) superviseCommand() *cobra.Command {
	return a.supervisionVerb(api.ActionSupervise, "Have each exec, and each call to a tool that is not a read, wait for a person",
		"`bulkhead approval list` shows what waits. Open WebSockets, uninspected connections,\nuploads and port forwards are cut, and new ones are refused.")
}

func (a *app) unsuperviseCommand() *cobra.Command {
	return a.supervisionVerb(api.ActionUnsupervise, "Lift the supervisions of a pool that your token may lift",
		"Once the last is lifted, the requests that still wait are refused, and can be made again.")
}

func (a *app) supervisionVerb(action, short, more string) *cobra.Command {
	var noWait bool
	request := &pb.StopRequest{Scope: &pb.Scope{Kind: api.ScopePool}, Wait: durationpb.New(firstWait)}
	cmd := &cobra.Command{
		Use:     action + " TENANT/POOL",
		Short:   short,
		Long:    short + ".\n" + more + "\nWaits for the gateways, prints the receipt, and exits 0 only if all of them confirmed.",
		Example: "  bulkhead pool " + action + ` acme/support --reason "incident 42"`,
		Args:    takes("TENANT/POOL"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			call := a.client.Approvals.Supervise
			if request.Scope.Name = args[0]; action == api.ActionUnsupervise {
				call = a.client.Approvals.Unsupervise
			}
			receipt, err := a.order(ctx, action, call, request)
			if err == nil {
				err = a.settle(ctx, receipt, !noWait)
			}
			if err == nil && action == api.ActionUnsupervise && len(receipt.Supervisions) > 0 {
				return fmt.Errorf("pool %s is still supervised, and this token may not lift that; ask an operator", args[0])
			}
			return err
		}),
	}
	cmd.Flags().StringVar(&request.Reason, "reason", "", "why, for the record")
	cmd.Flags().BoolVar(&noWait, "no-wait", false, "give the gateways one second to confirm, not until the deadline")
	return cmd
}

func isSupervision(receipt *pb.Receipt) bool {
	return receipt.Action == api.ActionSupervise || receipt.Action == api.ActionUnsupervise
}

func supervisionHeadline(receipt *pb.Receipt) string {
	switch pool := formatScope(receipt.Scope); {
	case receipt.Action == api.ActionSupervise:
		return "Confirmed: " + pool + " is supervised"
	case len(receipt.Supervisions) > 0:
		return "STILL SUPERVISED: " + pool
	case len(receipt.Lifted) == 0:
		return "Nothing to lift: " + pool + " is not supervised"
	default:
		return "Confirmed: " + pool + " is no longer supervised"
	}
}

func explainUnconfirmedSupervision(p *page, receipt *pb.Receipt, owing map[string]bool) {
	switch {
	case !owing[api.PartyGateway]:
	case receipt.Action == api.ActionSupervise:
		p.linef("An unconfirmed gateway may pass on calls without approval until the deadline, when its lease has ended.")
	default:
		p.linef("An unconfirmed gateway may still refuse these sessions' calls; `bulkhead gateway list` shows why.")
	}
	switch {
	case !owing[api.PartyNode]:
	case receipt.Action == api.ActionSupervise:
		p.linef("An unconfirmed node may hand SVIDs to its guests until the deadline, when its lease has ended.")
	default:
		p.linef("An unconfirmed node gives its guests no SVIDs until it is back in contact.")
	}
}
