package cli

import (
	"context"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func (a *app) poolCommand() *cobra.Command {
	return noun("pool", "List, delete and stop pools",
		append([]*cobra.Command{a.poolListCommand(), a.poolWarmCommand(), a.poolDeleteCommand(), a.poolConfirmCommand(), a.superviseCommand(), a.unsuperviseCommand()}, a.holdVerbs(api.ScopePool, "TENANT/POOL", "acme/triage")...)...)
}

func (a *app) poolListCommand() *cobra.Command {
	var tenant string
	cmd := &cobra.Command{
		Use:     "list",
		Aliases: []string{"ls"},
		Short:   "List pools",
		Example: "  bulkhead pool list --tenant acme",
		Args:    takes(),
		RunE: a.online(func(ctx context.Context, _ []string) error {
			spec, err := a.client.Fleet.GetFleet(ctx, &pb.GetFleetRequest{})
			if err != nil {
				return err
			}
			pools := slices.DeleteFunc(spec.Pools, func(pool *pb.Pool) bool { return tenant != "" && pool.Tenant != tenant })
			return a.print(listJSON("pools", pools), func(p *page) { renderPools(p, pools) })
		}),
	}
	cmd.Flags().StringVar(&tenant, "tenant", "", "only the pools of this tenant")
	return cmd
}

func (a *app) poolDeleteCommand() *cobra.Command {
	var yes bool
	cmd := &cobra.Command{
		Use:     "delete TENANT/POOL",
		Short:   "Delete a pool that has no live sessions",
		Example: "  bulkhead pool delete acme/triage",
		Args:    takes("TENANT/POOL"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			if err := a.confirm("Delete pool "+args[0], yes); err != nil {
				return err
			}
			return a.printChanges(a.client.Fleet.DeletePool(ctx, &pb.DeletePoolRequest{Pool: args[0]}))
		}),
	}
	addYesFlag(cmd, &yes)
	return cmd
}

func renderPools(p *page, pools []*pb.Pool) {
	p.row("POOL", "SENSITIVITY", "VCPUS", "MEMORY", "CPU ISOLATION", "TTL", "WARM", "PARK AFTER", "TOOLS", "IMAGE")
	for _, pool := range pools {
		parkAfter := ""
		if pool.ParkAfter != nil {
			parkAfter = pool.ParkAfter.AsDuration().String()
		}
		p.row(pool.Tenant+"/"+pool.Name, pool.Sensitivity, pool.Vcpus, pool.Memory, pool.CpuIsolation,
			pool.Ttl.AsDuration(), pool.Warm, parkAfter, len(pool.Tools), shortenDigest(pool.Image))
	}
}

func shortenDigest(reference string) string {
	const separator, digits = "@sha256:", 12
	if name, digest, _ := strings.Cut(reference, separator); len(digest) > digits {
		return name + separator + digest[:digits]
	}
	return reference
}
