package cli

import (
	"bytes"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"
	"github.com/spiffe/go-spiffe/v2/bundle/spiffebundle"
	"github.com/spiffe/go-spiffe/v2/spiffeid"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/durable"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
)

func (a *app) identityCommand() *cobra.Command {
	return noun("identity", "Issue and verify the identities of sessions",
		a.jwtCommand(), a.x509Command(), a.socketCommand(), a.bundleCommand(), a.verifyCommand(), a.introspectCommand(), a.rotateCommand())
}

func (a *app) jwtCommand() *cobra.Command {
	var destination string
	cmd := &cobra.Command{
		Use:     "jwt ID --dest DESTINATION",
		Short:   "Print a session's JWT-SVID for one destination",
		Example: "  bulkhead identity jwt " + exampleID + " --dest tickets",
		Args:    takes("ID"),
		PreRunE: requires("dest"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			if err := a.awaitStart(ctx, args[0]); err != nil {
				return err
			}
			svid, err := a.client.Identity.IssueJWTSVID(ctx, &pb.IssueJWTSVIDRequest{Session: args[0], Destination: destination})
			if err != nil {
				return err
			}
			return a.print(svid, func(p *page) { p.linef("%s", svid.Token) })
		}),
	}
	cmd.Flags().StringVar(&destination, "dest", "", "the destination's `name` within the session's tenant")
	return cmd
}

func (a *app) x509Command() *cobra.Command {
	var destination, keyFile string
	cmd := &cobra.Command{
		Use:     "x509 ID --dest DESTINATION",
		Short:   "Print a session's X.509-SVID for one destination",
		Long:    "Print a session's X.509-SVID for one destination, as a PEM chain.\nIts key is made here and never sent. Without --key-out it is thrown away.",
		Example: "  bulkhead identity x509 " + exampleID + " --dest tickets --key-out svid.key > svid.pem",
		Args:    takes("ID"),
		PreRunE: requires("dest"),
		RunE: a.online(func(ctx context.Context, args []string) error {
			if err := a.awaitStart(ctx, args[0]); err != nil {
				return err
			}
			svid, key, err := a.issueX509(ctx, args[0], destination)
			if err != nil {
				return err
			}
			if keyFile != "" {
				if err := writeKey(keyFile, key); err != nil {
					return fmt.Errorf("cannot write the key: %w", err)
				}
			}
			return a.print(svid, func(p *page) { p.lines(svid.Chain) })
		}),
	}
	cmd.Flags().StringVar(&destination, "dest", "", "the destination's `name` within the session's tenant")
	cmd.Flags().StringVar(&keyFile, "key-out", "", "write the private key to this `file`, with mode 0600")
	return cmd
}

func (a *app) issueX509(ctx context.Context, session, destination string) (svid *pb.X509SVID, keyPEM []byte, err error) {
	key, err := pki.NewKey()
	if err != nil {
		return nil, nil, err
	}
	csr, err := pki.NewCSR(key)
	if err != nil {
		return nil, nil, err
	}
	if keyPEM, err = pki.EncodeKey(key); err != nil {
		return nil, nil, err
	}
	svid, err = a.client.Identity.IssueX509SVID(ctx, &pb.IssueX509SVIDRequest{Session: session, Destination: destination, Csr: string(csr)})
	return svid, keyPEM, err
}

// writeKey replaces the file: one that exists may be readable by others, or open already.
func writeKey(path string, key []byte) error {
	if info, err := os.Lstat(path); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file", path)
	}
	return durable.WriteFile(path, key, 0o600)
}

func (a *app) bundleCommand() *cobra.Command {
	var format string
	cmd := &cobra.Command{
		Use:   "bundle",
		Short: "Print the public keys that verify SVIDs",
		Example: `  bulkhead identity bundle > roots.pem
  bulkhead identity bundle --format spiffe > bundle.json`,
		Args: takes(),
		RunE: a.online(func(ctx context.Context, _ []string) error {
			if format != "pem" && format != "spiffe" {
				return usagef("--format is %q; it takes pem or spiffe", format)
			}
			bundle, err := a.client.Identity.GetBundle(ctx, &pb.GetBundleRequest{})
			if err != nil {
				return err
			}
			text := bundle.X509Roots
			if format == "spiffe" {
				text = bundle.SpiffeBundle
			}
			return a.print(bundle, func(p *page) { p.lines(text) })
		}),
	}
	cmd.Flags().StringVar(&format, "format", "pem", "pem for the X.509 roots, or spiffe for a SPIFFE bundle with the JWT keys too")
	return cmd
}

// loadBundle reads a file in either format that `identity bundle` writes, or without one asks the fleet.
func (a *app) loadBundle(ctx context.Context, path string) (*spiffebundle.Bundle, error) {
	if path != "" {
		content, err := readFile(path, maxCredentialBytes)
		if err != nil {
			return nil, err
		}
		return parseBundle(content)
	}
	if err := a.connect(); err != nil {
		return nil, err
	}
	defer a.client.Close()
	bundle, err := a.client.Identity.GetBundle(ctx, &pb.GetBundleRequest{})
	if err != nil {
		return nil, err
	}
	domain, err := spiffeid.TrustDomainFromString(bundle.TrustDomain)
	if err != nil {
		return nil, err
	}
	return spiffebundle.Parse(domain, []byte(bundle.SpiffeBundle))
}

func parseBundle(content []byte) (*spiffebundle.Bundle, error) {
	// Neither format states the trust domain, so the keys are read first and the roots then name it.
	bundle := spiffebundle.New(spiffeid.TrustDomain{})
	if bytes.HasPrefix(bytes.TrimSpace(content), []byte("{")) {
		var err error
		if bundle, err = spiffebundle.Parse(spiffeid.TrustDomain{}, content); err != nil {
			return nil, fmt.Errorf("%w; write it with `bulkhead identity bundle --format spiffe`", err)
		}
	} else {
		roots, err := pki.ParseCertificates(content)
		if err != nil {
			return nil, err
		}
		bundle.SetX509Authorities(roots)
	}
	domain, err := trustDomainOf(bundle.X509Authorities())
	if err != nil {
		return nil, err
	}
	named := spiffebundle.FromX509Authorities(domain, bundle.X509Authorities())
	named.SetJWTAuthorities(bundle.JWTAuthorities())
	return named, nil
}

func trustDomainOf(roots []*x509.Certificate) (spiffeid.TrustDomain, error) {
	if len(roots) == 0 || len(roots[0].URIs) != 1 {
		return spiffeid.TrustDomain{}, errors.New("it has no root that names a trust domain; write it with `bulkhead identity bundle`")
	}
	return spiffeid.TrustDomainFromURI(roots[0].URIs[0])
}
