package scheduler_test

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

func secretsOf(t *testing.T, client *api.Client, request *pb.ListSecretsRequest) (lines []string) {
	t.Helper()
	for _, secret := range get(client.Secrets.ListSecrets(t.Context(), request))(t).GetSecrets() {
		lines = append(lines, fmt.Sprintf("%s v%d by %s", secret.GetName(), secret.GetVersion(), secret.GetUpdatedBy()))
	}
	return lines
}

func TestSecretsAreRotatedLiveAndStoredOnlySealed(t *testing.T) {
	t.Parallel()
	s, o := startServer(t, scheduler.Config{}), newOrigin(t)
	out := s.readyGateway(t, "out")
	n := s.egressTenant(t, "acme", o)
	g := s.working(t, n, o)
	const rotated, first, later = "rotated-5d90c3e7a1", "first-7c2be94f08", "later-e41a06d3bc"

	open := g.stream(t)
	equal(t, "the version", s.putSecret(t, "acme/key", "", rotated).GetVersion(), 2)
	g.awaitCredential(t, rotated)
	open.wantOpen(t)

	// A session that is created with a secret never has its tenant's, not even for its first request.
	harness := s.as(t, "ci", api.RoleHarness, "acme/main")
	create := &pb.CreateSessionsRequest{
		Sessions: []*pb.SessionSpec{{Pool: "acme/main"}}, Secrets: []*pb.SessionSecrets{{Values: map[string]string{"key": first}}}, IdempotencyKey: "job",
	}
	id := get(harness.Sessions.CreateSessions(t.Context(), create))(t).GetSessions()[0].GetId()
	own := s.guestOf(t, n, s.awaitSession(t, id, api.SessionRunning).GetId(), o)
	testkit.Eventually(t, func() error {
		got, err := own.fetch(t, "/digest")
		if err == nil {
			equal(t, "the first request's credential", got, digestOf(first))
		}
		return err
	})
	get(harness.Secrets.PutSecret(t.Context(), &pb.PutSecretRequest{Name: "acme/key", Session: id, Value: later}))(t)
	own.awaitCredential(t, later)
	get(harness.Sessions.CreateSessions(t.Context(), create))(t)
	equal(t, "its secrets after a repeated create", secretsOf(t, harness, &pb.ListSecretsRequest{Session: id}), []string{"acme/key v2 by acme/ci"})
	g.awaitCredential(t, rotated)

	stored := filesIn(t, s.config.DataDir)
	stored["a backup"], stored["the server's log"], stored["the gateway's log"] = s.backUp(t), s.log.contents(), out.log.contents()
	for name, content := range filesIn(t, out.config.DataDir) {
		stored["the gateway's "+name] = content
	}
	equal(t, "the search would find a session", bytes.Contains(stored["/raft.db"], []byte(id)) && bytes.Contains(stored["a backup"], []byte(id)), true)
	for name, content := range stored {
		for _, secret := range []string{tenantSecret, rotated, first, later} {
			if bytes.Contains(content, []byte(secret)) {
				t.Errorf("%s has %s in the clear", name, secret)
			}
		}
	}

	get(harness.Secrets.DeleteSecret(t.Context(), &pb.DeleteSecretRequest{Name: "acme/key", Session: id}))(t)
	own.awaitCredential(t, rotated)
	get(s.Secrets.DeleteSecret(t.Context(), &pb.DeleteSecretRequest{Name: "acme/key"}))(t)
	testkit.Eventually(t, func() error {
		err := failure(g.fetch(t, "/digest"))
		return check(strings.Contains(fmt.Sprint(err), "credential"), "a request with no secret gave %v", err)
	})
}

func TestWhoMayKeepWhichSecret(t *testing.T) {
	t.Parallel()
	s, o := startServer(t, scheduler.Config{}), newOrigin(t)
	warnings := func() []string {
		return get(s.Fleet.Apply(t.Context(), &pb.ApplyRequest{Fleet: o.fleet("acme")}))(t).GetWarnings()
	}
	equal(t, "apply warns", strings.Contains(strings.Join(warnings(), ""), "`bulkhead secret put acme/key`"), true)
	s.apply(t, tenantFleet("globex"))
	s.putSecret(t, "acme/key", "", "a")
	s.putSecret(t, "globex/key", "", "g")
	equal(t, "the warnings once there is a secret", warnings(), nil)

	admin, harness := s.as(t, "acme/admin", api.RoleTenantAdmin), s.as(t, "ci", api.RoleHarness, "acme/main")
	ids := s.create(t, &pb.SessionSpec{Pool: "acme/main"}, &pb.SessionSpec{Pool: "acme/other"}, &pb.SessionSpec{Pool: "globex/main"})
	put := func(client *api.Client, name, session, value string) error {
		return failure(client.Secrets.PutSecret(t.Context(), &pb.PutSecretRequest{Name: name, Session: session, Value: value}))
	}
	must(t, put(admin, "acme/other", "", "user:pass word"))
	must(t, put(harness, "acme/key", ids[0], "v"))
	wantCode(t, put(admin, "globex/key", "", "v"), connect.CodePermissionDenied, "confined")
	wantCode(t, put(admin, "acme/key", ids[2], "v"), connect.CodeNotFound, "no session")
	wantCode(t, put(harness, "acme/key", "", "v"), connect.CodePermissionDenied, "only its sessions' secrets")
	wantCode(t, put(harness, "acme/key", ids[1], "v"), connect.CodeNotFound, "no session")
	wantCode(t, failure(harness.Secrets.DeleteSecret(t.Context(), &pb.DeleteSecretRequest{Name: "acme/key"})), connect.CodePermissionDenied, "only its sessions' secrets")
	wantCode(t, put(s.Client, "acme/key", ids[2], "v"), connect.CodeInvalidArgument, "is not tenant acme's")
	wantCode(t, put(s.Client, "nobody/key", "", "v"), connect.CodeNotFound, "no tenant")
	wantCode(t, put(s.Client, "sk-Pasted_Here", "", "v"), connect.CodeInvalidArgument, "TENANT/NAME")
	equal(t, "a value in the place of a name is logged", bytes.Contains(s.log.contents(), []byte("Pasted")), false)
	for value, why := range map[string]string{"": "empty", "a\r\nX: y": "line break", "a ": "space", strings.Repeat("x", api.MaxSecretBytes+1): "over 8192 bytes"} {
		wantCode(t, put(s.Client, "acme/key", "", value), connect.CodeInvalidArgument, why)
	}
	uneven := &pb.CreateSessionsRequest{Sessions: []*pb.SessionSpec{{Pool: "acme/main"}, {Pool: "acme/main"}}, Secrets: []*pb.SessionSecrets{{}}}
	wantCode(t, failure(s.Sessions.CreateSessions(t.Context(), uneven)), connect.CodeInvalidArgument, "one for each")

	equal(t, "the admin's list", secretsOf(t, admin, &pb.ListSecretsRequest{}), []string{"acme/key v1 by an operator", "acme/other v1 by acme/admin"})
	page := get(s.Secrets.ListSecrets(t.Context(), &pb.ListSecretsRequest{PageSize: 2}))(t)
	equal(t, "the operator's second page", secretsOf(t, s.Client, &pb.ListSecretsRequest{PageToken: page.GetNextPageToken()}), []string{"globex/key v1 by operator"})

	for _, id := range ids {
		get(s.Sessions.StopSession(t.Context(), &pb.StopSessionRequest{Id: id}))(t)
	}
	equal(t, "an ended session's secrets", secretsOf(t, harness, &pb.ListSecretsRequest{Session: ids[0]}), nil)
	wantRefusal(t, put(harness, "acme/key", ids[0], "v"), api.RefusalNotRunning)
	get(s.Fleet.DeleteTenant(t.Context(), &pb.DeleteTenantRequest{Tenant: "globex", Cascade: true}))(t)
	s.apply(t, tenantFleet("globex"))
	equal(t, "the secrets of a tenant that has a deleted one's name", secretsOf(t, s.Client, &pb.ListSecretsRequest{Tenant: "globex"}), nil)
}

func TestNodesAndGatewaysFollowAPoolsPresentGrants(t *testing.T) {
	t.Parallel()
	s, o := startServer(t, scheduler.Config{}), newOrigin(t)
	s.readyGateway(t, "out")
	n := s.egressTenant(t, "acme", o)
	g := s.working(t, n, o)
	s.putSecret(t, "acme/key", g.id, "own")
	awaitGrants := func(want ...string) (assignment *wire.Assignment) {
		testkit.Eventually(t, func() error {
			n.mu.Lock()
			defer n.mu.Unlock()
			var got []string
			assignment = n.sessions[g.id]
			for _, grant := range assignment.GetGrants() {
				got = append(got, fmt.Sprintf("%s %s %s %d", grant.GetDestination(), grant.GetScheme(), grant.GetHost(), grant.GetPort()))
			}
			return check(slices.Equal(got, want), "the grants are %q, want %q", got, want)
		})
		return assignment
	}
	tickets := fmt.Sprint("tickets https 127.0.0.1 ", o.address.Port())
	equal(t, "the SPIFFE ID", awaitGrants(tickets).GetSpiffeId(), s.session(t, g.id).GetSpiffeId())

	open, fleet := g.stream(t), o.fleet("acme")
	fleet.Pools[0].Tools = nil
	s.apply(t, fleet)
	awaitGrants()
	get(s.Stops.Pause(t.Context(), stopOf(api.ScopePool, "acme/other")))(t) // Its receipt shows that the gateway has caught up.
	open.wantCut(t)

	fleet.Pools[0].Tools, fleet.Pools[0].WorkloadApi = []string{"payroll/read", "tickets/read"}, true
	s.apply(t, fleet)
	equal(t, "workload_api", awaitGrants("payroll https payroll.example.test 443", tickets).GetWorkloadApi(), true)
	g.awaitCredential(t, "own")
}
