package scheduler_test

import (
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/spiffe/go-spiffe/v2/bundle/spiffebundle"
	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/identity"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

const ticketsOrigin = "https://tickets.example.test"

func (s *server) bundle(t *testing.T) *spiffebundle.Bundle {
	t.Helper()
	published := get(s.client(t, "", s.addr).Identity.GetBundle(t.Context(), &pb.GetBundleRequest{}))(t)
	return get(spiffebundle.Parse(spiffeid.RequireTrustDomainFromString(published.GetTrustDomain()), []byte(published.GetSpiffeBundle())))(t)
}

// issue asks for both kinds of SVID, which must meet the same fate, and returns the error.
func issue(t *testing.T, caller bulkheadv1connect.IdentityServiceClient, session, destination string) error {
	t.Helper()
	csr := string(get(pki.NewCSR(get(pki.NewKey())(t)))(t))
	x509Err := failure(caller.IssueX509SVID(t.Context(), &pb.IssueX509SVIDRequest{Session: session, Destination: destination, Csr: csr}))
	jwtErr := failure(caller.IssueJWTSVID(t.Context(), &pb.IssueJWTSVIDRequest{Session: session, Destination: destination}))
	if (x509Err == nil) != (jwtErr == nil) || x509Err != nil && x509Err.Error() != jwtErr.Error() {
		t.Errorf("an X.509-SVID got %v, but a JWT-SVID got %v", x509Err, jwtErr)
	}
	return jwtErr
}

func TestIdentity(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{TrustDomain: "fleet.example.test"})
	t.Run("an SVID verifies for its destination alone", s.testSVIDs)
	t.Run("only a live session gets one, and only for a present grant", s.testEntitlement)
	t.Run("a node gets those of its own sessions alone", s.testNodeSVIDs)
}

func (s *server) testSVIDs(t *testing.T) {
	s.tenant(t, "acme")
	id, bundle, key := s.running(t, "acme/main", ""), s.bundle(t), get(pki.NewKey())(t)
	subject := "spiffe://fleet.example.test/tenant/acme/pool/main/session/" + id
	equal(t, "the session's SPIFFE ID", s.session(t, id).GetSpiffeId(), subject)

	jwt := get(s.Identity.IssueJWTSVID(t.Context(), &pb.IssueJWTSVIDRequest{Session: id, Destination: "tickets"}))(t)
	equal(t, "the JWT's subject", get(identity.VerifyJWT(jwt.GetToken(), bundle, "acme", ticketsOrigin))(t).String(), subject)
	wantText(t, failure(identity.VerifyJWT(jwt.GetToken(), bundle, "acme", "https://payroll.example.test")), "payroll")

	request := &pb.IssueX509SVIDRequest{Session: id, Destination: "tickets", Csr: string(get(pki.NewCSR(key))(t))}
	chain := get(pki.ParseCertificates([]byte(get(s.Identity.IssueX509SVID(t.Context(), request))(t).GetChain())))(t)
	equal(t, "the certificate's ID", get(identity.VerifyX509(chain, bundle, "acme", "tickets"))(t).String(), subject+"/dest/tickets")
	wantText(t, failure(identity.VerifyX509(chain, bundle, "acme", "payroll")), "payroll")
	equal(t, "it certifies the caller's key", key.PublicKey.Equal(chain[0].PublicKey), true)
	equal(t, "it could pass as a node", chain[0].CheckSignatureFrom(s.root) == nil, false)
	if left := max(time.Until(chain[0].NotAfter), time.Until(jwt.GetExpiresAt().AsTime())); left > 5*time.Minute {
		t.Errorf("an SVID lasts another %s", left)
	}

	request.Csr = "not PEM"
	wantCode(t, failure(s.Identity.IssueX509SVID(t.Context(), request)), connect.CodeInvalidArgument, "")
}

func (s *server) testEntitlement(t *testing.T) {
	s.apply(t, tenantFleet("grants"))
	id, ctx := s.create(t, &pb.SessionSpec{Pool: "grants/main"})[0], t.Context()
	wantRefusal(t, issue(t, s.Identity, id, "tickets"), api.RefusalNotRunning)
	node := s.tenant(t, "grants")
	s.awaitSession(t, id, api.SessionRunning)
	must(t, issue(t, s.Identity, id, "tickets"))
	for _, destination := range []string{"payroll", "absent", ""} {
		wantRefusal(t, issue(t, s.Identity, id, destination), api.RefusalNotGranted)
	}

	s.apply(t, &pb.Fleet{Pools: []*pb.Pool{newPool("grants", "main")}})
	wantRefusal(t, issue(t, s.Identity, id, "tickets"), api.RefusalNotGranted)
	s.apply(t, tenantFleet("grants"))

	// Each stop bites before the node has confirmed it.
	node.stop()
	pool := withoutWait(stopOf(api.ScopePool, "grants/main"))
	get(s.Stops.Pause(ctx, pool))(t)
	wantRefusal(t, issue(t, node.identity, id, "tickets"), api.RefusalHeld)
	get(s.Stops.Resume(ctx, pool))(t)
	must(t, issue(t, node.identity, id, "tickets"))
	get(s.Stops.Revoke(ctx, pool))(t)
	wantRefusal(t, issue(t, node.identity, id, "tickets"), api.RefusalNotRunning)
	get(s.Stops.Resume(ctx, pool))(t)
	wantRefusal(t, issue(t, node.identity, id, "tickets"), api.RefusalNotRunning)
}

func (s *server) testNodeSVIDs(t *testing.T) {
	own, other := s.tenant(t, "own"), s.readyNode(t, nodeSpec{name: "other", tenancy: "own"})
	id := s.running(t, "own/main", "own")
	must(t, issue(t, own.identity, id, "tickets"))
	for _, session := range []string{id, "s-" + strings.Repeat("a", 16)} {
		wantCode(t, issue(t, other.identity, session, "tickets"), connect.CodePermissionDenied, "that session is not on node other")
	}
}
