package cli

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

func (a *app) nodeCommand() *cobra.Command {
	return noun("node", "Run, admit, list and stop the hosts that run sessions", append([]*cobra.Command{
		a.nodeListCommand(), a.nodeShowCommand(), a.nodeTokenCommand(), a.nodeDrainCommand(), a.nodeReleaseCommand(),
		a.nodeRemoveCommand(), a.nodeConfirmCommand(), a.nodeLocalCommand(), a.topologyCommand(),
		a.nodeRunCommand(), a.nodeWatchdogCommand(), a.nodeWipeCommand(),
	}, a.holdVerbs(api.ScopeNode, "NAME", "node-1")...)...)
}

func (a *app) nodeListCommand() *cobra.Command {
	var (
		partition = &pb.Partition{}
		state     string
		limit     uint
	)
	cmd := &cobra.Command{
		Use:     "list",
		Aliases: []string{"ls"},
		Short:   "List nodes and what they have free",
		Example: "  bulkhead node list --state ready",
		Args:    takes(),
		RunE: a.online(func(ctx context.Context, _ []string) error {
			list, err := fetchPages(ctx, a.client.Nodes.ListNodes, &pb.ListNodesRequest{Partition: partition, State: state}, limit)
			if err != nil {
				return err
			}
			return a.print(list, func(p *page) { renderNodes(p, list.Nodes) })
		}),
	}
	cmd.Flags().StringVar(&partition.Sensitivity, "sensitivity", "", "only nodes of this sensitivity")
	cmd.Flags().StringVar(&partition.Tenancy, "tenancy", "", "only nodes of this tenant, or shared or claimable")
	cmd.Flags().StringVar(&state, "state", "", "only nodes in this state")
	offer(cmd, "sensitivity", fleet.Sensitivities...)
	offer(cmd, "state", fleet.NodeStates...)
	addLimitFlag(cmd, &limit)
	return cmd
}

func renderNodes(p *page, nodes []*pb.Node) {
	p.row("NODE", "STATE", "PARTITION", "ISOLATION", "FREE CORES", "FREE MEMORY", "SESSIONS", "PARKED", "WARM", "DRAIN", "PROBLEM")
	for _, node := range nodes {
		p.row(node.Name, stateCell(node.State), formatPartition(node), node.Isolation, freeCores(node), freeMemory(node),
			node.Sessions, node.ParkedSessions, node.WarmVms, formatDrainDeadline(node.Drain), node.Problem)
	}
}

func (a *app) nodeShowCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "show NAME",
		Short:   "Show one node",
		Example: "  bulkhead node show node-1",
		Args:    takes("NAME"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			node, err := a.client.Nodes.GetNode(ctx, &pb.GetNodeRequest{Name: args[0]})
			if err != nil {
				return err
			}
			return a.print(node, func(p *page) {
				p.field("Name", node.Name)
				p.field("State", stateCell(node.State))
				p.field("Problem", node.Problem)
				p.field("Drain", formatDrain(node.Drain))
				p.field("Partition", formatPartition(node))
				p.field("Address", node.Address)
				p.field("Runtime", node.Runtime)
				p.field("Isolation", formatIsolation(node.Isolation))
				p.field("Free cores", freeCores(node))
				p.field("Free memory", freeMemory(node))
				p.field("Sessions", node.Sessions)
				p.field("Parked sessions", node.ParkedSessions)
				p.field("Warm VMs", node.WarmVms)
				p.field("Joined", formatTime(node.JoinedAt))
			})
		}),
	}
}

func parsePartition(text string) (*pb.Partition, error) {
	sensitivity, tenancy, _ := strings.Cut(strings.ToLower(text), ":")
	if sensitivity == "" || tenancy == "" {
		return nil, usagef("cannot use --partition %q: write it as SENSITIVITY:TENANCY, such as internal:shared", text)
	}
	partition := &pb.Partition{Sensitivity: sensitivity, Tenancy: tenancy}
	if err := cmp.Or(wire.DecodePartition(partition).Validate(), fleet.ValidateName(tenancy)); err != nil {
		return nil, usagef("cannot use --partition %s: %w", text, err)
	}
	return partition, nil
}

func formatPartition(node *pb.Node) string {
	partition := node.Partition.GetSensitivity() + ":" + node.Partition.GetTenancy()
	if node.ClaimedBy != "" {
		partition += " (by " + node.ClaimedBy + ")"
	}
	return partition
}

func freeCores(node *pb.Node) string { return fmt.Sprintf("%d of %d", node.FreeCores, node.Cores) }

func freeMemory(node *pb.Node) string {
	return formatMiB(node.FreeMemoryMib) + " of " + formatMiB(node.MemoryMib)
}

func (a *app) nodeRemoveCommand() *cobra.Command {
	var yes bool
	cmd := &cobra.Command{
		Use:     "remove NAME",
		Short:   "Forget a node that is revoked, unreachable or empty; an unreachable one's sessions are lost",
		Example: "  bulkhead node remove node-1",
		Args:    takes("NAME"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			if err := a.confirm("Remove node "+args[0], yes); err != nil {
				return err
			}
			response, err := a.client.Nodes.RemoveNode(ctx, &pb.RemoveNodeRequest{Name: args[0]})
			if err != nil {
				return err
			}
			return a.print(response, func(p *page) { p.linef("Removed node %s", args[0]) })
		}),
	}
	addYesFlag(cmd, &yes)
	return cmd
}
