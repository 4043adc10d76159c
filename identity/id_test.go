package identity_test

import (
	"strings"
	"testing"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/bulkhead-fleet/bulkhead/identity"
)

const sessionURI = "spiffe://fleet.example.test/tenant/acme/pool/support/session/s-1"

var domain = spiffeid.RequireTrustDomainFromString("fleet.example.test")

// must is for steps that build a fixture.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestID(t *testing.T) {
	session := must(identity.NewID(domain, "acme", "support", "s-1"))
	towards := must(session.ForDestination("tickets"))
	for _, c := range []struct {
		id               identity.ID
		uri, destination string
	}{{session, sessionURI, ""}, {towards, sessionURI + "/dest/tickets", "tickets"}} {
		id := c.id
		if id.String() != c.uri || id.SPIFFE().String() != c.uri || must(identity.ParseID(c.uri)) != id {
			t.Errorf("got %s, want %s", id, c.uri)
		}
		got := [...]string{id.TrustDomain().Name(), id.Tenant(), id.Pool(), id.Session(), id.Destination()}
		if got != [...]string{"fleet.example.test", "acme", "support", "s-1", c.destination} || id.IsZero() {
			t.Errorf("%s has the parts %q", id, got)
		}
	}
	for _, id := range []identity.ID{towards, {}} {
		if got, err := id.ForDestination("wiki"); err == nil {
			t.Errorf("made %s from %q", got, id)
		}
	}
}

func TestNamesCannotReshapeAnID(t *testing.T) {
	session := must(identity.ParseID(sessionURI))
	for _, name := range []string{"", ".", "..", "s/dest/wiki", "host:443", "*.host", "a%2Fb", "é", strings.Repeat("a", 2048)} {
		for _, names := range [][3]string{{name, "p", "s"}, {"t", name, "s"}, {"t", "p", name}} {
			if id, err := identity.NewID(domain, names[0], names[1], names[2]); err == nil {
				t.Errorf("made %s", id)
			}
		}
		if id, err := session.ForDestination(name); err == nil {
			t.Errorf("made %s", id)
		}
	}
	if id, err := identity.NewID(spiffeid.TrustDomain{}, "t", "p", "s"); err == nil {
		t.Errorf("made %s", id)
	}
}

func TestParseIDTakesOnlySessions(t *testing.T) {
	longest := sessionURI + strings.Repeat("a", 2048-len(sessionURI))
	if _, err := identity.ParseID(longest); err != nil {
		t.Error(err)
	}
	for _, s := range []string{
		"",
		"spiffe://fleet.example.test",
		"spiffe://fleet.example.test/node/a",
		"spiffe://fleet.example.test/tenant/t/pool/p",
		"spiffe://fleet.example.test/pool/p/tenant/t/session/s",
		"spiffe://fleet.example.test/Tenant/t/pool/p/session/s",
		"spiffe://fleet.example.test:443/tenant/t/pool/p/session/s",
		"https://fleet.example.test/tenant/t/pool/p/session/s",
		sessionURI + "/",
		sessionURI + "?dest=d",
		sessionURI + "/dest",
		sessionURI + "/tool/d",
		sessionURI + "/dest/d/dest/e",
		longest + "a",
	} {
		if id, err := identity.ParseID(s); err == nil {
			t.Errorf("parsed %q as %s", s, id)
		}
	}
}

func FuzzParseIDRoundTrips(f *testing.F) {
	f.Add(sessionURI)
	f.Add("spiffe://d/tenant/pool/pool/session/session/dest/dest/dest")
	f.Fuzz(func(t *testing.T, s string) {
		if id, err := identity.ParseID(s); err == nil && id.String() != s {
			t.Errorf("%q came back as %q", s, id)
		}
	})
}
