package cli

import (
	"context"
	"time"

	"github.com/rs/zerolog"
	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/gateway"
)

const defaultGatewayDir = "/var/lib/bulkhead/gateway"

func (a *app) gatewayCommand() *cobra.Command {
	return noun("gateway", "Run, admit, list and retire the gateways, which are sessions' only way out",
		a.gatewayListCommand(), a.gatewayTokenCommand(), a.gatewayRunCommand(), a.gatewayDrainCommand(),
		a.gatewayConfirmCommand(), a.gatewayRevokeCommand(), a.gatewayRemoveCommand())
}

func (a *app) gatewayRunCommand() *cobra.Command {
	var (
		config             gateway.Config
		address, tokenFile string
	)
	cmd := a.daemon(&cobra.Command{
		Use:     "run",
		Short:   "Run a gateway; it needs no root, and belongs on a host that runs no sessions",
		Example: "  bulkhead gateway run --addr https://bulkhead.example.test:7420 --cacert ca.pem --join-token-file join.token",
	}, func(ctx context.Context, log zerolog.Logger) (err error) {
		if config.DrainTimeout < 0 {
			return usagef("--drain-timeout cannot be negative; 0s closes open connections at once")
		}
		joining, err := a.readEnrolment(tokenFile)
		if err != nil {
			return err
		}
		if config.Listener, err = listen(address); err != nil {
			return err
		}
		config.Servers, config.JoinToken, config.CACert, config.Log = joining.servers, joining.token, joining.caCert, log
		return gateway.Run(ctx, config)
	})
	withMetrics(cmd, &config.MetricsListener)
	addAuditSpoolFlag(cmd, &config.AuditSpoolBytes)
	addHostFlag(cmd, &config.Hosts)
	flags := cmd.Flags()
	flags.StringVar(&config.DataDir, "data-dir", defaultGatewayDir, "the gateway's `directory`, which holds its key and its audit spool")
	flags.StringVar(&config.Name, "name", "", "the `name` to join under (default: the host's)")
	flags.StringVar(&tokenFile, "join-token-file", "", "`file` that holds a token from `bulkhead gateway token`; needed, with --cacert, only to join")
	flags.StringVar(&address, "listen", ":7422", "`HOST:PORT` for the nodes' tunnels")
	flags.StringVar(&config.Advertise, "advertise", "", "`HOST:PORT` at which nodes and servers reach this gateway (default: the address that the servers see)")
	flags.DurationVar(&config.DrainTimeout, "drain-timeout", 30*time.Second, "how long open connections have to finish after SIGTERM")
	metadataFlag(flags, &config.AlsoMetadata)
	return cmd
}

func (a *app) gatewayTokenCommand() *cobra.Command {
	var ttl time.Duration
	cmd := &cobra.Command{
		Use:   "token",
		Short: "Make a token that lets one gateway join, and so be sent every secret",
		Long: `Make a token that lets one gateway join, and so be sent every secret.
"node token list" and "node token revoke" cover it too.`,
		Example: "  bulkhead gateway token > join.token",
		Args:    takes(),
		RunE: a.online(func(ctx context.Context, _ []string) error {
			token, err := a.client.Gateways.CreateGatewayToken(ctx, &pb.CreateGatewayTokenRequest{Ttl: durationpb.New(ttl)})
			if err != nil {
				return err
			}
			return a.print(token, func(p *page) { p.linef("%s", token.Token) })
		}),
	}
	cmd.Flags().DurationVar(&ttl, "ttl", time.Hour, "how long the token can be used")
	return cmd
}

func (a *app) gatewayListCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "list",
		Aliases: []string{"ls"},
		Short:   "List gateways",
		Example: "  bulkhead gateway list",
		Args:    takes(),
		RunE: a.online(func(ctx context.Context, _ []string) error {
			list, err := a.client.Gateways.ListGateways(ctx, &pb.ListGatewaysRequest{})
			if err != nil {
				return err
			}
			return a.print(list, func(p *page) {
				p.row("GATEWAY", "STATE", "ADDRESS", "TUNNELS", "JOINED", "PROBLEM")
				for _, g := range list.Gateways {
					p.row(g.Name, stateCell(g.State), g.Address, g.Tunnels, formatTime(g.JoinedAt), g.Problem)
				}
			})
		}),
	}
}

// changesGateway completes a command that changes one gateway, and prints the state that it leaves.
func (a *app) changesGateway(cmd *cobra.Command, change func(ctx context.Context, name string) (*pb.Gateway, error)) *cobra.Command {
	cmd.Args = takes("NAME")
	cmd.RunE = a.online(func(ctx context.Context, args []string) error {
		changed, err := change(ctx, args[0])
		if err != nil {
			return err
		}
		return a.print(changed, func(p *page) {
			p.field("Gateway", changed.Name)
			p.field("State", stateCell(changed.State))
			p.field("Tunnels", changed.Tunnels)
			p.field("Problem", changed.Problem)
		})
	})
	return cmd
}

func (a *app) gatewayDrainCommand() *cobra.Command {
	var cancel bool
	cmd := a.changesGateway(&cobra.Command{
		Use:     "drain NAME",
		Short:   "Have nodes open new connections through other gateways; open ones run on",
		Example: "  bulkhead gateway drain gateway-1\n  bulkhead gateway drain gateway-1 --cancel",
	}, func(ctx context.Context, name string) (*pb.Gateway, error) {
		return a.client.Gateways.DrainGateway(ctx, &pb.DrainGatewayRequest{Name: name, Cancel: cancel})
	})
	cmd.Flags().BoolVar(&cancel, "cancel", false, "let it take new connections again")
	return cmd
}

func (a *app) gatewayConfirmCommand() *cobra.Command {
	return a.changesGateway(&cobra.Command{
		Use:   "confirm NAME",
		Short: "Let a gateway work again after a restore or recovery",
		Long: "Let a gateway work again after a restore or recovery.\n" +
			"It is then sent every secret. If it was revoked or removed since the backup, revoke it again instead.",
		Example: "  bulkhead gateway confirm gateway-1",
	}, func(ctx context.Context, name string) (*pb.Gateway, error) {
		return a.client.Gateways.ConfirmGateway(ctx, &pb.ConfirmGatewayRequest{Name: name})
	})
}

func (a *app) gatewayRevokeCommand() *cobra.Command {
	var yes bool
	cmd := a.changesGateway(&cobra.Command{
		Use:   "revoke NAME",
		Short: "Ban a gateway for good, and close its connections",
		Long: "Ban a gateway for good, and close its connections.\n" +
			"If its host was broken into, replace every secret: it has seen them all.",
		Example: "  bulkhead gateway revoke gateway-1",
	}, func(ctx context.Context, name string) (*pb.Gateway, error) {
		if err := a.confirm("Ban gateway "+name+" for good", yes); err != nil {
			return nil, err
		}
		return a.client.Gateways.RevokeGateway(ctx, &pb.RevokeGatewayRequest{Name: name})
	})
	addYesFlag(cmd, &yes)
	return cmd
}

func (a *app) gatewayRemoveCommand() *cobra.Command {
	var yes bool
	cmd := &cobra.Command{
		Use:   "remove NAME",
		Short: "Forget a gateway that is revoked or unreachable, so that receipts stop waiting for it",
		Long: `Forget a gateway that is revoked or unreachable, so that receipts stop waiting for it.
It first waits until the gateway's last lease has run out.`,
		Example: "  bulkhead gateway remove gateway-1",
		Args:    takes("NAME"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			if err := a.confirm("Remove gateway "+args[0], yes); err != nil {
				return err
			}
			response, err := a.client.Gateways.RemoveGateway(ctx, &pb.RemoveGatewayRequest{Name: args[0]})
			if err != nil {
				return err
			}
			return a.print(response, func(p *page) { p.linef("Removed gateway %s", args[0]) })
		}),
	}
	addYesFlag(cmd, &yes)
	return cmd
}
