package scheduler_test

import (
	"fmt"
	"strings"
	"testing"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

func TestTenancy(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	t.Run("an admin applies within what an operator set", s.testAdminApplies)
	t.Run("each role reads its part of the fleet", s.testFleetViews)
	t.Run("nobody lifts a stronger role's hold", s.testWhoLifts)
	equal(t, "faults in the log", s.log.find(logLine{Level: "error"}), nil)
}

func (s *server) testAdminApplies(t *testing.T) {
	digest := "@sha256:" + strings.Repeat("a", 64)
	given := func(edit func(*pb.Fleet)) *pb.Fleet {
		f := tenantFleet("admin")
		f.Tenants[0].Quota = &pb.Quota{Sessions: new(uint32(5)), Memory: new("1024MiB")}
		f.Destinations[0].PrivateRanges = []string{"10.1.0.0/16"}
		f.Pools[1].Sensitivity, f.Pools[1].Image = "confidential", "registry.example.test/admin/agent"+digest
		edit(f)
		return f
	}
	s.apply(t, given(func(*pb.Fleet) {}))
	s.apply(t, tenantFleet("bystander"))
	admin, before := s.as(t, "admin/admin", api.RoleTenantAdmin), s.fleet(t)
	apply := func(f *pb.Fleet, prune bool) (changes []string, err error) {
		response, err := admin.Fleet.Apply(t.Context(), &pb.ApplyRequest{Fleet: f, Prune: prune})
		for _, change := range response.GetChanges() {
			changes = append(changes, change.GetAction()+" "+change.GetName())
		}
		return changes, err
	}

	for text, edit := range map[string]func(*pb.Fleet){
		"change the quota":               func(f *pb.Fleet) { f.Tenants[0].Quota.Sessions = nil },
		"first restricted pool":          func(f *pb.Fleet) { f.Pools[0].Name, f.Pools[0].Sensitivity = "new", "restricted" },
		"change the sensitivity":         func(f *pb.Fleet) { f.Pools[1].Sensitivity = "public" },
		"keep running":                   func(f *pb.Fleet) { f.Pools[0].OnDisconnect = api.OnDisconnectKeepRunning },
		"image from /srv/images":         func(f *pb.Fleet) { f.Pools[0].Image = "oci:/srv/images" + digest },
		"image from other.example.test":  func(f *pb.Fleet) { f.Pools[0].Image = "other.example.test/agent" + digest },
		"disk of more than 1GiB":         func(f *pb.Fleet) { f.Pools[0].Disk = "2GiB" },
		"resolve to 10.0.0.0/8":          func(f *pb.Fleet) { f.Destinations[0].PrivateRanges = []string{"10.0.0.0/8"} },
		"vault.example.test resolve to":  func(f *pb.Fleet) { f.Destinations[0].Url = "https://vault.example.test" },
		`cannot reach tenant "elsewhere`: func(f *pb.Fleet) { f.Destinations[1].Tenant = "elsewhere" },
	} {
		wantCode(t, failure(apply(given(edit), false)), connect.CodePermissionDenied, text)
	}
	wantCode(t, failure(apply(given(func(f *pb.Fleet) {
		for i := range 2000 {
			f.Pools = append(f.Pools, newPool("admin", fmt.Sprint("pool-", i)))
		}
	}), false)), connect.CodeResourceExhausted, "its admin may apply")
	equal(t, "the changes of the operator's own file", get(apply(given(func(*pb.Fleet) {}), true))(t), nil)
	equal(t, "the fleet", s.fleet(t), before)

	equal(t, "the changes", get(apply(given(func(f *pb.Fleet) {
		f.Tenants[0].Quota = nil
		f.Destinations[1].Url = "https://wiki.example.test"
		f.Pools[1].Name, f.Pools[1].Image = "next", "registry.example.test/admin/next"+digest
	}), true))(t), []string{"update admin/payroll", "create admin/next", "delete admin/other"})
	equal(t, "the tenants and their quotas", s.fleet(t).GetTenants(), before.GetTenants())
}

func (s *server) testFleetViews(t *testing.T) {
	f := tenantFleet("views")
	f.Pools[0].Env = map[string]string{"MODEL": "large"}
	s.apply(t, f)
	for role, want := range map[string]string{
		api.RoleAuditor:     "views payroll tickets main(hidden) other",
		api.RoleTenantAdmin: "views payroll tickets mainlarge other",
		api.RoleHarness:     "views tickets mainlarge",
	} {
		var pools, got []string
		if role == api.RoleHarness {
			pools = []string{"views/main"}
		}
		view := get(s.as(t, "views/"+role, role, pools...).Fleet.GetFleet(t.Context(), &pb.GetFleetRequest{}))(t)
		for _, tenant := range view.GetTenants() {
			got = append(got, tenant.GetName())
		}
		for _, destination := range view.GetDestinations() {
			got = append(got, destination.GetName())
		}
		for _, pool := range view.GetPools() {
			got = append(got, pool.GetName()+pool.GetEnv()["MODEL"])
		}
		equal(t, "what the "+role+" reads", strings.Join(got, " "), want)
	}
	equal(t, "the operator reads the env", strings.Contains(s.fleet(t).String(), "large"), true)
}

func (s *server) testWhoLifts(t *testing.T) {
	s.apply(t, tenantFleet("lift"))
	// A recovery leaves a hold of its own on every pool.
	s.suspendTokens(t)
	harness, admin, onCall := s.as(t, "ci", api.RoleHarness, "lift/main"), s.as(t, "lift/admin", api.RoleTenantAdmin), s.as(t, "on-call", api.RoleOnCall)
	pool := stopOf(api.ScopePool, "lift/main")
	for _, client := range []*api.Client{s.Client, onCall, s.as(t, "monitor", api.RoleStopper), admin, s.as(t, "lift/monitor", api.RoleStopper), harness} {
		get(client.Stops.Pause(t.Context(), pool))(t)
	}
	wantCode(t, failure(harness.Stops.Pause(t.Context(), stopOf(api.ScopeTenant, "lift"))), connect.CodePermissionDenied, "")
	wantCode(t, failure(admin.Stops.Pause(t.Context(), stopOf(api.ScopeFleet, ""))), connect.CodePermissionDenied, "")

	for _, step := range []struct {
		client *api.Client
		lifts  string
	}{{harness, "harness"}, {admin, "tenant tenant"}, {onCall, "operator operator operator"}, {s.Client, "restore"}} {
		var kinds []string
		for _, hold := range get(step.client.Stops.Resume(t.Context(), pool))(t).GetLifted() {
			kinds = append(kinds, hold.GetKind())
		}
		equal(t, "the holds that were lifted", strings.Join(kinds, " "), step.lifts)
	}
}
