package cli

import (
	"context"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func (a *app) fleetCommand() *cobra.Command {
	return noun("fleet", "Show or stop the whole fleet",
		append([]*cobra.Command{a.fleetShowCommand()}, a.holdVerbs(api.ScopeFleet, "", "")...)...)
}

func (a *app) poolCommand() *cobra.Command {
	return noun("pool", "List, delete and stop pools",
		append([]*cobra.Command{a.poolListCommand(), a.poolWarmCommand(), a.poolDeleteCommand(), a.poolConfirmCommand(), a.superviseCommand(), a.unsuperviseCommand()}, a.holdVerbs(api.ScopePool, "TENANT/POOL", "acme/triage")...)...)
}

func (a *app) tenantCommand() *cobra.Command {
	return noun("tenant", "List, delete and stop tenants",
		append([]*cobra.Command{a.tenantListCommand(), a.tenantDeleteCommand()}, a.holdVerbs(api.ScopeTenant, "TENANT", "acme")...)...)
}

func (a *app) fleetShowCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "show",
		Short: "Show the tenants, pools and destinations in force",
		Example: `  bulkhead fleet show
  bulkhead fleet show --json > fleet.json    # a valid fleet file`,
		Args: takes(),
		RunE: a.online(func(ctx context.Context, _ []string) error {
			spec, err := a.client.Fleet.GetFleet(ctx, &pb.GetFleetRequest{})
			if err != nil {
				return err
			}
			return a.print(spec, func(p *page) {
				renderTenants(p, spec.Tenants)
				p.gap()
				renderPools(p, spec.Pools)
				p.gap()
				renderDestinations(p, spec.Destinations)
			})
		}),
	}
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
			if err := a.confirmDelete("pool "+args[0], yes); err != nil {
				return err
			}
			return a.printChanges(a.client.Fleet.DeletePool(ctx, &pb.DeletePoolRequest{Pool: args[0]}))
		}),
	}
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask")
	return cmd
}

func (a *app) tenantListCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "list",
		Aliases: []string{"ls"},
		Short:   "List tenants and their quotas",
		Example: "  bulkhead tenant list",
		Args:    takes(),
		RunE: a.online(func(ctx context.Context, _ []string) error {
			spec, err := a.client.Fleet.GetFleet(ctx, &pb.GetFleetRequest{})
			if err != nil {
				return err
			}
			return a.print(listJSON("tenants", spec.Tenants), func(p *page) { renderTenants(p, spec.Tenants) })
		}),
	}
}

func (a *app) tenantDeleteCommand() *cobra.Command {
	var yes, cascade bool
	cmd := &cobra.Command{
		Use:     "delete TENANT",
		Short:   "Delete a tenant that has no live sessions or nodes of its own",
		Example: "  bulkhead tenant delete acme --cascade",
		Args:    takes("TENANT"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			what := "tenant " + args[0]
			if cascade {
				what += " with its pools and destinations"
			}
			if err := a.confirmDelete(what, yes); err != nil {
				return err
			}
			return a.printChanges(a.client.Fleet.DeleteTenant(ctx, &pb.DeleteTenantRequest{Tenant: args[0], Cascade: cascade}))
		}),
	}
	cmd.Flags().BoolVar(&cascade, "cascade", false, "also delete its pools and destinations")
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask")
	return cmd
}

func renderTenants(p *page, tenants []*pb.Tenant) {
	const unlimited = "unlimited"
	p.row("TENANT", "MAX SESSIONS", "MAX VCPUS", "MAX CORES", "MAX MEMORY", "MAX CLAIMED NODES")
	for _, tenant := range tenants {
		quota := tenant.Quota
		if quota == nil {
			quota = &pb.Quota{}
		}
		p.row(tenant.Name, formatOptional(quota.Sessions, unlimited), formatOptional(quota.Vcpus, unlimited), formatOptional(quota.Cores, unlimited),
			formatOptional(quota.Memory, unlimited), formatOptional(quota.ClaimedNodes, unlimited))
	}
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

func renderDestinations(p *page, destinations []*pb.Destination) {
	p.row("DESTINATION", "URL", "TOOLS", "OWNER", "PURPOSE")
	for _, destination := range destinations {
		p.row(destination.Tenant+"/"+destination.Name, destination.Url, len(destination.Tools), destination.Owner, destination.Purpose)
	}
}
