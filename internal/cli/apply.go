package cli

import (
	"cmp"
	"context"
	"fmt"

	"github.com/spf13/cobra"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleetfile"
	"github.com/bulkhead-fleet/bulkhead/internal/image"
)

func (a *app) validateCommand() *cobra.Command {
	var file string
	cmd := &cobra.Command{
		Use:   "validate -f FILE",
		Short: "Check a fleet file, offline",
		Long: `Check a fleet file, offline.
With --json it prints the normalised fleet, which is itself a valid fleet file.`,
		Example: `  bulkhead validate -f fleet.yaml
  bulkhead validate -f - --json < fleet.yaml`,
		Args:    takes(),
		PreRunE: requires("file"),
		RunE: func(*cobra.Command, []string) error {
			spec, err := a.loadFleet(file)
			if err != nil {
				return err
			}
			return a.print(spec, func(p *page) {
				p.linef("Valid: %s, %s, %s", plural(len(spec.Tenants), "tenant"),
					plural(len(spec.Destinations), "destination"), plural(len(spec.Pools), "pool"))
			})
		},
	}
	cmd.Flags().StringVarP(&file, "file", "f", "", "the fleet `file`, or - for stdin")
	return cmd
}

func (a *app) applyCommand() *cobra.Command {
	var file string
	request := &pb.ApplyRequest{}
	cmd := &cobra.Command{
		Use:   "apply -f FILE",
		Short: "Add and update what a fleet file declares, all or nothing",
		Long: `Add and update what a fleet file declares, all or nothing, and show the difference.
Each image is pinned to the digest that its reference has now. It warns of a credential that has no secret.`,
		Example: `  bulkhead apply -f fleet.yaml
  bulkhead apply -f fleet.yaml --prune --dry-run`,
		Args:    takes(),
		PreRunE: requires("file"),
		RunE: a.online(func(ctx context.Context, _ []string) (err error) {
			if request.Fleet, err = a.loadFleet(file); err != nil {
				return err
			}
			if err := a.pinImages(ctx, request.Fleet.Pools); err != nil {
				return err
			}
			return a.printChanges(a.client.Fleet.Apply(ctx, request))
		}),
	}
	cmd.Flags().StringVarP(&file, "file", "f", "", "the fleet `file`, or - for stdin")
	cmd.Flags().BoolVar(&request.DryRun, "dry-run", false, "show the changes without making them")
	cmd.Flags().BoolVar(&request.Prune, "prune", false, "also delete what the file does not name")
	return cmd
}

func (a *app) loadFleet(file string) (*pb.Fleet, error) {
	if file == "-" {
		return fleetfile.Parse("stdin", a.stdin)
	}
	return fleetfile.Load(file)
}

// pinImages resolves each reference once, so pools that name one tag get one digest even if the tag moves.
func (a *app) pinImages(ctx context.Context, pools []*pb.Pool) error {
	pinned := map[string]string{}
	for _, pool := range pools {
		if _, known := pinned[pool.Image]; !known {
			end := a.showProgress(ctx, saying("looking up the digest of "+pool.Image))
			reference, err := image.Pin(ctx, pool.Image)
			end()
			if err != nil {
				return fmt.Errorf("pool %s/%s: %w", pool.Tenant, pool.Name, err)
			}
			pinned[pool.Image] = reference
		}
		pool.Image = pinned[pool.Image]
	}
	return nil
}

// printChanges takes the result of any call that changes the fleet.
func (a *app) printChanges(changes *pb.FleetChanges, err error) error {
	if err != nil {
		return err
	}
	for _, warning := range changes.Warnings {
		a.notef("warning: %s", warning)
	}
	return a.print(changes, func(p *page) {
		if len(changes.Changes) == 0 {
			p.linef("No changes")
			return
		}
		counts := map[string]int{}
		for _, change := range changes.Changes {
			counts[change.Action]++
			renderChange(p, change)
		}
		summary := "%d created, %d updated, %d deleted"
		if changes.DryRun {
			summary = "Dry run, nothing was changed: %d to create, %d to update, %d to delete"
		}
		p.gap()
		p.linef(summary, counts["create"], counts["update"], counts["delete"])
	})
}

func renderChange(p *page, change *pb.Change) {
	marks := map[string]string{"create": "+", "update": "~", "delete": "-"}
	tints := map[string]tint{"create": good, "update": notable, "delete": bad}
	p.tintedf(tints[change.Action], "%s %s %s", cmp.Or(marks[change.Action], change.Action), change.Kind, change.Name)
	for _, field := range change.Fields {
		if change.Action == "update" {
			p.linef("    %s: %s -> %s", field.Field, cmp.Or(field.Old, "(none)"), cmp.Or(field.New, "(none)"))
		} else {
			p.linef("    %s: %s", field.Field, cmp.Or(field.New, field.Old))
		}
	}
}
