package authz_test

import (
	"crypto/tls"
	"crypto/x509"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestACertificateThatExpiresOnAnOpenConnectionIsRefused(t *testing.T) {
	longAgo := time.Now().AddDate(-2, 0, 0)
	root, rootKey, err := pki.NewCA(spiffeid.RequireTrustDomainFromString("example.test"), longAgo)
	must(t, err)
	ca, err := pki.LoadCA(root, rootKey)
	must(t, err)
	key, err := pki.NewKey()
	must(t, err)
	keyHash, err := pki.KeyHash(key.Public())
	must(t, err)
	store, token := state.NewStore(), authz.Hash("token")
	results, err := store.Apply(1, &wire.Batch{Version: state.LogVersion, UnixNano: 1, Commands: []*wire.Command{
		{Kind: &wire.Command_Bootstrap{Bootstrap: &wire.Bootstrap{Cluster: &wire.Cluster{}, Operator: &wire.Token{Hash: authz.Hash("operator")}}}},
		{Kind: &wire.Command_AddJoinGrant{AddJoinGrant: &wire.JoinGrant{TokenHash: token, ExpiresUnixNano: 2}}},
		{Kind: &wire.Command_JoinNode{JoinNode: &wire.JoinNode{Name: "n", TokenHash: token, KeyHash: keyHash}}},
	}})
	must(t, err)
	for _, result := range results {
		must(t, result.Err)
	}
	guard := authz.Guard(store, func(authz.Event) {}, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = w.Write([]byte("welcome, " + authz.CallerOf(r.Context()).Name))
	}))

	node, err := state.Query(store, func(s *state.State) (*state.Node, error) { return s.Node("n") })
	must(t, err)
	for want, issued := range map[string]time.Time{"welcome, n": time.Now(), "has expired": longAgo} {
		der, err := ca.IssueNode(node.Identity(), key.Public(), issued, time.Hour)
		must(t, err)
		leaf, err := x509.ParseCertificate(der)
		must(t, err)
		request, response := httptest.NewRequest(http.MethodPost, wireconnect.SyncServiceRenewProcedure, nil), httptest.NewRecorder()
		request.TLS = &tls.ConnectionState{VerifiedChains: [][]*x509.Certificate{{leaf, ca.Certificate()}}}
		if guard.ServeHTTP(response, request); !strings.Contains(response.Body.String(), want) {
			t.Errorf("got %q, want %q", response.Body, want)
		}
	}
}
