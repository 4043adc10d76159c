package authz_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// lateBody is empty, and arrives only after something else has happened.
type lateBody func()

func (meanwhile lateBody) Read([]byte) (int, error) {
	meanwhile()
	return 0, io.EOF
}

func TestARequestWhoseBodyComesLateIsJudgedAgain(t *testing.T) {
	store, index := state.NewStore(), uint64(0)
	apply := func(commands ...*wire.Command) {
		index++
		results, err := store.Apply(index, &wire.Batch{Version: state.LogVersion, UnixNano: int64(index), Commands: commands})
		must(t, err)
		for _, result := range results {
			must(t, result.Err)
		}
	}
	join := &wire.Command{Kind: &wire.Command_JoinNode{JoinNode: &wire.JoinNode{Name: "n", TokenHash: authz.Hash("join")}}}
	apply(
		&wire.Command{Kind: &wire.Command_Bootstrap{Bootstrap: &wire.Bootstrap{
			Cluster: &wire.Cluster{}, Operator: &wire.Token{Name: "first", Hash: authz.Hash("first"), Role: api.RoleOperator},
		}}},
		&wire.Command{Kind: &wire.Command_AddToken{AddToken: &wire.Token{Name: "second", Hash: authz.Hash("second"), Role: api.RoleOperator, CreatedBy: "first"}}},
		&wire.Command{Kind: &wire.Command_AddJoinGrant{AddJoinGrant: &wire.JoinGrant{TokenHash: authz.Hash("join"), Nodes: 2, ExpiresUnixNano: 100}}},
		join,
	)

	root, rootKey, err := pki.NewCA(spiffeid.RequireTrustDomainFromString("example.test"), time.Now())
	must(t, err)
	ca, err := pki.LoadCA(root, rootKey)
	must(t, err)
	key, err := pki.NewKey()
	must(t, err)
	node, err := state.Query(store, func(s *state.State) (*state.Node, error) { return s.Node("n") })
	must(t, err)
	der, err := ca.IssueNode(node.Identity(), key.Public(), time.Now(), time.Hour)
	must(t, err)
	leaf, err := x509.ParseCertificate(der)
	must(t, err)

	for _, c := range []struct {
		procedure string
		chains    [][]*x509.Certificate
		meanwhile []*wire.Command
		want      int
	}{
		{
			wireconnect.SyncServiceReportProcedure, [][]*x509.Certificate{{leaf}},
			[]*wire.Command{{Kind: &wire.Command_RemoveNode{RemoveNode: &wire.RemoveNode{Name: "n"}}}, join}, http.StatusForbidden,
		},
		{
			bulkheadv1connect.TokenServiceRevokeTokenProcedure, nil,
			[]*wire.Command{{Kind: &wire.Command_RevokeToken{RevokeToken: &wire.RevokeToken{Name: "second"}}}}, http.StatusUnauthorized,
		},
	} {
		ignore := func(authz.Event) {}
		handler := connect.NewUnaryHandlerSimple(c.procedure, func(context.Context, *wire.ReportRequest) (*wire.ReportResponse, error) {
			return &wire.ReportResponse{}, nil
		}, connect.WithInterceptors(authz.Observe(ignore)))
		call := func(meanwhile ...*wire.Command) int {
			request, response := httptest.NewRequest(http.MethodPost, c.procedure, lateBody(func() { apply(meanwhile...) })), httptest.NewRecorder()
			request.Header.Set("Content-Type", "application/proto")
			request.Header.Set("Authorization", "Bearer second")
			request.TLS = &tls.ConnectionState{VerifiedChains: c.chains}
			authz.Guard(store, ignore, handler).ServeHTTP(response, request)
			return response.Code
		}
		if before, after := call(), call(c.meanwhile...); before != http.StatusOK || after != c.want {
			t.Errorf("%s got %d and then %d, want 200 and then %d", c.procedure, before, after, c.want)
		}
	}
}
