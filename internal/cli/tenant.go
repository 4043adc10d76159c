package cli

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func (a *app) tenantCommand() *cobra.Command {
	return noun("tenant", "List, delete and stop tenants",
		append([]*cobra.Command{a.tenantListCommand(), a.tenantDeleteCommand()}, a.holdVerbs(api.ScopeTenant, "TENANT", "acme")...)...)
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
			if err := a.confirm("Delete "+what, yes); err != nil {
				return err
			}
			return a.printChanges(a.client.Fleet.DeleteTenant(ctx, &pb.DeleteTenantRequest{Tenant: args[0], Cascade: cascade}))
		}),
	}
	cmd.Flags().BoolVar(&cascade, "cascade", false, "also delete its pools and destinations")
	addYesFlag(cmd, &yes)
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
