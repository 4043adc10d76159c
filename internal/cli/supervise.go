package cli

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"connectrpc.com/connect"
	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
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
			receipt, err := call(ctx, request)
			if connect.CodeOf(err) == connect.CodeUnavailable {
				return fmt.Errorf("the %s was not acknowledged and may not have happened: %w", action, err)
			}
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

// explainedGuest says on stderr why a call into a guest takes long, if that is for want of an approval.
type explainedGuest struct {
	bulkheadv1connect.GuestServiceClient
	app *app
}

func (g explainedGuest) StartProcess(ctx context.Context, request *pb.StartProcessRequest) (*pb.StartProcessResponse, error) {
	defer g.app.startAwaitsApproval.Store(false)
	defer g.app.explainApproval(ctx, request.Session, request.Process)()
	return g.GuestServiceClient.StartProcess(ctx, request)
}

func (g explainedGuest) WriteStdin(ctx context.Context, request *pb.WriteStdinRequest) (*pb.WriteStdinResponse, error) {
	defer g.app.explainApproval(ctx, request.Session, request.Process)()
	return g.GuestServiceClient.WriteStdin(ctx, request)
}

// explainApproval asks the servers nothing unless the call turns out to be slow.
func (a *app) explainApproval(ctx context.Context, session, process string) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var explaining sync.WaitGroup
	explaining.Go(func() {
		select {
		case <-time.After(a.explainEvery):
		case <-ctx.Done():
			return
		}
		// If this fails and that lasts, the call itself fails and says why.
		for update := range a.client.WatchApprovals(ctx, &pb.ApprovalFilter{Session: session}) {
			asked, what := update.GetApproval(), "input"
			if asked.GetState() != api.ApprovalPending || cmp.Or(asked.GetExec().GetProcess(), asked.GetInput().GetProcess()) != process {
				continue
			}
			if asked.GetExec() != nil {
				what = "command"
				a.startAwaitsApproval.Store(true)
			}
			a.notef("pool %s is supervised, so this %s waits for approval until %s; someone else can run `bulkhead approval approve %s`",
				asked.Pool, what, formatTime(asked.ExpiresAt), asked.Id)
		}
	})
	return func() {
		cancel()
		explaining.Wait()
	}
}
