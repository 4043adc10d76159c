package scheduler_test

import (
	"bytes"
	"context"
	"os"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

// newToken returns the secret of a new token. Its tenant is in its name, or its pools.
func (s *server) newToken(t *testing.T, name, role string, pools ...string) string {
	t.Helper()
	return get(s.Tokens.CreateToken(t.Context(), &pb.CreateTokenRequest{Name: name, Role: role, Pools: pools}))(t).GetSecret()
}

// as returns a client with a new token.
func (s *server) as(t *testing.T, name, role string, pools ...string) *api.Client {
	t.Helper()
	return s.client(t, s.newToken(t, name, role, pools...), s.addr)
}

func revokeToken(t *testing.T, by *api.Client, name string) error {
	return failure(by.Tokens.RevokeToken(t.Context(), &pb.RevokeTokenRequest{Name: name}))
}

func whoami(t *testing.T, client *api.Client) (*pb.Token, error) {
	return client.Tokens.GetOwnToken(t.Context(), &pb.GetOwnTokenRequest{})
}

// begun returns once a stream has had its first message. Its result waits for the stream to end.
func begun[T any](t *testing.T, stream *connect.ServerStreamForClient[T]) func() error {
	t.Helper()
	if !stream.Receive() {
		t.Fatalf("the stream did not begin: %v", stream.Err())
	}
	return func() error {
		for stream.Receive() {
			continue
		}
		return stream.Err()
	}
}

// bounded keeps a stream that is never ended from hanging the test.
func bounded(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	t.Cleanup(cancel)
	return ctx
}

func watching(t *testing.T, client *api.Client) func() error {
	t.Helper()
	return begun(t, get(client.Sessions.WatchSessions(bounded(t), &pb.WatchSessionsRequest{}))(t))
}

func TestTokens(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	t.Run("only a hash is kept", s.testTokenStorage)
	t.Run("a token that makes no sense is refused", s.testBadTokens)
	t.Run("revocation ends what is open", s.testTokenRevocation)
	t.Run("expiry ends what is open, and deletes nothing", s.testTokenExpiry)
	t.Run("a tenant admin makes nothing beyond itself", s.testDelegation)
	t.Run("a new pool or tenant inherits no token", s.testTokenInheritance)
	t.Run("the last operator stays", s.testLastOperator)
	equal(t, "faults in the log", s.log.find(logLine{Level: "error"}), nil)
}

func (s *server) testTokenStorage(t *testing.T) {
	secret := s.newToken(t, "kept-by-name", api.RoleAuditor)
	token := get(whoami(t, s.client(t, secret, s.addr)))(t)
	lasts := token.GetExpiresAt().AsTime().Sub(token.GetCreatedAt().AsTime()).Round(time.Hour)
	equal(t, "the token", []any{token.GetName(), token.GetState(), token.GetCreatedBy(), lasts}, []any{"kept-by-name", "active", "operator", 30 * 24 * time.Hour})
	equal(t, "the first token's expiry", get(whoami(t, s.Client))(t).GetExpiresAt(), nil)
	for what, content := range map[string][]byte{"raft.db": get(os.ReadFile(s.path("raft.db")))(t), "the log": s.log.contents()} {
		if !bytes.Contains(content, []byte("kept-by-name")) || bytes.Contains(content, []byte(secret)) {
			t.Errorf("%s must have the token's name, and not its secret", what)
		}
	}
}

func (s *server) testBadTokens(t *testing.T) {
	s.apply(t, tenantFleet("bad"))
	for text, request := range map[string]*pb.CreateTokenRequest{
		"not a valid name":       {Name: "Ana B", Role: api.RoleAuditor},
		"is no role":             {Name: "a", Role: "node"},
		"covers the whole fleet": {Name: "a", Role: api.RoleOperator, Tenant: "bad"},
		"needs a tenant":         {Name: "a", Role: api.RoleTenantAdmin},
		"needs pools":            {Name: "a", Role: api.RoleHarness, Tenant: "bad"},
		"confined to pools":      {Name: "a", Role: api.RoleTenantAdmin, Pools: []string{"bad/main"}},
		"has one tenant":         {Name: "a", Role: api.RoleHarness, Pools: []string{"bad/main", "worse/main"}},
		"TENANT/POOL":            {Name: "a", Role: api.RoleHarness, Pools: []string{"main"}},
		"no pool":                {Name: "a", Role: api.RoleHarness, Pools: []string{"bad/absent"}},
		"no tenant":              {Name: "absent/a", Role: api.RoleAuditor},
		"cannot name the token":  {Name: "/a", Role: api.RoleAuditor},
		"cannot use that tenant": {Name: "a", Role: api.RoleAuditor, Tenant: "Bad"},
		"already a token":        {Name: "operator", Role: api.RoleAuditor},
		"could never be used":    {Name: "a", Role: api.RoleAuditor, Ttl: durationpb.New(0)},
		"ttl must be between":    {Name: "a", Role: api.RoleAuditor, Ttl: durationpb.New(367 * 24 * time.Hour)},
	} {
		wantText(t, failure(s.Tokens.CreateToken(t.Context(), request)), text)
	}
}

func (s *server) testTokenRevocation(t *testing.T) {
	s.apply(t, tenantFleet("revoke"))
	harness, bystander := s.as(t, "ci", api.RoleHarness, "revoke/main"), s.as(t, "bystander", api.RoleHarness, "revoke/main")
	// This one has yet to send its first message, so its handler is reading and not waiting on a context.
	tunnel := get(harness.Guest.Forward(bounded(t)))(t)
	must(t, tunnel.Send(nil))
	watch := watching(t, harness)
	unaffected := get(bystander.Sessions.WatchSessions(t.Context(), &pb.WatchSessionsRequest{}))(t)
	unaffected.Receive()

	must(t, revokeToken(t, s.Client, "revoke/ci"))
	for _, err := range []error{watch(), failure(tunnel.Receive()), failure(whoami(t, harness))} {
		wantCode(t, err, connect.CodeUnauthenticated, "revoked")
	}
	s.create(t, &pb.SessionSpec{Pool: "revoke/main"})
	equal(t, "another token's watch goes on", unaffected.Receive(), true)
	wantCode(t, revokeToken(t, s.Client, "revoke/ci"), connect.CodeNotFound, "bulkhead token list")
}

func (s *server) testTokenExpiry(t *testing.T) {
	created := get(s.Tokens.CreateToken(t.Context(), &pb.CreateTokenRequest{Name: "brief", Role: api.RoleAuditor, Ttl: durationpb.New(3 * time.Second)}))(t)
	client := s.client(t, created.GetSecret(), s.addr)
	stream, err := client.Sessions.WatchSessions(bounded(t), &pb.WatchSessionsRequest{})
	for err == nil && stream.Receive() {
		continue
	}
	if err == nil {
		err = stream.Err()
	}
	wantCode(t, err, connect.CodeUnauthenticated, "token brief expired")
	equal(t, "the stream lasted until the expiry", time.Now().Before(created.GetToken().GetExpiresAt().AsTime()), false)
	wantCode(t, failure(whoami(t, client)), connect.CodeUnauthenticated, "token brief expired")
	equal(t, "the token", get(s.Tokens.ConfirmToken(t.Context(), &pb.ConfirmTokenRequest{Name: "brief"}))(t).GetState(), api.TokenExpired)
}

func (s *server) testDelegation(t *testing.T) {
	s.apply(t, tenantFleet("own"))
	created := get(s.Tokens.CreateToken(t.Context(), &pb.CreateTokenRequest{Name: "admin", Tenant: "own", Role: api.RoleTenantAdmin, Ttl: durationpb.New(time.Hour)}))(t)
	admin := s.client(t, created.GetSecret(), s.addr)
	for _, request := range []*pb.CreateTokenRequest{
		{Name: "a", Role: api.RoleOperator},
		{Name: "a", Role: api.RoleOnCall},
		{Name: "a", Role: api.RoleAuditor, Tenant: "bad"},
		{Name: "bad/a", Role: api.RoleAuditor},
		{Name: "a", Role: api.RoleHarness, Pools: []string{"bad/main"}},
		{Name: "a", Role: api.RoleTenantAdmin, Ttl: durationpb.New(2 * time.Hour)},
	} {
		wantCode(t, failure(admin.Tokens.CreateToken(t.Context(), request)), connect.CodePermissionDenied, "own/admin")
	}
	made := get(admin.Tokens.CreateToken(t.Context(), &pb.CreateTokenRequest{Name: "operator", Role: api.RoleStopper}))(t).GetToken()
	equal(t, "what it made", []any{made.GetName(), made.GetTenant(), made.GetExpiresAt()}, []any{"own/operator", "own", created.GetToken().GetExpiresAt()})

	first := get(admin.Tokens.ListTokens(t.Context(), &pb.ListTokensRequest{PageSize: 1}))(t)
	second := get(admin.Tokens.ListTokens(t.Context(), &pb.ListTokensRequest{PageToken: first.GetNextPageToken()}))(t)
	equal(t, "its list", append(first.GetTokens(), second.GetTokens()...), []*pb.Token{created.GetToken(), made})

	must(t, revokeToken(t, admin, "operator"))
	must(t, failure(whoami(t, s.Client)))
	must(t, revokeToken(t, admin, "own/admin"))
}

func (s *server) testTokenInheritance(t *testing.T) {
	s.apply(t, tenantFleet("heir"))
	admin, one, both := s.as(t, "heir/admin", api.RoleTenantAdmin), s.as(t, "one", api.RoleStopper, "heir/main"), s.as(t, "both", api.RoleHarness, "heir/main", "heir/other")
	watch := watching(t, both)
	get(admin.Fleet.DeletePool(t.Context(), &pb.DeletePoolRequest{Pool: "heir/main"}))(t)
	s.apply(t, tenantFleet("heir"))
	wantCode(t, watch(), connect.CodeUnavailable, "was deleted")
	wantCode(t, failure(whoami(t, one)), connect.CodeUnauthenticated, "revoked")
	equal(t, "the pools that are left", get(whoami(t, both))(t).GetPools(), []string{"heir/other"})

	get(s.Fleet.DeleteTenant(t.Context(), &pb.DeleteTenantRequest{Tenant: "heir", Cascade: true}))(t)
	s.apply(t, tenantFleet("heir"))
	wantCode(t, failure(whoami(t, admin)), connect.CodeUnauthenticated, "revoked")
	wantCode(t, failure(whoami(t, both)), connect.CodeUnauthenticated, "revoked")
}

func (s *server) testLastOperator(t *testing.T) {
	get(s.Tokens.CreateToken(t.Context(), &pb.CreateTokenRequest{Name: "lapsed", Role: api.RoleOperator, Ttl: durationpb.New(time.Nanosecond)}))(t)
	wantCode(t, revokeToken(t, s.Client, "operator"), connect.CodeFailedPrecondition, "last operator token")
	successor := s.as(t, "successor", api.RoleOperator)
	must(t, revokeToken(t, s.Client, "operator"))
	wantCode(t, revokeToken(t, successor, "successor"), connect.CodeFailedPrecondition, "last operator token")
	must(t, revokeToken(t, successor, "lapsed"))
}

// suspendTokens takes the server through a recovery, which also holds every pool.
func (s *server) suspendTokens(t *testing.T) {
	t.Helper()
	s.stop()
	get(scheduler.Recovery{DataDir: s.config.DataDir}.Recover())(t)
	s.run(t)
	s.token = strings.TrimSpace(string(s.file(t, "operator.token")))
	s.Client = s.client(t, s.token, s.addr)
}

func TestRevocationEndsStreamsOnEveryServer(t *testing.T) {
	t.Parallel()
	all := startServers(t, 3, scheduler.Config{})
	leader := all.leader(t)
	node := leader.tenant(t, "acme")
	node.stop()
	// The session is placed and held before it has started, so an attach tells of the pause and waits.
	token, session := leader.newToken(t, "ci", api.RoleHarness, "acme/main"), leader.create(t, &pb.SessionSpec{Pool: "acme/main"})[0]
	leader.awaitSession(t, session, api.SessionStarting)
	get(leader.Stops.Pause(t.Context(), noWait(stopOf(api.ScopeSession, session))))(t)
	var open []func() error
	for _, s := range all {
		client := s.client(t, token, s.addr)
		// A follower passes a watch on to the leader, but serves an attach itself.
		attach := get(client.Guest.AttachProcess(bounded(t), &pb.AttachProcessRequest{Session: session, Process: api.MainProcess}))(t)
		open = append(open, begun(t, attach), watching(t, client))
	}
	must(t, revokeToken(t, leader.Client, "acme/ci"))
	for _, end := range open {
		wantCode(t, end(), connect.CodeUnauthenticated, "revoked")
	}
}
