package cli

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func (a *app) poolWarmCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "warm [TENANT/POOL]",
		Short: "Show the VMs that are booted ahead, and why a pool lacks any",
		Long: `Show the VMs that are booted ahead, and why a pool lacks any.
For one pool, it lists each VM too.`,
		Example: "  bulkhead pool warm acme/triage",
		Args:    takes("[TENANT/POOL]"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			request := &pb.ListWarmPoolsRequest{Pool: optional(args)}
			response, err := a.client.Sessions.ListWarmPools(ctx, request)
			if err != nil {
				return err
			}
			return a.print(response, func(p *page) {
				renderWarmPools(p, response.Pools)
				if request.Pool != "" && len(response.Pools) == 1 {
					renderWarmVMs(p, response.Pools[0].Vms)
				}
			})
		}),
	}
}

func renderWarmPools(p *page, pools []*pb.WarmPool) {
	p.row("POOL", "WANTED", "READY", "BOOTING", "RETIRING", "PROBLEM")
	for _, pool := range pools {
		count := map[string]int{}
		for _, vm := range pool.Vms {
			count[vm.State]++
		}
		p.row(pool.Pool, pool.Wanted, count[api.WarmReady], count[api.WarmBooting], count[api.WarmRetiring], pool.Problem)
	}
}

func renderWarmVMs(p *page, vms []*pb.WarmVM) {
	if len(vms) == 0 {
		return
	}
	p.gap()
	p.row("VM", "STATE", "NODE", "CPUS", "AGE")
	for _, vm := range vms {
		p.row(vm.Id, stateCell(vm.State), vm.Node, formatCPUs(vm.Cpus), formatAge(vm.CreatedAt))
	}
}
