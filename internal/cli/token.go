package cli

import (
	"cmp"
	"context"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func (a *app) tokenCommand() *cobra.Command {
	return noun("token", "Make, list and revoke the tokens of people and programs",
		a.tokenCreateCommand(), a.tokenListCommand(), a.tokenRevokeCommand(), a.tokenConfirmCommand(), a.tokenWhoamiCommand())
}

func (a *app) tokenCreateCommand() *cobra.Command {
	request := &pb.CreateTokenRequest{}
	var ttl time.Duration
	cmd := &cobra.Command{
		Use:   "create NAME --role ROLE",
		Short: "Make a token, and print its secret once",
		Long: `Make a token, and print its secret once. The roles:

  operator      everything
  on-call       reads, pauses and resumes anything
  tenant-admin  runs one tenant; needs --tenant
  harness       runs sessions in the pools named by --pool
  stopper       only pauses; --tenant or --pool may confine it
  auditor       only reads; --tenant may confine it
  verifier      asks whether to accept identities, for a destination; needs --tenant`,
		Example: `  bulkhead token create ci --role harness --pool acme/triage --ttl 7d
  bulkhead token create monitor --role stopper > monitor.token`,
		Args:              takes("NAME"),
		ValidArgsFunction: cobra.NoFileCompletions,
		PreRunE: func(cmd *cobra.Command, args []string) error {
			if cmd.Flags().Changed("ttl") && ttl <= 0 {
				return usagef("--ttl must be a positive duration, such as 12h or 90d")
			}
			return requires("role")(cmd, args)
		},
		RunE: a.online(func(ctx context.Context, args []string) error {
			if request.Name = args[0]; ttl != 0 {
				request.Ttl = durationpb.New(ttl)
			}
			created, err := a.client.Tokens.CreateToken(ctx, request)
			if err != nil {
				return err
			}
			if !a.json {
				a.notef("token %s expires at %s; its secret is not shown again", created.Token.GetName(), formatTime(created.Token.GetExpiresAt()))
			}
			return a.print(created, func(p *page) { p.linef("%s", created.Secret) })
		}),
	}
	flags := cmd.Flags()
	flags.StringVar(&request.Role, "role", "", "operator, on-call, tenant-admin, harness, stopper, auditor or verifier")
	offer(cmd, "role", api.RoleOperator, api.RoleOnCall, api.RoleTenantAdmin, api.RoleHarness, api.RoleStopper, api.RoleAuditor, api.RoleVerifier)
	flags.StringVar(&request.Tenant, "tenant", "", "the `tenant` that it is confined to (default: that of its pools, or your own)")
	flags.StringSliceVar(&request.Pools, "pool", nil, "a `TENANT/POOL` that it is confined to; may be repeated")
	flags.DurationVar(&ttl, "ttl", 0, "how long it works, such as 12h or 90d (default: 30d, at most 366d)")
	return cmd
}

func (a *app) tokenListCommand() *cobra.Command {
	var limit uint
	cmd := &cobra.Command{
		Use:     "list",
		Aliases: []string{"ls"},
		Short:   "List tokens, without their secrets",
		Example: "  bulkhead token list",
		Args:    takes(),
		RunE: a.online(func(ctx context.Context, _ []string) error {
			list, err := fetchPages(ctx, a.client.Tokens.ListTokens, &pb.ListTokensRequest{}, limit)
			if err != nil {
				return err
			}
			return a.print(list, func(p *page) {
				p.row("TOKEN", "ROLE", "STATE", "EXPIRES", "CREATED BY", "POOLS")
				for _, token := range list.Tokens {
					p.row(token.Name, token.Role, stateCell(token.State), formatExpiry(token), token.CreatedBy, strings.Join(token.Pools, ","))
				}
			})
		}),
	}
	addLimitFlag(cmd, &limit)
	return cmd
}

func formatExpiry(token *pb.Token) string { return cmp.Or(formatTime(token.ExpiresAt), "never") }

func (a *app) tokenRevokeCommand() *cobra.Command {
	var yes bool
	cmd := &cobra.Command{
		Use:     "revoke NAME",
		Short:   "Delete a token, and end the calls that it has open",
		Example: "  bulkhead token revoke acme/ci",
		Args:    takes("NAME"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			if err := a.confirm("Revoke token "+args[0], yes); err != nil {
				return err
			}
			response, err := a.client.Tokens.RevokeToken(ctx, &pb.RevokeTokenRequest{Name: args[0]})
			if err != nil {
				return err
			}
			return a.print(response, func(p *page) { p.linef("Revoked token %s", args[0]) })
		}),
	}
	addYesFlag(cmd, &yes)
	return cmd
}

func (a *app) tokenConfirmCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "confirm NAME...",
		Short:   "Let tokens that a restore or recovery suspended work again",
		Example: "  bulkhead token confirm monitor acme/ci",
		Args:    takes("NAME..."),
		RunE: a.online(func(ctx context.Context, names []string) error {
			for _, name := range names {
				token, err := a.client.Tokens.ConfirmToken(ctx, &pb.ConfirmTokenRequest{Name: name})
				if err != nil {
					return err
				}
				if err := a.printItem(token, func(p *page) { p.linef("Token %s is %s", token.Name, token.State) }); err != nil {
					return err
				}
			}
			return nil
		}),
	}
}

func (a *app) tokenWhoamiCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "whoami",
		Short:   "Show the token that you are using",
		Example: "  bulkhead token whoami",
		Args:    takes(),
		RunE: a.online(func(ctx context.Context, _ []string) error {
			token, err := a.client.Tokens.GetOwnToken(ctx, &pb.GetOwnTokenRequest{})
			if err != nil {
				return err
			}
			return a.print(token, func(p *page) {
				p.field("Name", token.Name)
				p.field("Role", token.Role)
				p.field("Tenant", token.Tenant)
				p.field("Pools", strings.Join(token.Pools, ", "))
				p.field("State", stateCell(token.State))
				p.field("Created by", token.CreatedBy)
				p.field("Created", formatTime(token.CreatedAt))
				p.field("Expires", formatExpiry(token))
			})
		}),
	}
}
