package issuer_test

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/spiffe/go-spiffe/v2/bundle/spiffebundle"
	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"github.com/spiffe/go-spiffe/v2/svid/jwtsvid"
	"github.com/spiffe/go-spiffe/v2/svid/x509svid"
	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-fleet/bulkhead/identity"
	"github.com/bulkhead-fleet/bulkhead/internal/issuer"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

const origin = "https://tickets.example.test"

var (
	domain  = spiffeid.RequireTrustDomainFromString("fleet.example.test")
	session = must(identity.NewID(domain, "acme", "support", "s-1"))
	towards = must(session.ForDestination("tickets"))

	x509Key, jwtKey = must(issuer.NewX509Key(domain, time.Now())), must(issuer.NewJWTKey())
	svids           = must(issuer.New(domain, x509Key, jwtKey))
	leafKey         = must(pki.NewKey())
)

// must is for steps that build a fixture.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Errorf("got error %v, want one with %q", err, part)
	}
}

// publishedBundle is what a destination would fetch from a server that has since restarted.
func publishedBundle() *spiffebundle.Bundle {
	return must(spiffebundle.Parse(domain, must(must(issuer.New(domain, x509Key, jwtKey)).Bundle().Marshal())))
}

func hasCriticalKeyUsage(certificate *x509.Certificate) bool {
	for _, extension := range certificate.Extensions {
		if extension.Id.String() == "2.5.29.15" {
			return extension.Critical
		}
	}
	return false
}

func TestX509SVIDFollowsTheStandard(t *testing.T) {
	now := time.Now()
	leaf := must(svids.SignX509(towards, leafKey.Public(), now))
	id, chains, err := x509svid.Verify([]*x509.Certificate{leaf}, publishedBundle())
	check(t, err)
	_, err = x509svid.ParseRaw(leaf.Raw, must(x509.MarshalPKCS8PrivateKey(leafKey)))
	check(t, err)

	root := chains[0][1]
	for rule, holds := range map[string]bool{
		"the leaf has the ID":             id == towards.SPIFFE(),
		"the leaf has no other name":      len(leaf.URIs) == 1 && len(leaf.DNSNames)+len(leaf.IPAddresses) == 0 && leaf.Subject.CommonName == "",
		"the leaf says that it is no CA":  leaf.BasicConstraintsValid && !leaf.IsCA,
		"the leaf only signs":             leaf.KeyUsage == x509.KeyUsageDigitalSignature,
		"the leaf is a server and client": slices.Equal(leaf.ExtKeyUsage, []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth}),
		"the leaf lasts five minutes":     leaf.NotAfter.Sub(leaf.NotBefore) == 5*time.Minute,
		"the leaf is backdated":           leaf.NotBefore.Before(now.Add(-time.Second)),
		"key usage is critical":           hasCriticalKeyUsage(leaf) && hasCriticalKeyUsage(root),
		"the root is a CA":                root.IsCA && root.KeyUsage&x509.KeyUsageCertSign != 0,
		"the root's ID has no path":       len(root.URIs) == 1 && root.URIs[0].String() == "spiffe://fleet.example.test",
	} {
		if !holds {
			t.Errorf("not true: %s", rule)
		}
	}
}

func TestX509SVIDPassesStrictOpenSSL(t *testing.T) {
	rootFile := filepath.Join(t.TempDir(), "root.pem")
	check(t, os.WriteFile(rootFile, pki.EncodeCertificate(x509Key.Certificate), 0o600))
	for _, pub := range []crypto.PublicKey{leafKey.Public(), must(rsa.GenerateKey(rand.Reader, 2048)).Public()} {
		verify := exec.Command(testkit.NeedCommand(t, "openssl"), "verify", "-x509_strict", "-purpose", "sslclient", "-CAfile", rootFile)
		verify.Stdin = strings.NewReader(string(pki.EncodeCertificate(must(svids.SignX509(towards, pub, time.Now())).Raw)))
		if out, err := verify.CombinedOutput(); err != nil {
			t.Errorf("%T: %v\n%s", pub, err, out)
		}
	}
}

func TestJWTSVIDFollowsTheStandard(t *testing.T) {
	token, expires, err := svids.SignJWT(session, origin, time.Now())
	check(t, err)
	svid, err := jwtsvid.ParseAndValidate(token, publishedBundle(), []string{origin})
	check(t, err)

	want := map[string]any{"sub": session.String(), "aud": origin, "iat": float64(expires.Unix() - 300), "exp": float64(expires.Unix())}
	if diff := cmp.Diff(want, svid.Claims); diff != "" || !svid.Expiry.Equal(expires) {
		t.Errorf("expires at %s, with claims\n%s", expires, diff)
	}
	var header map[string]any
	check(t, json.Unmarshal(must(base64.RawURLEncoding.DecodeString(strings.Split(token, ".")[0])), &header))
	if diff := cmp.Diff(map[string]any{"alg": "ES256", "kid": jwtKey.ID, "typ": "JWT"}, header); diff != "" {
		t.Error(diff)
	}
}

func TestBundleFollowsTheStandard(t *testing.T) {
	svids.Bundle().SetX509Authorities(nil) // a caller's changes stay in its copy

	type key struct {
		Use, Kty, Kid, D string
		X5c              [][]byte
	}
	var got struct {
		Keys        []key
		RefreshHint int `json:"spiffe_refresh_hint"`
	}
	check(t, json.Unmarshal(must(svids.Bundle().Marshal()), &got))
	want := []key{{Use: "x509-svid", Kty: "EC", X5c: [][]byte{x509Key.Certificate}}, {Use: "jwt-svid", Kty: "EC", Kid: jwtKey.ID}}
	if diff := cmp.Diff(want, got.Keys); diff != "" || got.RefreshHint != 300 {
		t.Errorf("refresh hint %d, with keys\n%s", got.RefreshHint, diff)
	}
}

func TestRefusesToSign(t *testing.T) {
	now := time.Now()
	stranger := must(identity.ParseID("spiffe://other.example.test/tenant/t/pool/p/session/s"))
	for _, c := range []struct {
		id   identity.ID
		pub  crypto.PublicKey
		want string
	}{
		{session, leafKey.Public(), "no destination"},
		{identity.ID{}, leafKey.Public(), "no destination"},
		{must(stranger.ForDestination("d")), leafKey.Public(), "not in trust domain"},
		{towards, nil, "weak or unsupported"},
		{towards, must(rsa.GenerateKey(rand.Reader, 1024)).Public(), "weak or unsupported"},
		{towards, must(ecdsa.GenerateKey(elliptic.P224(), rand.Reader)).Public(), "weak or unsupported"},
	} {
		_, err := svids.SignX509(c.id, c.pub, now)
		wantError(t, err, c.want)
	}
	for _, c := range []struct {
		id             identity.ID
		audience, want string
	}{
		{towards, origin, "not a bare session"},
		{stranger, origin, "not in trust domain"},
		{identity.ID{}, origin, "not in trust domain"},
		{session, "", "audience is empty"},
	} {
		_, _, err := svids.SignJWT(c.id, c.audience, now)
		wantError(t, err, c.want)
	}
}

func TestNewRefusesKeysThatDoNotFit(t *testing.T) {
	_, err := issuer.New(spiffeid.RequireTrustDomainFromString("other.example.test"), x509Key, jwtKey)
	wantError(t, err, `for trust domain "fleet.example.test"`)
	_, err = issuer.New(domain, issuer.Key{Certificate: x509Key.Certificate, Private: jwtKey.Private}, jwtKey)
	wantError(t, err, "not the certificate's")
	_, err = issuer.New(domain, x509Key, issuer.Key{Private: jwtKey.Private})
	wantError(t, err, "cannot load the JWT key")
}

func TestSignsConcurrently(t *testing.T) {
	var signers errgroup.Group
	for range 8 {
		signers.Go(func() error {
			token, _, err := svids.SignJWT(session, origin, time.Now())
			_, err = identity.VerifyJWT(must(token, err), svids.Bundle(), "acme", origin)
			return err
		})
		signers.Go(func() error {
			leaf := must(svids.SignX509(towards, leafKey.Public(), time.Now()))
			_, err := identity.VerifyX509([]*x509.Certificate{leaf}, svids.Bundle(), "acme", "tickets")
			return err
		})
	}
	check(t, signers.Wait())
}
