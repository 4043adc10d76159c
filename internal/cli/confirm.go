package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
)

func (a *app) nodeConfirmCommand() *cobra.Command {
	var claimedBy string
	var all bool
	cmd := &cobra.Command{
		Use:   "confirm [NAME...]",
		Short: "Let claimable nodes take sessions again after a restore or recovery",
		Long: `Let claimable nodes take sessions again after a restore or recovery.
A claim that the servers still have is kept. If it was lost, name the tenant with --claimed-by: a node
that says it has run a tenant is not confirmed for any other, or as unclaimed.`,
		Example: "  bulkhead node confirm node-1 --claimed-by acme\n  bulkhead node confirm --all",
		Args:    takes("[NAME]..."),
		PreRunE: func(cmd *cobra.Command, names []string) error {
			switch {
			case all == (len(names) > 0):
				return usagef("name the nodes, or give --all")
			case cmd.Flags().Changed("claimed-by") && (all || claimedBy == ""):
				return usagef("--claimed-by needs a tenant, and the names of its nodes")
			}
			return nil
		},
		RunE: a.online(func(ctx context.Context, names []string) (err error) {
			if all {
				if names, err = a.suspendedNodes(ctx); err != nil {
					return err
				}
			}
			var confirmed []*pb.Node
			var failures error
			for _, name := range names {
				node, err := a.client.Recovery.ConfirmNode(ctx, &pb.ConfirmNodeRequest{Name: name, ClaimedBy: claimedBy})
				if err != nil && len(names) == 1 {
					return err
				}
				if err != nil {
					failures = errors.Join(failures, fmt.Errorf("%s: %s", name, causeOf(err)))
					continue
				}
				confirmed = append(confirmed, node)
			}
			return errors.Join(a.print(listJSON("nodes", confirmed), func(p *page) { renderNodes(p, confirmed) }), failures)
		}),
	}
	cmd.Flags().StringVar(&claimedBy, "claimed-by", "", "the `tenant` that the nodes have run, if the servers have lost that")
	cmd.Flags().BoolVar(&all, "all", false, "every suspended node whose own account agrees with the servers'")
	return cmd
}

func (a *app) suspendedNodes(ctx context.Context) (names []string, err error) {
	list, err := fetchPages(ctx, a.client.Nodes.ListNodes, &pb.ListNodesRequest{State: api.NodeSuspended}, 0)
	return namesOf(list.GetNodes(), (*pb.Node).GetName), err
}

func (a *app) poolConfirmCommand() *cobra.Command {
	var (
		all    bool
		tenant string
	)
	request := &pb.StopRequest{Kind: api.HoldRestore, Wait: durationpb.New(0)}
	cmd := &cobra.Command{
		Use:   "confirm [TENANT/POOL...]",
		Short: "Lift the holds of a restore or recovery, and no others",
		Long: `Lift the holds of a restore or recovery. Unlike resume, it leaves a pool's other holds in force.
Waits for the nodes, and exits 0 only if all of them confirmed.`,
		Example: "  bulkhead pool confirm acme/triage\n  bulkhead pool confirm --all --rate 100",
		Args:    takes("[TENANT/POOL]..."),
		PreRunE: func(_ *cobra.Command, pools []string) error {
			if given := []bool{len(pools) > 0, tenant != "", all}; len(slices.DeleteFunc(given, func(b bool) bool { return !b })) != 1 {
				return usagef("name the pools, or give one of --tenant and --all")
			}
			return nil
		},
		RunE: a.online(func(ctx context.Context, pools []string) (err error) {
			if len(pools) == 0 {
				if pools, err = a.poolsHeldByRecovery(ctx, tenant); err != nil {
					return err
				}
			}
			receipts, err := a.resumeEach(ctx, pools, request)
			if len(receipts) == 0 && err != nil {
				return err
			}
			return errors.Join(err, a.settleEach(ctx, receipts))
		}),
	}
	cmd.Flags().BoolVar(&all, "all", false, "every pool that a restore or recovery holds")
	cmd.Flags().StringVar(&tenant, "tenant", "", "those of this `tenant`")
	cmd.Flags().Uint32Var(&request.Rate, "rate", 0, "let at most `N` sessions a second run again, over all the pools")
	cmd.Flags().BoolVar(&request.DryRun, "dry-run", false, "say what would run again, and lift nothing")
	cmd.Flags().StringVar(&request.Reason, "reason", "", "why, for the record")
	return cmd
}

func (a *app) poolsHeldByRecovery(ctx context.Context, tenant string) (pools []string, err error) {
	list, err := fetchPages(ctx, a.client.Stops.ListHolds, &pb.ListHoldsRequest{}, 0)
	for _, hold := range list.GetHolds() {
		if pool := hold.Scope.GetName(); hold.Kind == api.HoldRestore && (tenant == "" || tenant == fleet.TenantOf(pool)) {
			pools = append(pools, pool)
		}
	}
	slices.Sort(pools)
	return slices.Compact(pools), err
}

// resumeEach waits for no node. At a rate, it lets each pool's sessions through before it begins on the next.
func (a *app) resumeEach(ctx context.Context, pools []string, request *pb.StopRequest) (receipts []*pb.Receipt, err error) {
	var ramp time.Duration
	for _, pool := range pools {
		if !sleep(ctx, ramp) {
			return receipts, ctx.Err()
		}
		request.Scope = &pb.Scope{Kind: api.ScopePool, Name: pool}
		receipt, err := a.client.Stops.Resume(ctx, request)
		if err != nil {
			return receipts, fmt.Errorf("cannot confirm pool %s: %w", pool, err)
		}
		if receipts = append(receipts, receipt); request.Rate > 0 && !request.DryRun {
			ramp = time.Duration(receipt.Freed) * time.Second / time.Duration(request.Rate)
		}
	}
	return receipts, nil
}

func (a *app) settleEach(ctx context.Context, receipts []*pb.Receipt) (failures error) {
	for i, receipt := range receipts {
		if receipt.Confirmed || receipt.DryRun {
			continue
		}
		// As in settle, the receipt in hand is worth printing if this fails.
		if final, err := a.client.Stops.GetReceipt(ctx, &pb.GetReceiptRequest{Id: receipt.Id}); err == nil {
			receipts[i], receipt = final, final
		}
		if !receipt.Confirmed {
			failures = errors.Join(failures, fmt.Errorf("the resume of %s is not confirmed by %s; check again with `bulkhead receipt show %s`",
				formatScope(receipt.Scope), unconfirmedParties(receipt), receipt.Id))
		}
	}
	return errors.Join(failures, a.print(listJSON("receipts", receipts), func(p *page) {
		p.row("POOL", "RECEIPT", "SESSIONS", "FREED", "OTHER HOLDS")
		for _, receipt := range receipts {
			p.row(receipt.Scope.GetName(), receipt.Id, receipt.Sessions, receipt.Freed, len(receipt.Remaining))
		}
	}))
}
