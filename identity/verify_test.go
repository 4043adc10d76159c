package identity_test

import (
	"crypto/x509"
	"encoding/base64"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	"github.com/spiffe/go-spiffe/v2/bundle/spiffebundle"

	"github.com/bulkhead-fleet/bulkhead/identity"
	"github.com/bulkhead-fleet/bulkhead/internal/issuer"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/pki/authority"
)

const origin = "https://tickets.example.test"

// fleet keeps its keys at hand, to sign what the issuer would refuse to.
type fleet struct {
	*issuer.Issuer
	x509Key, jwtKey issuer.Key
}

func newFleet() fleet {
	x509Key, jwtKey := must(issuer.NewX509Key(domain, time.Now())), must(issuer.NewJWTKey())
	return fleet{must(issuer.New(domain, x509Key, jwtKey)), x509Key, jwtKey}
}

func (f fleet) chain(now time.Time) []*x509.Certificate {
	return []*x509.Certificate{must(f.SignX509(must(identity.ParseID(sessionURI+"/dest/tickets")), must(pki.NewKey()).Public(), now))}
}

func (f fleet) token(now time.Time) string {
	token, _, err := f.SignJWT(must(identity.ParseID(sessionURI)), origin, now)
	return must(token, err)
}

func (f fleet) oddToken(subject string, audience ...string) string {
	key := jose.JSONWebKey{Key: must(authority.ParseKey(f.jwtKey.Private)), KeyID: f.jwtKey.ID}
	claims := jwt.Claims{Subject: subject, Audience: audience, Expiry: jwt.NewNumericDate(time.Now().Add(issuer.Lifetime))}
	return must(jwt.Signed(must(jose.NewSigner(jose.SigningKey{Algorithm: jose.ES256, Key: key}, nil))).Claims(claims).Serialize())
}

func wantRefused(t *testing.T, name string, id identity.ID, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) || !id.IsZero() {
		t.Errorf("%s: got %q, %v; want an error with %q", name, id, err, part)
	}
}

func TestX509SVIDIsGoodForOneDestinationOnly(t *testing.T) {
	now, f := time.Now(), newFleet()
	good, bundle := f.chain(now), f.Bundle()
	if id, err := identity.VerifyX509(good, bundle, "acme", "tickets"); id.String() != sessionURI+"/dest/tickets" {
		t.Fatalf("got %q, %v", id, err)
	}

	bare := []*x509.Certificate{must(must(authority.Load(f.x509Key.Certificate, f.x509Key.Private)).Sign(authority.Leaf{
		ID: must(identity.ParseID(sessionURI)).SPIFFE(), PublicKey: good[0].PublicKey, NotBefore: now, NotAfter: now.Add(time.Hour),
	}, now))}
	other := newFleet()
	for name, c := range map[string]struct {
		chain                     []*x509.Certificate
		bundle                    *spiffebundle.Bundle
		tenant, destination, want string
	}{
		"another destination":     {good, bundle, "acme", "wiki", `for destination "tickets", not "wiki"`},
		"a prefix of the name":    {good, bundle, "acme", "ticket", "for destination"},
		"another tenant":          {good, bundle, "globex", "tickets", `tenant "acme", not "globex"`},
		"no destination in it":    {bare, bundle, "acme", "tickets", "for destination"},
		"no destination expected": {bare, bundle, "acme", "", "required"},
		"no bundle":               {good, nil, "acme", "tickets", "required"},
		"an empty bundle":         {good, spiffebundle.New(domain), "acme", "tickets", "unknown authority"},
		"another fleet's":         {append(other.chain(now), other.Bundle().X509Authorities()...), bundle, "acme", "tickets", "unknown authority"},
		"expired":                 {f.chain(now.Add(-issuer.Lifetime)), bundle, "acme", "tickets", "expired"},
		"the root itself":         {bundle.X509Authorities(), bundle, "acme", "tickets", "CA flag"},
		"no chain":                {nil, bundle, "acme", "tickets", "empty"},
	} {
		id, err := identity.VerifyX509(c.chain, c.bundle, c.tenant, c.destination)
		wantRefused(t, name, id, err, c.want)
	}
}

func TestJWTSVIDIsGoodForOneDestinationOnly(t *testing.T) {
	now, f := time.Now(), newFleet()
	good, bundle := f.token(now), f.Bundle()
	if id, err := identity.VerifyJWT(good, bundle, "acme", origin); id.String() != sessionURI {
		t.Fatalf("got %q, %v", id, err)
	}

	parts := strings.Split(good, ".")
	otherClaims := strings.Split(f.oddToken(sessionURI+"2", origin), ".")[1]
	noAlgorithm := base64.RawURLEncoding.EncodeToString(fmt.Appendf(nil, `{"alg":"none","kid":%q}`, f.jwtKey.ID))
	for name, c := range map[string]struct{ token, tenant, audience, want string }{
		"another destination":  {good, "acme", "https://wiki.example.test", "expected audience"},
		"another tenant":       {good, "globex", origin, `tenant "acme", not "globex"`},
		"no audience expected": {f.oddToken(sessionURI, ""), "acme", "", "required"},
		"two audiences":        {f.oddToken(sessionURI, origin, "https://wiki.example.test"), "acme", origin, "2 audiences"},
		"not a session":        {f.oddToken("spiffe://fleet.example.test/node/a", origin), "acme", origin, "not a session"},
		"not a bare session":   {f.oddToken(sessionURI+"/dest/wiki", origin), "acme", origin, "not a bare session"},
		"another trust domain": {f.oddToken("spiffe://other.test/tenant/acme/pool/p/session/s", origin), "acme", origin, "no bundle"},
		"another fleet's":      {newFleet().token(now), "acme", origin, "no JWT authority"},
		"just expired":         {f.token(now.Add(-issuer.Lifetime)), "acme", origin, "expired"},
		"altered":              {parts[0] + "." + otherClaims + "." + parts[2], "acme", origin, "cryptographic"},
		"unsigned":             {noAlgorithm + "." + parts[1] + ".", "acme", origin, "unable to parse"},
		"huge":                 {strings.Repeat("a", 1<<20), "acme", origin, "longer than"},
	} {
		id, err := identity.VerifyJWT(c.token, bundle, c.tenant, c.audience)
		wantRefused(t, name, id, err, c.want)
	}
}
