package pki_test

import (
	"bytes"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/bulkhead-fleet/bulkhead/internal/pki"
)

var domain = spiffeid.RequireTrustDomainFromString("fleet.example.test")

// must is for steps that build a fixture.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Errorf("got error %v, want one with %q", err, part)
	}
}

func newRoot(t *testing.T, now time.Time) (certDER, keyDER []byte) {
	t.Helper()
	certDER, keyDER, err := pki.NewCA(domain, now)
	if err != nil {
		t.Fatal(err)
	}
	return certDER, keyDER
}

const nodeLifetime = 30 * 24 * time.Hour

func node(name string) pki.Node { return pki.Node{Name: name, Enrolment: "first"} }

func newNode(ca *pki.CA, name string, now time.Time) tls.Certificate {
	key := must(pki.NewKey())
	der := must(ca.IssueNode(node(name), key.Public(), now, nodeLifetime))
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: must(x509.ParseCertificate(der))}
}

func TestLoadCARefusesWhatIsNotARootAndItsKey(t *testing.T) {
	cert, key := newRoot(t, time.Now())
	_, otherKey := newRoot(t, time.Now())
	_, err := pki.LoadCA(cert, otherKey)
	wantError(t, err, "not the certificate's")

	node := newNode(must(pki.LoadCA(cert, key)), "a", time.Now())
	_, err = pki.LoadCA(node.Leaf.Raw, must(x509.MarshalPKCS8PrivateKey(node.PrivateKey)))
	wantError(t, err, "not a CA's")

	_, _, err = pki.NewCA(spiffeid.TrustDomain{}, time.Now())
	wantError(t, err, "trust domain")
}

func TestNodeCertificate(t *testing.T) {
	now := time.Now().Truncate(time.Second)
	ca := must(pki.LoadCA(newRoot(t, now)))
	leaf := newNode(ca, "rack-1.a", now).Leaf
	if got := leaf.URIs[0].String(); got != "spiffe://fleet.example.test/node/rack-1.a" {
		t.Errorf("got %s", got)
	}
	if !leaf.NotBefore.Equal(now.Add(-time.Hour)) || !leaf.NotAfter.Equal(now.Add(nodeLifetime)) || pki.Lifetime(leaf) != nodeLifetime {
		t.Errorf("valid from %s to %s", leaf.NotBefore, leaf.NotAfter)
	}
	if name, ok := pki.NodeOf(leaf); name != node("rack-1.a") || !ok {
		t.Errorf("got %q, %t", name, ok)
	}
	for _, other := range []*x509.Certificate{must(ca.IssueServer(nil, now)).Leaf, ca.Certificate(), {}, nil} {
		if name, ok := pki.NodeOf(other); ok {
			t.Errorf("took another certificate for that of node %q", name)
		}
	}
	for _, name := range []string{"", "..", "../server", "a/b", "a b"} {
		_, err := ca.IssueNode(node(name), leaf.PublicKey, now, nodeLifetime)
		wantError(t, err, "segment")
	}
}

func TestNoCertificateOutlivesTheRoot(t *testing.T) {
	ca := must(pki.LoadCA(newRoot(t, time.Now())))
	end := ca.Certificate().NotAfter
	if got := newNode(ca, "a", end.Add(-time.Hour)).Leaf.NotAfter; !got.Equal(end) {
		t.Errorf("valid until %s, and the root until %s", got, end)
	}
	_, err := ca.IssueServer(nil, end.Add(time.Second))
	wantError(t, err, "check the clock")
}

func TestServerHosts(t *testing.T) {
	ca := must(pki.LoadCA(newRoot(t, time.Now())))
	leaf := must(ca.IssueServer([]string{"API.example.test.", "*.eu.example.test", "::1", "192.0.2.1"}, time.Now())).Leaf
	for _, host := range []string{"api.example.test", "a.eu.example.test", "::1", "192.0.2.1"} {
		if err := leaf.VerifyHostname(host); err != nil {
			t.Error(err)
		}
	}
	for _, host := range []string{"", "api.example.test:443", "https://api.example.test", "a..b", "*"} {
		_, err := ca.IssueServer([]string{host}, time.Now())
		wantError(t, err, "neither a DNS name nor an IP address")
	}
}

func TestKeysSurvivePEMAndRequests(t *testing.T) {
	for _, key := range []crypto.Signer{
		must(pki.NewKey()),
		must(ecdsa.GenerateKey(elliptic.P384(), rand.Reader)),
		must(rsa.GenerateKey(rand.Reader, 2048)),
		ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize)),
	} {
		pub, err := pki.ParseCSR(must(pki.NewCSR(must(pki.ParseKey(must(pki.EncodeKey(key)))))))
		if err != nil {
			t.Fatalf("%T: %v", key, err)
		}
		want := sha256.Sum256(must(x509.MarshalPKIXPublicKey(key.Public())))
		if got := must(pki.KeyHash(pub)); !bytes.Equal(got, want[:]) {
			t.Errorf("%T: another key came back", key)
		}
	}
	_, err := pki.ParseKey([]byte("not a key"))
	wantError(t, err, "no PEM block")
}

func TestParseCSRRefuses(t *testing.T) {
	good := must(pki.NewCSR(must(pki.NewKey())))
	forged, _ := pem.Decode(good)
	forged.Bytes[len(forged.Bytes)-1] ^= 1
	for _, c := range []struct {
		request []byte
		want    string
	}{
		{nil, "no PEM block"},
		{good[:len(good)/2], "cut short"},
		{slices.Concat(good, good), "more than one"},
		{slices.Concat(good, make([]byte, 16<<10)), "larger than"},
		{pem.EncodeToMemory(forged), "did not sign it"},
		{must(pki.NewCSR(must(rsa.GenerateKey(rand.Reader, 1024)))), "weak"},
		{must(pki.NewCSR(must(ecdsa.GenerateKey(elliptic.P224(), rand.Reader)))), "weak"},
	} {
		_, err := pki.ParseCSR(c.request)
		wantError(t, err, c.want)
	}
}

func TestParseCertificates(t *testing.T) {
	first, _ := newRoot(t, time.Now())
	second, _ := newRoot(t, time.Now())
	file := string(pki.EncodeCertificate(first)) + "a comment\n" + string(pki.EncodeCertificate(second))

	got, err := pki.ParseCertificates([]byte("\uFEFF" + strings.ReplaceAll(file, "\n", "\r\n")))
	if err != nil || len(got) != 2 || !bytes.Equal(got[0].Raw, first) || !bytes.Equal(got[1].Raw, second) {
		t.Errorf("got %d certificates, %v", len(got), err)
	}
	_, err = pki.ParseCertificates([]byte(file[:len(file)-40]))
	wantError(t, err, "cut short")
	_, err = pki.ParseCertificates(must(pki.EncodeKey(must(pki.NewKey()))))
	wantError(t, err, "no PEM block")
}
