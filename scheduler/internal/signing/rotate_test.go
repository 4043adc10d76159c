package signing

import (
	"crypto/x509"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rs/zerolog"
	"github.com/spiffe/go-spiffe/v2/bundle/spiffebundle"
	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/bulkhead-fleet/bulkhead/identity"
	"github.com/bulkhead-fleet/bulkhead/internal/issuer"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/keyring"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/statetest"
)

var domain = spiffeid.RequireTrustDomainFromString("fleet.test")

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// newKeys gives a fleet its first pair, as its bootstrap would.
func newKeys(t *testing.T, config Config) (*Keys, *statetest.Fleet, error) {
	t.Helper()
	if err := config.Complete(); err != nil {
		t.Fatal(err)
	}
	fleet := statetest.New(t)
	keys := NewKeys(config, fleet.State, must(keyring.Create(filepath.Join(t.TempDir(), "keyring"))), domain)
	x509Key, jwtKey, err := keys.Generate(t.Context())
	if err == nil {
		first := &wire.SetSigningKeys{X509Keys: []*wire.SigningKey{x509Key}, JwtKeys: []*wire.SigningKey{jwtKey}}
		fleet.State.Read(func(s *state.State) { first.BaseSequence = s.KeysSequence() })
		fleet.Must(&wire.Command{Kind: &wire.Command_SetSigningKeys{SetSigningKeys: first}})
	}
	return keys, fleet, err
}

type svids struct {
	chain []*x509.Certificate
	token string
}

func sign(set *Set) svids {
	session := must(identity.NewID(domain, "acme", "web", "s1"))
	leaf := must(set.Issuer.SignX509(must(session.ForDestination("tickets")), must(pki.NewKey()).Public(), time.Now()))
	token, _, _ := set.Issuer.SignJWT(session, "https://tickets.test", time.Now())
	return svids{must(pki.ParseCertificates(append(pki.EncodeCertificate(leaf.Raw), set.Chain...))), token}
}

func (s svids) check(t *testing.T, bundle *spiffebundle.Bundle) {
	t.Helper()
	if _, err := identity.VerifyX509(s.chain, bundle, "acme", "tickets"); err != nil {
		t.Fatalf("at %s: %v", time.Now().Format(time.TimeOnly), err)
	}
	if _, err := identity.VerifyJWT(s.token, bundle, "acme", "https://tickets.test"); err != nil {
		t.Fatalf("at %s: %v", time.Now().Format(time.TimeOnly), err)
	}
}

func TestAKeyIsPublishedBeforeItSignsAndUntilItsSVIDsExpire(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		const step = 30 * time.Second
		config := Config{RotateEvery: 12 * time.Minute, RefreshHint: time.Minute}
		keys, fleet, _ := newKeys(t, config)
		stop := statetest.Run(t, NewRotator(keys, fleet, zerolog.Nop()).Run)

		var sets []*Set
		var signed []svids
		signers := map[string]bool{}
		for i := range 100 {
			set := must(keys.Current())
			sets, signed = append(sets, set), append(signed, sign(set))
			signers[set.pairs[0].jwt.GetId()] = true
			// The newest SVID, to a party that has missed two refreshes; and the oldest, to one that has missed none.
			signed[i].check(t, sets[max(0, i-int(config.publishAhead()/step)+1)].Bundle)
			signed[max(0, i-int(issuer.Lifetime/step)+2)].check(t, set.Bundle)
			if last := sets[max(0, i-1)]; len(set.pairs) > 3 || set != last && set.sequence <= last.sequence {
				t.Fatalf("%d keys are published, under sequence %d after %d", len(set.pairs), set.sequence, last.sequence)
			}
			if i%27 == 26 { // A failover, at a different stage each time.
				stop()
				stop = statetest.Run(t, NewRotator(keys, fleet, zerolog.Nop()).Run)
			}
			time.Sleep(step)
		}
		if len(signers) < 4 {
			t.Errorf("only %d keys signed", len(signers))
		}
	})
}

func TestAConfigThatCannotWorkIsRefused(t *testing.T) {
	for name, config := range map[string]Config{
		"a fraction of a second": {RefreshHint: 1500 * time.Millisecond},
		"no time to publish":     {RotateEvery: 10 * time.Minute},
		"a plain issuer":         {IssuerURL: "http://id.test"},
		"half of SPIRE":          {SPIREServer: "spire.test:8081"},
		"two upstreams":          {SPIREServer: "spire.test:8081", SPIREAgent: "unix:///agent", UpstreamCommand: "sign"},
	} {
		if config.Complete() == nil {
			t.Errorf("%s was accepted", name)
		}
	}
}
