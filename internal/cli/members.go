package cli

import (
	"context"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func (a *app) serverMembersCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "members",
		Aliases: []string{"list", "ls"},
		Short:   "List the servers, as the one that answers sees them",
		Long: `List the servers, as the one that answers sees them.
It says how many more can be lost, and needs no quorum.`,
		Example: "  bulkhead server members",
		Args:    takes(),
		RunE: a.online(func(ctx context.Context, _ []string) error {
			list, err := a.client.Servers.ListServers(ctx, &pb.ListServersRequest{})
			if err != nil {
				return err
			}
			return a.print(list, func(p *page) {
				renderServers(p, list.Servers)
				renderQuorum(p, list)
			})
		}),
	}
}

const noQuorum = "There is no quorum with a leader: nothing can be changed, and nodes freeze their sessions as their leases end"

func renderServers(p *page, servers []*pb.Server) {
	p.row("SERVER", "STATE", "ADDRESS", "APPLIED", "RELEASE", "LOG VERSION")
	for _, server := range servers {
		if server.State == api.ServerUnreachable {
			p.row(server.Name, stateCell(server.State), server.Address, "", "", "")
		} else {
			p.row(server.Name, stateCell(server.State), server.Address, server.AppliedIndex, server.Release, server.LogVersion)
		}
	}
}

func renderQuorum(p *page, list *pb.ListServersResponse) {
	switch {
	case !list.Quorum:
		p.tintedf(bad, noQuorum)
	case list.Tolerates == 0:
		p.linef("The fleet has a quorum, and would lose it with one more server")
	default:
		p.linef("The fleet has a quorum, and can lose %s", plural(list.Tolerates, "server"))
	}
}

func (a *app) serverTokenCommand() *cobra.Command {
	var ttl time.Duration
	cmd := &cobra.Command{
		Use:   "token",
		Short: "Make a token with which one more server can join",
		Long: `Make a token with which one more server can join.
Whoever uses it is given the fleet's keys, so guard it as you would those.`,
		Example: "  bulkhead server token > server.token",
		Args:    takes(),
		RunE: a.online(func(ctx context.Context, _ []string) error {
			token, err := a.client.Servers.CreateServerToken(ctx, &pb.CreateServerTokenRequest{Ttl: durationpb.New(ttl)})
			if err != nil {
				return err
			}
			return a.print(token, func(p *page) { p.linef("%s", token.Token) })
		}),
	}
	cmd.Flags().DurationVar(&ttl, "ttl", time.Hour, "how long the token can be used, up to 24h")
	return cmd
}

func (a *app) serverRemoveCommand() *cobra.Command {
	var yes bool
	cmd := &cobra.Command{
		Use:   "remove NAME",
		Short: "Take a server out of the fleet, if the rest keep a quorum",
		Long: `Take a server out of the fleet, if the rest keep a quorum.
It exits when it learns of this. Its data directory still holds the fleet's keys: erase it.`,
		Example: "  bulkhead server remove server-3",
		Args:    takes("NAME"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			if err := a.confirm("Remove server "+args[0], yes); err != nil {
				return err
			}
			removed, err := a.client.Servers.RemoveServer(ctx, &pb.RemoveServerRequest{Name: args[0]})
			if err != nil {
				return err
			}
			return a.print(removed, func(p *page) {
				p.linef("Removed server %s; erase its data directory, which holds the fleet's keys", args[0])
			})
		}),
	}
	addYesFlag(cmd, &yes)
	return cmd
}

func (a *app) serverTransferCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "transfer [NAME]",
		Short:   "Hand leadership to a server, or to whichever is furthest along",
		Example: "  bulkhead server transfer server-2",
		Args:    takes("[NAME]"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			transfer, err := a.client.Servers.TransferLeadership(ctx, &pb.TransferLeadershipRequest{Name: optional(args)})
			if err != nil {
				return err
			}
			return a.print(transfer, func(p *page) { p.linef("Server %s leads", transfer.Leader) })
		}),
	}
}
