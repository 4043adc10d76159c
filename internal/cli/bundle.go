package cli

import (
	"bytes"
	"context"
	"crypto/x509"
	"errors"
	"fmt"

	"github.com/spf13/cobra"
	"github.com/spiffe/go-spiffe/v2/bundle/spiffebundle"
	"github.com/spiffe/go-spiffe/v2/spiffeid"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
)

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
	offer(cmd, "format", "pem", "spiffe")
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
