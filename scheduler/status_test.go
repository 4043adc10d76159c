package scheduler_test

import (
	"fmt"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

func statusFor(t *testing.T, by *api.Client) *pb.FleetStatus {
	t.Helper()
	return get(by.Fleet.GetFleetStatus(t.Context(), &pb.GetFleetStatusRequest{}))(t)
}

func heldScopes(status *pb.FleetStatus) (scopes []string) {
	for _, hold := range status.GetHolds() {
		scopes = append(scopes, fmt.Sprintf("%s %s by %s: %s", hold.GetScope().GetKind(), hold.GetScope().GetName(), hold.GetWho(), hold.GetReason()))
	}
	return scopes
}

func TestStatusShowsEachCallerItsOwnPartOfTheFleet(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	s.apply(t, tenantFleet("acme"))
	s.readyNode(t, nodeSpec{name: "small", tenancy: "acme", cores: 1})
	silent := s.tenant(t, "globex")
	s.running(t, "acme/main", "")
	s.running(t, "globex/main", "")
	waiting := s.create(t, &pb.SessionSpec{Pool: "acme/other"}, &pb.SessionSpec{Pool: "acme/other"})
	acme, globex := s.as(t, "ours", api.RoleHarness, "acme/main", "acme/other"), s.as(t, "theirs", api.RoleHarness, "globex/main")

	all := statusFor(t, s.Client)
	equal(t, "sessions", all.GetSessions(), map[string]uint32{api.SessionRunning: 2, api.SessionPending: 2})
	equal(t, "the first partition", all.GetPartitions()[0], &pb.PartitionStatus{
		Partition: &pb.Partition{Sensitivity: "internal", Tenancy: "acme"}, Nodes: map[string]uint32{api.NodeReady: 1}, Cores: 1,
	})
	equal(t, "what waits", all.GetWaitingPools(), []*pb.WaitingPool{
		{Pool: "acme/other", Sessions: 2, Since: s.session(t, waiting[0]).GetCreatedAt(), Explanation: s.explain(t, waiting[0])},
	})
	equal(t, "another tenant's", statusFor(t, globex), &pb.FleetStatus{Sessions: map[string]uint32{api.SessionRunning: 1}})

	silent.stop()
	pause := func(kind, name string) *pb.Receipt {
		request := noWait(stopOf(kind, name))
		request.Reason = "incident"
		return get(s.Stops.Pause(t.Context(), request))(t)
	}
	owed := pause(api.ScopePool, "globex/main")
	get(s.Stops.GetReceipt(t.Context(), &pb.GetReceiptRequest{Id: pause(api.ScopeNode, "small").GetId()}))(t)
	all = statusFor(t, s.Client)
	equal(t, "holds", heldScopes(all), []string{"node small by operator: incident", "pool globex/main by operator: incident"})
	equal(t, "unconfirmed receipts", all.GetUnconfirmedReceiptCount(), 1)
	equal(t, "the receipt", all.GetUnconfirmedReceipts()[0].GetId(), owed.GetId())
	equal(t, "who asked, to its tenant", statusFor(t, globex).GetUnconfirmedReceipts()[0].GetWho(), "an operator")
	equal(t, "receipts of another tenant", statusFor(t, acme).GetUnconfirmedReceiptCount(), 0)

	pause(api.ScopeFleet, "")
	equal(t, "acme's holds", heldScopes(statusFor(t, acme)), []string{"fleet  by an operator: ", "node small by an operator: "})
	equal(t, "globex's holds", heldScopes(statusFor(t, globex)), []string{"fleet  by an operator: ", "pool globex/main by an operator: incident"})
}

func TestStatusListsAFewAndCountsTheRest(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	fleet := &pb.Fleet{Tenants: []*pb.Tenant{{Name: "acme"}}}
	var specs []*pb.SessionSpec
	for i := range 12 {
		fleet.Pools = append(fleet.Pools, newPool("acme", fmt.Sprint("p", i)))
		specs = append(specs, &pb.SessionSpec{Pool: fmt.Sprint("acme/p", i)})
	}
	s.apply(t, fleet)
	for _, id := range s.create(t, specs...) {
		get(s.Stops.Pause(t.Context(), stopOf(api.ScopeSession, id)))(t)
	}
	get(s.Stops.Pause(t.Context(), stopOf(api.ScopeTenant, "acme")))(t)

	status := statusFor(t, s.Client)
	equal(t, "pools listed, and counted", []int{len(status.GetWaitingPools()), int(status.GetWaitingPoolCount())}, []int{5, 12})
	equal(t, "holds listed, and counted", []int{len(status.GetHolds()), int(status.GetHoldCount())}, []int{10, 13})
	equal(t, "the first hold", status.GetHolds()[0].GetScope().GetKind(), api.ScopeTenant)
}
