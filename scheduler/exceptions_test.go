package scheduler_test

import (
	"fmt"
	"testing"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

func listExceptions(t *testing.T, client *api.Client) (lines []string) {
	t.Helper()
	for _, e := range get(client.Exceptions.ListExceptions(t.Context(), &pb.ListExceptionsRequest{}))(t).GetExceptions() {
		lines = append(lines, fmt.Sprintf("%s %q of %q, expired %t, missing %v", e.GetKind(), e.GetName(), e.GetOwner(), e.GetExpired(), e.GetMissing()))
	}
	return lines
}

func TestTheFleetsExceptionsExpire(t *testing.T) {
	t.Parallel()
	for _, expired := range []bool{false, true} {
		until, state, problem := time.Now().Add(time.Hour), api.NodeReady, ""
		if expired {
			until, state, problem = time.Now(), api.NodeUnfit, "allowed only until"
		}
		s := startServer(t, scheduler.Config{
			MinIsolation: api.IsolationEmulated, Lease: time.Minute, Exceptions: scheduler.Exceptions{Owner: "platform", MinIsolationExpires: until},
		})
		s.registered(t, nodeSpec{name: "weak", tenancy: "shared", isolation: api.IsolationEmulated}).start(t)
		s.readyNode(t, nodeSpec{name: "strong", tenancy: "shared"})
		s.awaitNode(t, "weak", state, problem)
		equal(t, "exceptions", listExceptions(t, s.Client), []string{
			fmt.Sprintf(`min_isolation "" of "platform", expired %t, missing [purpose]`, expired),
			`long_lease "" of "platform", expired false, missing [purpose]`,
			`no_reserved_cores "strong" of "platform", expired false, missing [purpose]`,
			fmt.Sprintf(`weak_isolation "weak" of "platform", expired %t, missing [purpose]`, expired),
			`no_reserved_cores "weak" of "platform", expired false, missing [purpose]`,
		})
	}
}

func TestTheServersSettingsAreExceptions(t *testing.T) {
	t.Parallel()
	equal(t, "by default", listExceptions(t, startServer(t, scheduler.Config{Lease: 10 * time.Second}).Client), nil)
	s := startServer(t, scheduler.Config{
		Lease: 10 * time.Second, NodeCertificateLifetime: 1000 * time.Hour, Signing: scheduler.Signing{RotateEvery: 48 * time.Hour, RefreshHint: time.Hour},
		AuditLimits: scheduler.AuditLimits{Age: 2 * time.Hour, Bytes: scheduler.DefaultAuditLimits().Bytes / 2},
	})
	keys, trail := `long_lived_keys "" of "", expired false, missing [owner purpose]`, `short_audit "" of "", expired false, missing [owner purpose]`
	equal(t, "weakened", listExceptions(t, s.Client), []string{keys, keys, keys, trail, trail})
}

func TestAPoolsExceptions(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{MinIsolation: api.IsolationEmulated, Lease: 10 * time.Second})
	kept, keyed := newPool("acme", "kept"), newPool("globex", "keyed")
	kept.OnDisconnect, kept.ExceptionOwner, kept.ExceptionPurpose, kept.ExceptionExpires = api.OnDisconnectKeepRunning, "batch", "long jobs", timestamppb.Now()
	keyed.WorkloadApi = true
	apply := func(client *api.Client, fleet *pb.Fleet) (*pb.FleetChanges, error) {
		return client.Fleet.Apply(t.Context(), &pb.ApplyRequest{Fleet: fleet})
	}
	changes := get(apply(s.Client, &pb.Fleet{Tenants: []*pb.Tenant{{Name: "acme"}, {Name: "globex"}}, Pools: []*pb.Pool{kept, keyed}}))(t)
	equal(t, "warnings", changes.GetWarnings(), []string{"pool acme/kept takes no session, because its exception_expires has passed"})
	ofAcme := `keep_running "acme/kept" of "batch", expired true, missing []`
	equal(t, "all", listExceptions(t, s.Client), []string{
		`min_isolation "" of "", expired false, missing [owner purpose expiry]`, ofAcme,
		`workload_api "globex/keyed" of "", expired false, missing [owner purpose expiry]`,
	})
	wantCode(t, failure(s.Exceptions.ListExceptions(t.Context(), &pb.ListExceptionsRequest{Tenant: "acne"})), connect.CodeInvalidArgument, "no tenant")
	wantRefusal(t, failure(s.Sessions.CreateSessions(t.Context(), &pb.CreateSessionsRequest{Sessions: []*pb.SessionSpec{{Pool: "acme/kept"}}})), api.RefusalExceptionExpired)

	admin, change := s.client(t, s.newToken(t, "acme/admin", api.RoleTenantAdmin), s.addr), &pb.Fleet{Pools: []*pb.Pool{kept}}
	equal(t, "a tenant's", listExceptions(t, admin), []string{ofAcme})
	for _, kept.ExceptionExpires = range []*timestamppb.Timestamp{timestamppb.New(time.Now().Add(time.Hour)), nil} {
		wantCode(t, failure(apply(admin, change)), connect.CodePermissionDenied, "only an operator may let pool acme/kept keep running")
	}
	kept.OnDisconnect = api.OnDisconnectFreeze
	wantCode(t, failure(apply(admin, change)), connect.CodeInvalidArgument, "does not apply, as the pool has neither")
	kept.ExceptionOwner, kept.ExceptionPurpose = "", ""
	get(apply(admin, change))(t)
	s.create(t, &pb.SessionSpec{Pool: "acme/kept"})
	equal(t, "a tenant's, with none left", listExceptions(t, admin), nil)
}
