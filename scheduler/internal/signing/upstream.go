package signing

import (
	"bytes"
	"context"
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"net/url"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"
	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"github.com/spiffe/go-spiffe/v2/spiffetls/tlsconfig"
	"github.com/spiffe/go-spiffe/v2/svid/x509svid"
	"github.com/spiffe/go-spiffe/v2/workloadapi"
	svidv1 "github.com/spiffe/spire-api-sdk/proto/spire/api/server/svid/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/bulkhead-fleet/bulkhead/identity"
	"github.com/bulkhead-fleet/bulkhead/internal/issuer"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

const (
	upstreamTimeout = 30 * time.Second
	// minCertificateLife leaves time to replace a key from half way through its life.
	minCertificateLife = 4 * issuer.Lifetime
)

// certifyUpstream replaces the self-signed certificate in stored.
func (k *Keys) certifyUpstream(ctx context.Context, private crypto.Signer, stored *wire.SigningKey, forX509, forJWT issuer.Key) error {
	csr, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{
		Subject: pkix.Name{Organization: []string{"Bulkhead"}, CommonName: "Bulkhead SVID issuer", SerialNumber: forX509.ID},
		URIs:    []*url.URL{k.domain.ID().URL()},
	}, private)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, upstreamTimeout)
	defer cancel()
	ask := k.askCommand
	if k.config.SPIREServer != "" {
		ask = k.askSPIRE
	}
	chain, roots, err := ask(ctx, csr)
	if err != nil {
		return err
	}
	if len(chain) == 0 || len(roots) == 0 {
		return errors.New("its answer needs the new certificate first, then any intermediates, and its root last")
	}
	forX509.Certificate = chain[0].Raw
	if err := k.try(forX509, forJWT, chain, roots); err != nil {
		return fmt.Errorf("its certificate must be a CA's, for the requested key, with %s as its only URI: %w", k.domain.ID(), err)
	}
	stored.Certificate, stored.Intermediates, stored.Roots = chain[0].Raw, raw(chain[1:]), raw(roots)
	return nil
}

// try signs an SVID and verifies it, so that a certificate that would not work never takes over.
func (k *Keys) try(forX509, forJWT issuer.Key, chain, roots []*x509.Certificate) error {
	signer, err := issuer.New(k.domain, forX509, forJWT)
	if err != nil {
		return err
	}
	id, idErr := identity.ParseID(k.domain.IDString() + "/tenant/t/pool/p/session/s/dest/d")
	key, keyErr := pki.NewKey()
	if err := errors.Join(idErr, keyErr); err != nil {
		return err
	}
	leaf, err := signer.SignX509(id, key.Public(), time.Now())
	if err != nil {
		return err
	}
	if _, _, err := x509svid.Verify(append([]*x509.Certificate{leaf}, chain...), x509bundle.FromX509Authorities(k.domain, roots)); err != nil {
		return err
	}
	if left := time.Until(chain[0].NotAfter); left < minCertificateLife {
		return fmt.Errorf("it lasts %s, and must last at least %s", left.Round(time.Second), minCertificateLife)
	}
	return nil
}

func raw(certificates []*x509.Certificate) (ders [][]byte) {
	for _, certificate := range certificates {
		ders = append(ders, certificate.Raw)
	}
	return ders
}

func (k *Keys) askCommand(ctx context.Context, csr []byte) (chain, roots []*x509.Certificate, err error) {
	command := exec.CommandContext(ctx, k.config.UpstreamCommand)
	command.Stdin, command.WaitDelay = bytes.NewReader(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: csr})), time.Second
	output, err := command.Output()
	if failed, ok := errors.AsType[*exec.ExitError](err); ok {
		err = fmt.Errorf("%w: %s", err, transport.Clip(strings.TrimSpace(string(failed.Stderr)), 1024))
	}
	if err == nil {
		chain, err = pki.ParseCertificates(output)
	}
	if err != nil {
		return nil, nil, fmt.Errorf("%s: %w", k.config.UpstreamCommand, err)
	}
	last := len(chain) - 1
	return chain[:last], chain[last:], nil
}

// askSPIRE does what a nested SPIRE server does, so this server needs a downstream registration entry.
func (k *Keys) askSPIRE(ctx context.Context, csr []byte) (chain, roots []*x509.Certificate, err error) {
	own, err := workloadapi.FetchX509Context(ctx, workloadapi.WithAddr(k.config.SPIREAgent))
	if err != nil {
		return nil, nil, fmt.Errorf("cannot get this server's SVID from the SPIRE agent at %s: %w", k.config.SPIREAgent, err)
	}
	if theirs := own.DefaultSVID().ID.TrustDomain(); theirs != k.domain {
		return nil, nil, fmt.Errorf("SPIRE's trust domain is %s, and the fleet's must be the same, not %s", theirs, k.domain)
	}
	config := tlsconfig.MTLSClientConfig(own.DefaultSVID(), own.Bundles, tlsconfig.AuthorizeID(spiffeid.RequireFromPath(k.domain, "/spire/server")))
	conn, err := grpc.NewClient(k.config.SPIREServer, grpc.WithTransportCredentials(credentials.NewTLS(config)), grpc.WithNoProxy())
	if err != nil {
		return nil, nil, err
	}
	defer conn.Close()
	signed, err := svidv1.NewSVIDClient(conn).NewDownstreamX509CA(ctx, &svidv1.NewDownstreamX509CARequest{
		Csr: csr, PreferredTtl: int32(min(2*k.config.RotateEvery, 365*24*time.Hour).Seconds()),
	})
	if err != nil {
		return nil, nil, fmt.Errorf("SPIRE's server at %s: %w; this server's entry needs -downstream", k.config.SPIREServer, err)
	}
	chain, chainErr := x509.ParseCertificates(slices.Concat(signed.GetCaCertChain()...))
	roots, rootsErr := x509.ParseCertificates(slices.Concat(signed.GetX509Authorities()...))
	return chain, roots, errors.Join(chainErr, rootsErr)
}
