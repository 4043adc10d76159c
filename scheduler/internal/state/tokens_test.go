package state_test

import (
	"bytes"
	"fmt"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

func addToken(token *wire.Token) *wire.Command {
	token.Hash, token.CreatedBy = []byte(token.GetName()), "operator"
	return &wire.Command{Kind: &wire.Command_AddToken{AddToken: token}}
}

func revokeToken(name string) *wire.Command {
	return &wire.Command{Kind: &wire.Command_RevokeToken{RevokeToken: &wire.RevokeToken{Name: name}}}
}

func (r *rig) expectTokens(want string) {
	r.t.Helper()
	var got []string
	r.store.Read(func(s *state.State) {
		for _, token := range s.Tokens("") {
			got = append(got, fmt.Sprint(token.GetName(), ":", state.TokenState(token, r.now), token.GetPools()))
		}
	})
	if got := strings.Join(got, " "); got != want {
		r.t.Fatalf("the tokens are %q, want %q", got, want)
	}
}

func TestAStepOfTheClockRemovesNoToken(t *testing.T) {
	r := newFleet(t, roomy())
	r.must(addToken(&wire.Token{Name: "second", Role: api.RoleOperator, ExpiresUnixNano: r.now.Add(time.Hour).UnixNano()}))
	r.now = r.now.AddDate(10, 0, 0)
	r.refused(api.RefusalInUse, revokeToken("operator"))
	r.must(setFleet(1, "a/x"), addToken(&wire.Token{Name: "third", Role: api.RoleAuditor}))
	r.expectTokens("operator:active[] second:expired[] third:active[]")
	r.now = r.now.AddDate(-10, 0, 0)
	r.must(revokeToken("operator"))
	r.expectTokens("second:active[] third:active[]")

	if err := r.do(addToken(&wire.Token{Name: "late"}))[0].Err; connect.CodeOf(err) != connect.CodeUnauthenticated {
		t.Errorf("a token whose maker was revoked first got %v", err)
	}
}

func TestASuspendedOperatorDoesNotCountUntilConfirmed(t *testing.T) {
	r := newFleet(t, roomy())
	r.must(addToken(&wire.Token{Name: "second", Role: api.RoleOperator, Suspended: true}))
	r.refused(api.RefusalInUse, revokeToken("operator"))
	r.must(&wire.Command{Kind: &wire.Command_ConfirmToken{ConfirmToken: &wire.ConfirmToken{Name: "second"}}}, revokeToken("operator"))
	r.expectTokens("second:active[]")
}

func TestTokensGoWithTheirPoolsAndTenants(t *testing.T) {
	r := newFleet(t, roomy())
	r.must(
		addToken(&wire.Token{Name: "a/one", Tenant: "a", Pools: []string{"a/x"}}),
		addToken(&wire.Token{Name: "a/both", Tenant: "a", Pools: []string{"a/x", "a/y"}}),
		addToken(&wire.Token{Name: "b/admin", Tenant: "b"}),
	)
	earlier := r.store.Snapshot()
	before := encode(t, earlier)
	r.must(setFleet(1, "a/y"), setFleet(2, "a/x", "a/y", "b/x"))
	r.store = restored(t, encode(t, r.store.Snapshot()))
	r.expectTokens("a/both:active[a/y] operator:active[]")
	if !bytes.Equal(before, encode(t, earlier)) {
		t.Error("a snapshot that was taken earlier has changed")
	}
}

func TestATenantsTokensAreBoundedApartFromOthers(t *testing.T) {
	r := newFleet(t, roomy())
	for i := range 500 {
		r.must(addToken(&wire.Token{Name: fmt.Sprint("a/", i), Tenant: "a"}))
	}
	more := addToken(&wire.Token{Name: "a/more", Tenant: "a"})
	if err := r.do(more)[0].Err; connect.CodeOf(err) != connect.CodeResourceExhausted {
		t.Errorf("one token too many got %v", err)
	}
	r.must(addToken(&wire.Token{Name: "b/one", Tenant: "b"}), addToken(&wire.Token{Name: "monitor"}), revokeToken("a/0"), more)
}
