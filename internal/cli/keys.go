package cli

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

func signingFlags(flags *pflag.FlagSet, config *scheduler.Signing) {
	flags.DurationVar(&config.RotateEvery, "key-rotation", 24*time.Hour, "how long a key signs sessions' identities")
	flags.DurationVar(&config.RefreshHint, "bundle-refresh", 5*time.Minute, "how often relying parties are told to fetch the bundle; a key is published for three times this before it signs")
	flags.StringVar(&config.IssuerURL, "issuer-url", "", "the `URL` that JWT-SVIDs name as their issuer, under which OpenID Connect discovery is reached")
	flags.StringVar(&config.UpstreamCommand, "upstream-command", "", "a `program` that reads a certificate request, and prints the chain that your CA signs for it")
	flags.StringVar(&config.SPIREServer, "upstream-spire-server", "", "`HOST:PORT` of a SPIRE server that is to be the upstream CA")
	flags.StringVar(&config.SPIREAgent, "upstream-spire-agent", "", "this host's SPIRE agent, as unix:///`PATH`")
}

func (a *app) rotateCommand() *cobra.Command {
	request := &pb.RotateKeysRequest{}
	cmd := &cobra.Command{
		Use:     "rotate",
		Short:   "Replace the keys that sign identities, ahead of schedule",
		Example: "  bulkhead identity rotate",
		Args:    takes(),
		RunE: a.online(func(ctx context.Context, _ []string) error {
			rotation, err := a.client.Identity.RotateKeys(ctx, request)
			if err != nil {
				return err
			}
			return a.print(rotation, func(p *page) {
				if request.Compromised {
					p.linef("Key %s signs, and every other is withdrawn; relying parties must fetch the bundle again", rotation.KeyId)
				} else {
					p.linef("Key %s is published, and signs in %s", rotation.KeyId, rotation.SignsIn.AsDuration().Round(time.Second))
				}
			})
		}),
	}
	cmd.Flags().BoolVar(&request.Compromised, "compromised", false, "withdraw the old keys at once; every SVID that is out stops working")
	return cmd
}

func (a *app) introspectCommand() *cobra.Command {
	request := &pb.IntrospectRequest{}
	cmd := &cobra.Command{
		Use:     "introspect --dest TENANT/DESTINATION [FILE]",
		Short:   "Ask whether a destination should accept a JWT-SVID or a PEM chain just now",
		Example: "  bulkhead identity jwt " + exampleID + " --dest tickets | bulkhead identity introspect --dest acme/tickets",
		Args:    takes("[FILE]"),
		PreRunE: requires("dest"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			svid, err := a.readSVID(args)
			if err != nil {
				return err
			}
			if request.Token = string(svid); strings.Contains(request.Token, "-----BEGIN") {
				request.Token, request.Chain = "", string(svid)
			}
			verdict, err := a.client.Identity.Introspect(ctx, request)
			if err != nil {
				return err
			}
			if !verdict.Active {
				return fmt.Errorf("it is refused: %s", verdict.Reason)
			}
			return a.print(verdict, func(p *page) { p.linef("%s", verdict.SpiffeId) })
		}),
	}
	cmd.Flags().StringVar(&request.Destination, "dest", "", "the destination, as `TENANT/NAME`")
	return cmd
}
