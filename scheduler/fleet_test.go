package scheduler_test

import (
	"fmt"
	"slices"
	"testing"

	"connectrpc.com/connect"
	"golang.org/x/sync/errgroup"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

func (s *server) fleet(t *testing.T) *pb.Fleet {
	t.Helper()
	return get(s.Fleet.GetFleet(t.Context(), &pb.GetFleetRequest{}))(t)
}

func summary(changes *pb.FleetChanges) (lines []string) {
	for _, change := range changes.GetChanges() {
		lines = append(lines, change.GetAction()+" "+change.GetKind()+" "+change.GetName())
	}
	slices.Sort(lines)
	return lines
}

func TestFleet(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	t.Run("apply adds and updates, and deletes only with prune", s.testApply)
	t.Run("a refused change changes nothing", s.testRefusedChanges)
	t.Run("concurrent applies all count", s.testConcurrentApplies)
}

func (s *server) testApply(t *testing.T) {
	apply := func(request *pb.ApplyRequest) []string {
		t.Helper()
		changes := get(s.Fleet.Apply(t.Context(), request))(t)
		equal(t, "dry_run", changes.GetDryRun(), request.GetDryRun())
		return summary(changes)
	}
	fleet := &pb.Fleet{Tenants: []*pb.Tenant{{Name: "acme"}}, Pools: []*pb.Pool{newPool("acme", "a"), newPool("acme", "b")}}
	created := []string{"create pool acme/a", "create pool acme/b", "create tenant acme"}
	equal(t, "a dry run", apply(&pb.ApplyRequest{Fleet: fleet, DryRun: true}), created)
	equal(t, "the fleet after it", s.fleet(t), &pb.Fleet{})
	equal(t, "an apply", apply(&pb.ApplyRequest{Fleet: fleet}), created)
	equal(t, "applying what GetFleet returns", apply(&pb.ApplyRequest{Fleet: s.fleet(t), Prune: true}), nil)

	fleet.Pools = fleet.Pools[:1]
	fleet.Pools[0].Vcpus = 2
	equal(t, "a partial apply", apply(&pb.ApplyRequest{Fleet: fleet}), []string{"update pool acme/a"})
	equal(t, "a prune", apply(&pb.ApplyRequest{Fleet: fleet, Prune: true}), []string{"delete pool acme/b"})
	equal(t, "deleting a pool", summary(get(s.Fleet.DeletePool(t.Context(), &pb.DeletePoolRequest{Pool: "acme/a"}))(t)), []string{"delete pool acme/a"})
	get(s.Fleet.DeleteTenant(t.Context(), &pb.DeleteTenantRequest{Tenant: "acme"}))(t)
	equal(t, "the fleet at the end", s.fleet(t), &pb.Fleet{})
}

func (s *server) testRefusedChanges(t *testing.T) {
	node := s.tenant(t, "busy")
	session, before, ctx := s.running(t, "busy/main", ""), s.fleet(t), t.Context()
	for _, dryRun := range []bool{true, false} {
		apply := func(prune bool, change func(*pb.Pool)) error {
			pool := newPool("busy", "main")
			change(pool)
			fleet := &pb.Fleet{Tenants: []*pb.Tenant{{Name: "busy"}, {Name: "new"}}, Pools: []*pb.Pool{pool}}
			return failure(s.Fleet.Apply(ctx, &pb.ApplyRequest{Fleet: fleet, Prune: prune, DryRun: dryRun}))
		}
		wantCode(t, apply(false, func(p *pb.Pool) { p.Tenant = "absent" }), connect.CodeInvalidArgument, "absent")
		wantCode(t, apply(false, func(p *pb.Pool) { p.Memory = "512" }), connect.CodeInvalidArgument, "512")
		wantCode(t, apply(false, func(p *pb.Pool) { p.Image = "registry.example.test/agent:1" }), connect.CodeInvalidArgument, "not pinned")
		wantRefusal(t, apply(false, func(p *pb.Pool) { p.Sensitivity = "restricted" }), api.RefusalInUse)
		wantRefusal(t, apply(true, func(p *pb.Pool) { p.Name = "renamed" }), api.RefusalInUse)
	}
	deleteTenant := func(name string, cascade bool) error {
		return failure(s.Fleet.DeleteTenant(ctx, &pb.DeleteTenantRequest{Tenant: name, Cascade: cascade}))
	}
	wantCode(t, failure(s.Fleet.Apply(ctx, &pb.ApplyRequest{Fleet: &pb.Fleet{}, Prune: true})), connect.CodeInvalidArgument, "no fleet")
	wantRefusal(t, failure(s.Fleet.DeletePool(ctx, &pb.DeletePoolRequest{Pool: "busy/main"})), api.RefusalInUse)
	wantCode(t, failure(s.Fleet.DeletePool(ctx, &pb.DeletePoolRequest{Pool: "busy/absent"})), connect.CodeNotFound, "busy/absent")
	wantCode(t, deleteTenant("absent", true), connect.CodeNotFound, "absent")
	wantCode(t, deleteTenant("busy", false), connect.CodeFailedPrecondition, "--cascade")
	wantCode(t, deleteTenant("busy", true), connect.CodeFailedPrecondition, "have not ended")
	must(t, node.exit(ctx, session, 0))
	wantCode(t, deleteTenant("busy", true), connect.CodeFailedPrecondition, "node remove busy")
	equal(t, "the fleet", s.fleet(t), before)

	get(s.Nodes.RemoveNode(ctx, &pb.RemoveNodeRequest{Name: "busy"}))(t)
	must(t, deleteTenant("busy", true))
}

func (s *server) testConcurrentApplies(t *testing.T) {
	const writers = 8
	before := len(s.fleet(t).GetTenants())
	var group errgroup.Group
	for i := range writers {
		group.Go(func() error {
			return failure(s.Fleet.Apply(t.Context(), &pb.ApplyRequest{Fleet: tenantFleet(fmt.Sprint("team-", i))}))
		})
	}
	must(t, group.Wait())
	equal(t, "tenants", len(s.fleet(t).GetTenants()), before+writers)
}
