package scheduler_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

func (s *server) explain(t *testing.T, id string) *pb.Explanation {
	t.Helper()
	return get(s.Sessions.ExplainSession(t.Context(), &pb.ExplainSessionRequest{Id: id}))(t)
}

// obstacles returns how many nodes each rule refuses.
func (s *server) obstacles(t *testing.T, id string) map[string]uint32 {
	t.Helper()
	counts := map[string]uint32{}
	for _, obstacle := range s.explain(t, id).GetObstacles() {
		counts[obstacle.GetRule()] = obstacle.GetNodes()
	}
	return counts
}

func TestExplainCountsNodesByRule(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	fleet := tenantFleet("acme")
	s.apply(t, fleet)
	ids := s.create(t, &pb.SessionSpec{Pool: "acme/main"}, &pb.SessionSpec{Pool: "acme/main"})
	first, waiting := ids[0], ids[1]
	equal(t, "with no nodes", s.obstacles(t, first), map[string]uint32{"no_nodes": 0})
	equal(t, "queued ahead", s.explain(t, waiting).GetQueuedAhead(), 1)

	s.readyNode(t, nodeSpec{name: "vault", tenancy: "acme", sensitivity: "restricted"})
	s.readyNode(t, nodeSpec{name: "open", tenancy: "shared", sensitivity: "public"})
	s.readyNode(t, nodeSpec{name: "theirs", tenancy: "globex"})
	s.registered(t, nodeSpec{name: "silent", tenancy: "shared"})
	s.registered(t, nodeSpec{name: "broken", tenancy: "shared", problem: errors.New("it has no watchdog")}).start(t)
	s.awaitNode(t, "broken", api.NodeUnfit, "it has no watchdog")
	s.registered(t, nodeSpec{name: "weak", tenancy: "shared", isolation: api.IsolationEmulated}).start(t)
	s.awaitNode(t, "weak", api.NodeUnfit, "its isolation is emulated and the fleet demands kvm")
	held := s.registered(t, nodeSpec{name: "held", tenancy: "shared"})
	get(s.Stops.Pause(t.Context(), stopOf(api.ScopeNode, "held")))(t)
	held.start(t)
	s.readyNode(t, nodeSpec{name: "small", tenancy: "shared", cores: 1})
	s.awaitSession(t, first, api.SessionRunning)
	equal(t, "a placed session", s.explain(t, first).GetSummary(), "it is running on node small")

	want := map[string]uint32{"sensitivity": 2, "tenancy": 1, "node_unreachable": 1, "node_unfit": 2, "node_held": 1, "cores": 1}
	equal(t, "obstacles", s.obstacles(t, waiting), want)
	if summary := s.explain(t, waiting).GetSummary(); !strings.Contains(summary, "1 of 8 nodes: too few cores are free") {
		t.Errorf("the summary is %q", summary)
	}

	fleet.Tenants[0].Quota = &pb.Quota{Sessions: new(uint32(1))}
	s.apply(t, fleet)
	get(s.Stops.Pause(t.Context(), stopOf(api.ScopeSession, waiting)))(t)
	want["quota_sessions"], want["held"] = 0, 0
	equal(t, "obstacles with a quota and a hold", s.obstacles(t, waiting), want)

	s.apply(t, tenantFleet("acme"))
	get(s.Stops.Resume(t.Context(), stopOf(api.ScopeNode, "held")))(t)
	s.awaitNode(t, "held", api.NodeReady, "")
	equal(t, "with room, but held", s.obstacles(t, waiting), map[string]uint32{"held": 0})
	get(s.Stops.Resume(t.Context(), stopOf(api.ScopeSession, waiting)))(t)
	equal(t, "node", s.awaitSession(t, waiting, api.SessionRunning).GetNode(), "held")
}

func TestExplainSaysHowFarAPullIs(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	s.apply(t, tenantFleet("acme"))
	node := s.registered(t, nodeSpec{name: "slow", tenancy: "shared"})
	renew := func(tenant string, fetched uint64) {
		pull := &wire.ImagePull{Tenant: tenant, Image: "builtin:busybox", FetchedBytes: fetched, TotalBytes: 40 << 20}
		get(node.sync.Renew(t.Context(), &wire.RenewRequest{Pulls: []*wire.ImagePull{pull}}))(t)
	}
	renew("globex", 1)
	id := s.awaitSession(t, s.create(t, &pb.SessionSpec{Pool: "acme/main"})[0], api.SessionStarting).GetId()
	equal(t, "during another tenant's pull", s.explain(t, id).GetSummary(), "it is starting on node slow")
	renew("acme", 3<<19)
	equal(t, "during its own", s.explain(t, id).GetSummary(), "node slow is pulling its image: 1.5 of 40.0 MiB")
	renew("acme", 40<<20)
	equal(t, "once all is fetched", s.explain(t, id).GetSummary(), "node slow is unpacking its image")
}
