package scheduler_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/simnode"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

// idleFleet is a tenantFleet whose pool "main" parks, and wants warm VMs.
func idleFleet(tenant string, warm uint32) *pb.Fleet {
	fleet := tenantFleet(tenant)
	fleet.Pools[0].Warm, fleet.Pools[0].ParkAfter = warm, durationpb.New(time.Minute)
	return fleet
}

// parkingNode is a simulated node of one core, which has its tenant's name and parks when it is told to.
func (all servers) parkingNode(t *testing.T, tenant string, bootWarm func(string) error) *simnode.Node {
	t.Helper()
	s := all[0]
	node := get(simnode.Join(t.Context(), simnode.Config{
		Name: tenant, Servers: all.addrs(), Root: s.root, Topology: simnode.Topology{Cores: 1}, BootWarm: bootWarm,
		JoinToken: s.joinToken(t, &pb.CreateJoinTokenRequest{Partition: &pb.Partition{Sensitivity: "internal", Tenancy: tenant}}),
	}))(t)
	ctx, cancel := context.WithCancel(t.Context())
	ended := make(chan error, 1)
	go func() { ended <- node.Run(ctx) }()
	t.Cleanup(func() {
		cancel()
		must(t, <-ended)
	})
	s.awaitNode(t, tenant, api.NodeReady, "")
	return node
}

func (s *server) parked(t *testing.T, node *simnode.Node, id string) string {
	t.Helper()
	s.awaitSession(t, id, api.SessionRunning)
	testkit.Eventually(t, func() error { return check(node.Park(id), "the node does not run the session") })
	equal(t, "a parked session's CPUs", s.awaitSession(t, id, api.SessionParked).GetCpus(), nil)
	return id
}

func (s *server) waking(t *testing.T, node *simnode.Node, id string) {
	t.Helper()
	equal(t, "that the node had it parked", node.Wake(id), true)
	testkit.Eventually(t, func() error { return check(s.session(t, id).GetWaking(), "the session is not waking") })
}

func (s *server) awaitWarm(t *testing.T, name string, wanted func(*pb.WarmPool) bool) (pool *pb.WarmPool) {
	t.Helper()
	testkit.Eventually(t, func() error {
		pool = get(s.Sessions.ListWarmPools(t.Context(), &pb.ListWarmPoolsRequest{Pool: name}))(t).GetPools()[0]
		return check(wanted(pool), "the warm pool is %v", pool)
	})
	return pool
}

func hasOneReady(pool *pb.WarmPool) bool {
	return len(pool.GetVms()) == 1 && pool.GetVms()[0].GetState() == api.WarmReady
}

func hasProblem(text string) func(*pb.WarmPool) bool {
	return func(pool *pb.WarmPool) bool { return strings.Contains(pool.GetProblem(), text) }
}

func TestParkingAndWarmPools(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	for name, test := range map[string]func(*testing.T){
		"a wake lifts no hold":         s.testWakeUnderAHold,
		"a failed boot is tried again": s.testWarmRetry,
		"a pool says why it is short":  s.testWarmProblems,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t)
		})
	}
}

func (s *server) testWakeUnderAHold(t *testing.T) {
	s.apply(t, idleFleet("held", 0))
	node := servers{s}.parkingNode(t, "held", nil)
	id := s.parked(t, node, s.running(t, "held/main", ""))
	equal(t, "that the pause is confirmed", get(s.Stops.Pause(t.Context(), stopOf(api.ScopeSession, id)))(t).GetConfirmed(), true)
	s.waking(t, node, id)

	// A plan has been made since, and has given the core to a later session.
	other := s.running(t, "held/main", "")
	held := s.session(t, id)
	equal(t, "the held session", []any{held.GetState(), len(held.GetCpus()), len(held.GetHolds())}, []any{api.SessionPaused, 0, 1})
	equal(t, "its obstacles", s.obstacles(t, id), map[string]uint32{api.RefusalHeld: 0})

	s.parked(t, node, other)
	get(s.Stops.Resume(t.Context(), stopOf(api.ScopeSession, id)))(t)
	s.awaitSession(t, id, api.SessionRunning)
}

func (s *server) testWarmRetry(t *testing.T) {
	var mu sync.Mutex
	var boots []time.Time
	mended := false
	servers{s}.parkingNode(t, "retry", func(string) error {
		mu.Lock()
		defer mu.Unlock()
		if boots = append(boots, time.Now()); mended {
			return nil
		}
		return errors.New("there is no such image")
	})
	s.apply(t, idleFleet("retry", 1))
	s.awaitWarm(t, "retry/main", hasProblem("failed on node retry: there is no such image"))
	mu.Lock()
	mended = true
	mu.Unlock()
	equal(t, "the problem afterwards", s.awaitWarm(t, "retry/main", hasOneReady).GetProblem(), "")

	mu.Lock()
	defer mu.Unlock()
	if rest := boots[1].Sub(boots[0]); rest < time.Second {
		t.Errorf("the second boot came %s after the first had failed", rest)
	}
}

func (s *server) testWarmProblems(t *testing.T) {
	fleet := idleFleet("acme", 2)
	fleet.Tenants[0].Quota = &pb.Quota{Memory: new("128MiB")}
	s.apply(t, fleet)
	s.apply(t, idleFleet("globex", 1))
	node := servers{s}.parkingNode(t, "acme", nil)
	s.awaitWarm(t, "acme/main", func(pool *pb.WarmPool) bool { return hasOneReady(pool) && hasProblem("memory quota")(pool) })

	admin := s.as(t, "acme/admin", api.RoleTenantAdmin)
	pools := get(admin.Sessions.ListWarmPools(t.Context(), &pb.ListWarmPoolsRequest{}))(t).GetPools()
	if len(pools) != 1 || pools[0].GetPool() != "acme/main" || pools[0].GetWanted() != 2 {
		t.Errorf("a tenant's admin sees %v", pools)
	}
	theirs := failure(admin.Sessions.ListWarmPools(t.Context(), &pb.ListWarmPoolsRequest{Pool: "globex/main"}))
	wantCode(t, theirs, connect.CodePermissionDenied, "")
	wantCode(t, failure(admin.Sessions.ListWarmPools(t.Context(), &pb.ListWarmPoolsRequest{Pool: "globex/none"})), connect.CodePermissionDenied, "")
	wantCode(t, failure(admin.Sessions.ListWarmPools(t.Context(), &pb.ListWarmPoolsRequest{Pool: "acme/none"})), connect.CodeNotFound, "")

	// The warm VM has all of the quota, and gives way to a session of another pool.
	other := s.running(t, "acme/other", "")
	equal(t, "that it was running", node.Exit(other, 0), true)
	s.awaitWarm(t, "acme/main", hasOneReady)

	receipt := get(s.Stops.Revoke(t.Context(), stopOf(api.ScopePool, "acme/main")))(t)
	if !receipt.GetConfirmed() || !slices.ContainsFunc(receipt.GetParties(), func(party *pb.Party) bool { return party.GetName() == "acme" }) {
		t.Errorf("the node that has only a warm VM did not confirm: %v", receipt)
	}
	equal(t, "warm VMs after a revoke", s.awaitWarm(t, "acme/main", hasProblem("pool acme/main is held")).GetVms(), nil)
}

func TestWakesKeepTheirPlaceAheadOfNewSessionsAcrossAFailover(t *testing.T) {
	t.Parallel()
	// A new leader takes a node to be in touch only once it has renewed its lease.
	all := startServers(t, 3, scheduler.Config{Lease: 10 * time.Second})
	s := &server{Client: all.client(t)}
	s.apply(t, idleFleet("acme", 1))
	node := all.parkingNode(t, "acme", nil)
	s.awaitWarm(t, "acme/main", hasOneReady)
	older := s.parked(t, node, s.running(t, "acme/main", ""))
	s.awaitWarm(t, "acme/main", hasOneReady)
	younger := s.parked(t, node, s.running(t, "acme/main", ""))
	equal(t, "that it claimed a warm VM", s.session(t, younger).GetWarmStart(), true)
	spare := s.awaitWarm(t, "acme/main", hasOneReady)

	busy := s.running(t, "acme/other", "")
	newcomer := s.create(t, &pb.SessionSpec{Pool: "acme/main"})[0]
	s.waking(t, node, younger)
	s.waking(t, node, older)

	leader := all.leader(t)
	leader.stop()
	leader.vacate()
	testkit.Eventually(t, func() error {
		return check(s.obstacles(t, newcomer)["node_waking"] == 1, "the new session is not told of the wakes")
	})
	if x := s.explain(t, older); x.GetQueuedAhead() != 1 || !strings.Contains(x.GetSummary(), "waits to wake on node acme: too few of its cores are free") {
		t.Errorf("the second wake is explained as %v", x)
	}
	equal(t, "the warm pool", s.awaitWarm(t, "acme/main", hasOneReady), spare)

	testkit.Eventually(t, func() error { return check(node.Exit(busy, 0), "the node does not run the session") })
	for _, id := range []string{younger, older} {
		s.awaitSession(t, id, api.SessionRunning)
		equal(t, "the new session", s.session(t, newcomer).GetState(), api.SessionPending)
		s.parked(t, node, id)
	}
	equal(t, "that the new session claimed the warm VM", s.awaitSession(t, newcomer, api.SessionRunning).GetWarmStart(), true)
}
