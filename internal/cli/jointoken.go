package cli

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

func (a *app) nodeTokenCommand() *cobra.Command {
	var (
		request   = &pb.CreateJoinTokenRequest{}
		partition string
		ttl       time.Duration
	)
	cmd := &cobra.Command{
		Use:   "token --partition SENSITIVITY:TENANCY",
		Short: "Make a token that lets nodes join one partition",
		Example: `  bulkhead node token --partition confidential:acme --max-cpus 64 --max-memory 256GiB
  bulkhead node token --partition internal:shared --nodes 40 --ttl 8h`,
		Args:    takes(),
		PreRunE: requires("partition"),
		RunE: a.online(func(ctx context.Context, _ []string) error {
			parsed, err := parsePartition(partition)
			if err != nil {
				return err
			}
			if request.Nodes == 0 {
				return usagef("a token for --nodes 0 could never be used; leave the flag out for one node")
			}
			request.Partition, request.Ttl = parsed, durationpb.New(ttl)
			token, err := a.client.Nodes.CreateJoinToken(ctx, request)
			if err != nil {
				return err
			}
			return a.print(token, func(p *page) { p.linef("%s", token.Token) })
		}),
	}
	flags := cmd.Flags()
	flags.StringVar(&partition, "partition", "", "`SENSITIVITY:TENANCY`; the tenancy is a tenant's name, shared or claimable")
	flags.Uint32Var(&request.Nodes, "nodes", 1, "how many nodes may join with it")
	flags.DurationVar(&ttl, "ttl", time.Hour, "how long the token can be used")
	flags.Uint32Var(&request.MaxCpus, "max-cpus", 0, "the most CPUs that each node may offer (default: 1024)")
	flags.Var((*size)(&request.MaxMemoryMib), "max-memory", "the most memory that each node may offer (default: 16TiB)")
	cmd.AddCommand(a.joinTokenListCommand(), a.joinTokenRevokeCommand())
	return cmd
}

func (a *app) joinTokenListCommand() *cobra.Command {
	var limit uint
	cmd := &cobra.Command{
		Use:     "list",
		Aliases: []string{"ls"},
		Short:   "List the join tokens that can still be used",
		Example: "  bulkhead node token list",
		Args:    takes(),
		RunE: a.online(func(ctx context.Context, _ []string) error {
			list, err := fetchPages(ctx, a.client.Nodes.ListJoinTokens, &pb.ListJoinTokensRequest{}, limit)
			if err != nil {
				return err
			}
			return a.print(list, func(p *page) {
				p.row("ID", "PARTITION", "JOINED", "EXPIRES", "CREATED BY")
				for _, token := range list.Tokens {
					var admits any = wire.DecodePartition(token.Partition)
					if token.Gateway {
						admits = "(a gateway)"
					}
					p.row(token.Id, admits, fmt.Sprintf("%d of %d", token.Joined, token.Nodes), formatTime(token.ExpiresAt), token.CreatedBy)
				}
			})
		}),
	}
	addLimitFlag(cmd, &limit)
	return cmd
}

func (a *app) joinTokenRevokeCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "revoke ID",
		Short:   "Let no more nodes join with a token; those that have stay",
		Example: "  bulkhead node token revoke j-5f0c1d2e3a4b6978",
		Args:    takes("ID"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			// The servers log the id, so a secret that is given in its place must not be sent.
			if !strings.HasPrefix(args[0], "j-") {
				return usagef("that is not a join token's id, which starts with j-; `bulkhead node token list` shows the ids")
			}
			response, err := a.client.Nodes.RevokeJoinToken(ctx, &pb.RevokeJoinTokenRequest{Id: args[0]})
			if err != nil {
				return err
			}
			return a.print(response, func(p *page) { p.linef("Revoked join token %s", args[0]) })
		}),
	}
}
