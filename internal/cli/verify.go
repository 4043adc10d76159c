package cli

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spiffe/go-spiffe/v2/bundle/spiffebundle"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/identity"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
)

type verifyFlags struct{ tenant, destination, audience, bundleFile string }

func (a *app) verifyCommand() *cobra.Command {
	var f verifyFlags
	cmd := &cobra.Command{
		Use:   "verify --tenant TENANT (--dest DESTINATION | --audience URL) [FILE]",
		Short: "Check an SVID as a destination would, and print its SPIFFE ID",
		Long: `Check an SVID as a destination would, and print its SPIFFE ID.

FILE, or else stdin, holds a PEM chain with --dest and a JWT with --audience. It exits 1 if that is refused.
An SVID passes until it expires, at most five minutes after it was signed, even if its session has been
paused or revoked since; "identity introspect" knows of that.`,
		Example: `  bulkhead identity verify --tenant acme --dest tickets svid.pem
  bulkhead identity jwt "$ID" --dest tickets | bulkhead identity verify --tenant acme --audience https://tickets.example.test`,
		Args:    takes("[FILE]"),
		PreRunE: requires("tenant"),
		RunE: func(cmd *cobra.Command, args []string) error {
			if (f.destination == "") == (f.audience == "") {
				return usagef("give either --dest, for a PEM chain, or --audience, for a JWT")
			}
			svid, err := a.readSVID(args)
			if err != nil {
				return err
			}
			return a.verify(cmd.Context(), svid, f)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&f.tenant, "tenant", "", "the tenant that the session must belong to")
	flags.StringVar(&f.destination, "dest", "", "the destination `name` that a PEM chain must be for")
	flags.StringVar(&f.audience, "audience", "", "the origin `URL` that a JWT must be for")
	flags.StringVar(&f.bundleFile, "bundle", "", "verify offline, against a `file` from 'identity bundle' (default: the fleet's bundle)")
	return cmd
}

// readSVID reads the file in args, or else stdin.
func (a *app) readSVID(args []string) (svid []byte, err error) {
	switch {
	case len(args) > 0 && args[0] != "-":
		svid, err = readFile(args[0], maxCredentialBytes)
	case len(args) == 0 && a.stdinIsTerminal():
		return nil, usagef("missing FILE")
	default:
		svid, err = readAll(a.stdin, maxCredentialBytes)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot read the SVID: %w", err)
	}
	return bytes.TrimSpace(svid), nil
}

func (a *app) verify(ctx context.Context, svid []byte, f verifyFlags) error {
	bundle, err := a.loadBundle(ctx, f.bundleFile)
	if err != nil {
		return fmt.Errorf("cannot load the bundle: %w", err)
	}
	id, err := f.check(svid, bundle)
	if err != nil {
		return err
	}
	return a.print(map[string]string{"spiffe_id": id.String()}, func(p *page) { p.linef("%s", id) })
}

func (f verifyFlags) check(svid []byte, bundle *spiffebundle.Bundle) (identity.ID, error) {
	switch {
	case f.destination != "":
		chain, err := pki.ParseCertificates(svid)
		if err != nil {
			return identity.ID{}, fmt.Errorf("%w; --dest takes a PEM chain, and --audience a JWT", err)
		}
		return identity.VerifyX509(chain, bundle, f.tenant, f.destination)
	case bytes.HasPrefix(svid, []byte("-----BEGIN")):
		return identity.ID{}, errors.New("cannot verify PEM as a JWT; use --dest for a PEM chain")
	case len(bundle.JWTAuthorities()) == 0:
		return identity.ID{}, errors.New("cannot verify a JWT with a bundle that has no JWT key; write it with `bulkhead identity bundle --format spiffe`")
	default:
		return identity.VerifyJWT(string(svid), bundle, f.tenant, f.audience)
	}
}

func (a *app) introspectCommand() *cobra.Command {
	request := &pb.IntrospectRequest{}
	cmd := &cobra.Command{
		Use:   "introspect --dest TENANT/DESTINATION [FILE]",
		Short: "Ask whether a destination should accept a JWT-SVID or a PEM chain just now",
		Long: `Ask whether a destination should accept a JWT-SVID or a PEM chain just now.
It reads FILE, or else stdin, and prints whose it is. It exits 1 if it is refused.`,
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
