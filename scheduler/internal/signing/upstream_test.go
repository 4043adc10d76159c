package signing

import (
	"context"
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/rs/zerolog"
	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"
	"github.com/spiffe/go-spiffe/v2/proto/spiffe/workload"
	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"github.com/spiffe/go-spiffe/v2/spiffetls/tlsconfig"
	"github.com/spiffe/go-spiffe/v2/svid/x509svid"
	svidv1 "github.com/spiffe/spire-api-sdk/proto/spire/api/server/svid/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/pki/authority"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

func openssl(t *testing.T, dir, stdin string, args ...string) {
	t.Helper()
	command := exec.CommandContext(t.Context(), testkit.NeedCommand(t, "openssl"), args...)
	command.Dir, command.Stdin = dir, strings.NewReader(stdin)
	if output, err := command.CombinedOutput(); err != nil {
		t.Fatalf("openssl %s: %v: %s", args[0], err, output)
	}
}

// companyCA makes a CA with openssl, and returns the manual's script for it, with one replacement.
func companyCA(t *testing.T, old, replacement string) (dir, script string) {
	dir = t.TempDir()
	openssl(t, dir, "", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-subj", "/CN=Company", "-days", "30",
		"-addext", "keyUsage=critical,keyCertSign", "-keyout", "company.key", "-out", "company.pem")
	manual := must(os.ReadFile(testkit.RepoPath(t, "docs", "identity.md")))
	text := regexp.MustCompile("(?s)#!/bin/bash\n.*?\n```").Find(manual)
	script = filepath.Join(dir, "sign")
	content := strings.NewReplacer("/etc/bulkhead", dir, "```", "", old, replacement).Replace(string(text))
	if err := os.WriteFile(script, []byte(content), 0o700); err != nil {
		t.Fatal(err)
	}
	return dir, script
}

// These are not parallel: a script cannot be run while another test's fork has it open for writing.
func TestACompanyCASignsTheKeys(t *testing.T) {
	dir, script := companyCA(t, "unchanged", "")
	keys, fleet, err := newKeys(t, Config{UpstreamCommand: script})
	if err != nil {
		t.Fatal(err)
	}
	set := must(keys.Current())
	signed := sign(set)
	signed.check(t, set.Bundle)
	if company := string(must(os.ReadFile(filepath.Join(dir, "company.pem")))); set.Published.GetX509Roots() != company {
		t.Errorf("the roots are %s", set.Published.GetX509Roots())
	}
	if err := os.WriteFile(filepath.Join(dir, "chain.pem"), []byte(set.Chain), 0o600); err != nil {
		t.Fatal(err)
	}
	openssl(t, dir, string(pki.EncodeCertificate(signed.chain[0].Raw)), "verify", "-x509_strict", "-CAfile", "company.pem", "-untrusted", "chain.pem")

	if err := os.Remove(filepath.Join(dir, "company.key")); err != nil {
		t.Fatal(err)
	}
	if _, _, err := NewRotator(keys, fleet, zerolog.Nop()).Rotate(t.Context(), true); err == nil || !strings.Contains(err.Error(), "company.key") {
		t.Errorf("with the CA down: %v", err)
	}
	if must(keys.Current()) != set {
		t.Error("the keys changed although the CA was down")
	}
}

func TestACertificateThatWouldNotWorkIsRefused(t *testing.T) {
	for want, change := range map[string][2]string{
		"must be a CA's": {"CA:true", "CA:false"},
		"its only URI":   {"-copy_extensions copy", ""},
		"its root last":  {"cat ", "true "},
	} {
		_, script := companyCA(t, change[0], change[1])
		if _, _, err := newKeys(t, Config{UpstreamCommand: script}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// simulatedSPIRE speaks the APIs of SPIRE's agent and server, as far as a downstream server uses them.
type simulatedSPIRE struct {
	workload.UnimplementedSpiffeWorkloadAPIServer
	svidv1.UnimplementedSVIDServer
	root *authority.Authority
	key  crypto.Signer
}

func (s *simulatedSPIRE) svid(path string) *x509svid.SVID {
	id, key := spiffeid.RequireFromPath(domain, path), must(pki.NewKey())
	leaf := must(s.root.Sign(authority.Leaf{ID: id, PublicKey: key.Public(), NotBefore: time.Now().Add(-time.Minute), NotAfter: time.Now().Add(time.Hour)}, time.Now()))
	return &x509svid.SVID{ID: id, Certificates: []*x509.Certificate{leaf}, PrivateKey: key}
}

func (s *simulatedSPIRE) FetchX509SVID(_ *workload.X509SVIDRequest, stream grpc.ServerStreamingServer[workload.X509SVIDResponse]) error {
	svid := s.svid("/bulkhead")
	return stream.Send(&workload.X509SVIDResponse{Svids: []*workload.X509SVID{{
		SpiffeId: svid.ID.String(), X509Svid: svid.Certificates[0].Raw, X509SvidKey: must(x509.MarshalPKCS8PrivateKey(svid.PrivateKey)), Bundle: s.root.Root().Raw,
	}}})
}

func (s *simulatedSPIRE) NewDownstreamX509CA(_ context.Context, request *svidv1.NewDownstreamX509CARequest) (*svidv1.NewDownstreamX509CAResponse, error) {
	csr := must(x509.ParseCertificateRequest(request.GetCsr()))
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject: csr.Subject, URIs: s.root.Root().URIs, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
		NotBefore: time.Now().Add(-10 * time.Second), NotAfter: time.Now().Add(time.Hour),
	}, s.root.Root(), csr.PublicKey, s.key)
	return &svidv1.NewDownstreamX509CAResponse{CaCertChain: [][]byte{der}, X509Authorities: [][]byte{s.root.Root().Raw}}, err
}

func TestASimulatedSPIRESignsTheKeys(t *testing.T) {
	rootDER, keyDER, err := authority.NewRoot(domain, "SPIRE", time.Now())
	if err != nil {
		t.Fatal(err)
	}
	spire := &simulatedSPIRE{root: must(authority.Load(rootDER, keyDER)), key: must(authority.ParseKey(keyDER))}
	roots := x509bundle.FromX509Authorities(domain, []*x509.Certificate{spire.root.Root()})
	serve := func(server *grpc.Server) string {
		listener := must(net.Listen("tcp", "127.0.0.1:0"))
		go server.Serve(listener) //nolint:errcheck // It is stopped below.
		t.Cleanup(server.Stop)
		return listener.Addr().String()
	}
	agent := grpc.NewServer()
	workload.RegisterSpiffeWorkloadAPIServer(agent, spire)
	config := Config{SPIREAgent: "tcp://" + serve(agent)}

	for path, trusted := range map[string]bool{"/spire/server": true, "/some/workload": false} {
		server := grpc.NewServer(grpc.Creds(credentials.NewTLS(tlsconfig.MTLSServerConfig(spire.svid(path), roots, tlsconfig.AuthorizeAny()))))
		svidv1.RegisterSVIDServer(server, spire)
		config.SPIREServer = serve(server)
		keys, _, err := newKeys(t, config)
		if (err == nil) != trusted {
			t.Fatalf("from %s: %v", path, err)
		}
		if trusted {
			set := must(keys.Current())
			sign(set).check(t, set.Bundle)
			if !set.Bundle.X509Bundle().Equal(roots) {
				t.Error("the roots are not SPIRE's")
			}
		}
	}
}
