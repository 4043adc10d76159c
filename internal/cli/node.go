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
	"github.com/bulkhead-fleet/bulkhead/internal/host"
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
			nodes, next, err := fetchPages(limit, func(size uint32, token string) ([]*pb.Node, string, error) {
				response, err := a.client.Nodes.ListNodes(ctx, &pb.ListNodesRequest{Partition: partition, State: state, PageSize: size, PageToken: token})
				return response.GetNodes(), response.GetNextPageToken(), err
			})
			if err != nil {
				return err
			}
			return a.print(&pb.ListNodesResponse{Nodes: nodes, NextPageToken: next}, func(p *page) { nodeTable(p, nodes) })
		}),
	}
	cmd.Flags().StringVar(&partition.Sensitivity, "sensitivity", "", "only nodes of this sensitivity")
	cmd.Flags().StringVar(&partition.Tenancy, "tenancy", "", "only nodes of this tenant, or shared or claimable")
	cmd.Flags().StringVar(&state, "state", "", "only nodes in this state")
	addLimitFlag(cmd, &limit)
	return cmd
}

func nodeTable(p *page, nodes []*pb.Node) {
	p.row("NODE", "STATE", "PARTITION", "ISOLATION", "FREE CORES", "FREE MEMORY", "SESSIONS", "PARKED", "WARM", "DRAIN", "PROBLEM")
	for _, node := range nodes {
		p.row(node.Name, node.State, formatPartition(node), node.Isolation, freeCores(node), freeMemory(node),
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
				p.field("State", node.State)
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
			if err := a.confirmDelete("node "+args[0], yes); err != nil {
				return err
			}
			response, err := a.client.Nodes.RemoveNode(ctx, &pb.RemoveNodeRequest{Name: args[0]})
			if err != nil {
				return err
			}
			return a.print(response, func(p *page) { p.linef("Removed node %s", args[0]) })
		}),
	}
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask")
	return cmd
}

func (a *app) topologyCommand() *cobra.Command {
	type cpuJSON struct {
		CPU    int  `json:"cpu"`
		Core   int  `json:"core"`
		Socket int  `json:"socket"`
		L3     *int `json:"l3"`
		NUMA   *int `json:"numa"`
	}
	var sysroot string
	cmd := &cobra.Command{
		Use:     "topology",
		Short:   "Show this host's online CPUs as placement sees them, offline",
		Long:    "Show this host's online CPUs as placement sees them, offline.\nEach core, socket and L3 cache is named by its lowest CPU.",
		Example: "  bulkhead node topology --json",
		Args:    takes(),
		RunE: func(*cobra.Command, []string) error {
			topology, err := host.ReadTopology(sysroot)
			if err != nil {
				return err
			}
			var cpus []cpuJSON
			for _, cpu := range topology.CPUs {
				cpus = append(cpus, cpuJSON{cpu.ID, cpu.Core, cpu.Socket, unlessNone(cpu.L3), unlessNone(cpu.NUMA)})
			}
			return a.print(map[string]any{"cpus": cpus}, func(p *page) {
				p.row("CPU", "CORE", "SOCKET", "L3", "NUMA")
				for _, cpu := range cpus {
					p.row(cpu.CPU, cpu.Core, cpu.Socket, formatOptional(cpu.L3, ""), formatOptional(cpu.NUMA, ""))
				}
			})
		},
	}
	cmd.Flags().StringVar(&sysroot, "sysroot", "/", "read the sys/ in this `directory`")
	return cmd
}

func unlessNone(id int) *int {
	if id == host.None {
		return nil
	}
	return &id
}
