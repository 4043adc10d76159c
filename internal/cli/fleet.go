package cli

import (
	"context"
	"encoding/json"

	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleetfile"
)

func (a *app) fleetCommand() *cobra.Command {
	return noun("fleet", "Show or stop the whole fleet",
		append([]*cobra.Command{a.fleetShowCommand(), a.schemaCommand()}, a.holdVerbs(api.ScopeFleet, "", "")...)...)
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

func (a *app) schemaCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "schema",
		Short: "Print the JSON Schema of a fleet file, for editors; offline",
		Long: `Print the JSON Schema of a fleet file, for editors; offline.
For the YAML language server, begin the file with: # yaml-language-server: $schema=fleet.schema.json`,
		Example: "  bulkhead fleet schema > fleet.schema.json",
		Args:    takes(),
		RunE: func(*cobra.Command, []string) error {
			return a.print(json.RawMessage(fleetfile.Schema), func(p *page) { p.lines(fleetfile.Schema) })
		},
	}
}

func renderDestinations(p *page, destinations []*pb.Destination) {
	p.row("DESTINATION", "URL", "TOOLS", "OWNER", "PURPOSE")
	for _, destination := range destinations {
		p.row(destination.Tenant+"/"+destination.Name, destination.Url, len(destination.Tools), destination.Owner, destination.Purpose)
	}
}
