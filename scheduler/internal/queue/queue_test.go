package queue_test

import (
	"fmt"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/bulkhead-fleet/bulkhead/placement"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/queue"
)

func TestTenantsTakeTurnsAcrossPasses(t *testing.T) {
	s := newScheduler(t)
	s.join("n", 1, shared)
	for _, tenant := range []string{"acme", "bolt"} {
		for range 100 {
			s.submit(request(tenant, 1))
		}
	}
	// Cove has nothing waiting at every third pass, which must not win it extra turns.
	var order []string
	for cove := ""; len(order) < 90; s.stopOldest() {
		if !s.isWaiting(cove) && (len(order) == 0 || order[len(order)-1] != "cove") {
			cove = s.submit(request("cove", 1))
		}
		s.plan(noLimit)
		order = append(order, s.running[0].Request.Tenant)
	}
	if want := slices.Repeat([]string{"acme", "bolt", "cove"}, 30); !slices.Equal(order, want) {
		t.Errorf("served in the order %v", order)
	}
}

func TestAnEndlessStreamOfSmallSessionsStarvesNoLargeOne(t *testing.T) {
	for _, c := range []struct {
		name, streamer, group string
		cores                 int
		quota                 placement.Quota
	}{
		{"capacity, own tenant", "acme", "", 4, placement.NoQuota},
		{"capacity, other tenant", "bolt", "", 4, placement.NoQuota},
		{"capacity, related stream", "bolt", "g", 4, placement.NoQuota},
		{"vcpus quota", "acme", "", 64, placement.Quota{Sessions: -1, VCPUs: 4, Cores: -1, MemoryMiB: -1}},
		{"cores quota", "acme", "", 64, placement.Quota{Sessions: -1, VCPUs: -1, Cores: 4, MemoryMiB: -1}},
		{"cores quota, related stream", "acme", "g", 64, placement.Quota{Sessions: -1, VCPUs: -1, Cores: 4, MemoryMiB: -1}},
	} {
		t.Run(c.name, func(t *testing.T) {
			s := newScheduler(t)
			s.join("n", c.cores, shared)
			s.cluster.SetQuota("acme", c.quota)
			small := request(c.streamer, 1)
			small.Group, small.Overcommit = c.group, 2
			for range 4 {
				s.submit(small)
			}
			s.plan(noLimit)
			large, overtakes := s.submit(request("acme", 4)), 0
			for range 100 {
				s.submit(small)
				s.stopOldest()
				for _, d := range s.plan(noLimit) {
					if d.Session == large {
						if overtakes != 8 {
							t.Errorf("overtaken %d times, want 8", overtakes)
						}
						return
					}
					overtakes++
				}
			}
			t.Fatal("the large session starved")
		})
	}
}

func TestIdenticalUnplaceableSessionsCostOneDecision(t *testing.T) {
	s := newScheduler(t)
	s.join("n", 1, shared)
	for i := range 1000 {
		r := request("acme", 1)
		r.Group = fmt.Sprint(i)
		s.submit(r)
	}
	asked := 0
	s.planner.Gather(s.unheld).Plan(s.cluster, func(string) placement.Rule { asked++; return placement.RuleNodeHeld }, noLimit, queue.Idle{})
	if asked != 1 {
		t.Errorf("the node was considered %d times", asked)
	}
}

func oneOf[T any](t *rapid.T, label string, values ...T) T {
	return rapid.SampledFrom(values).Draw(t, label)
}

var tenants = []string{"acme", "bolt", "cove"}

func drawFleet(t *rapid.T) *scheduler {
	s := newScheduler(t)
	for i := range rapid.IntRange(1, 5).Draw(t, "nodes") {
		s.join(fmt.Sprint("n", i), oneOf(t, "cores", 4, 6, 2), placement.Partition{
			Sensitivity: oneOf(t, "sensitivity", placement.Internal, placement.Internal, placement.Public),
			Tenancy:     oneOf(t, "tenancy", "shared", "shared", "claimable", "acme"),
		})
	}
	for _, tenant := range tenants {
		s.cluster.SetQuota(tenant, placement.Quota{
			Sessions: oneOf(t, "sessions", -1, -1, 3), VCPUs: oneOf(t, "vcpus", -1, 4, 6), Cores: oneOf(t, "cores", -1, 4, 6),
			MemoryMiB: oneOf(t, "mib", -1, 400), ClaimedNodes: oneOf(t, "claims", -1, 1, 0),
		})
	}
	return s
}

func drawRequest(t *rapid.T) placement.Request {
	r := request(oneOf(t, "tenant", tenants...), oneOf(t, "vcpus", 1, 4, 1, 2, 6, 9))
	r.Sensitivity = oneOf(t, "sensitivity", placement.Internal, placement.Internal, placement.Public)
	r.Isolation = oneOf(t, "isolation", "", "", "", placement.IsolateCache, placement.IsolateNode)
	r.Group, r.Overcommit = oneOf(t, "group", "", "g"), 2
	r.MemoryMiB = oneOf(t, "mib", 10, 10, 350)
	r.Node = oneOf(t, "node", "", "", "", "", "n0", "missing")
	return r
}

// The first phase disturbs the planner. In the second, small sessions keep coming and every session
// ends in time, so whatever could fit must start: anything else is starvation or a deadlock.
func TestEverySessionThatCanFitStarts(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s := drawFleet(t)
		for range 40 {
			s.submit(drawRequest(t))
			switch oneOf(t, "event", "none", "end", "hold session", "hold node", "cancel") {
			case "end":
				s.stopOldest()
			case "hold session":
				s.held[oneOf(t, "session", s.waiting...).Request.Session] = rapid.Bool().Draw(t, "held")
			case "hold node":
				s.held[oneOf(t, "node", s.nodes...)] = rapid.Bool().Draw(t, "held")
			case "cancel":
				s.stop(oneOf(t, "session", s.waiting...).Request.Session)
			}
			s.plan(oneOf(t, "limit", noLimit, 1, 3))
		}
		clear(s.held)

		last, limit := s.seq, oneOf(t, "limit", noLimit, 1)
		hopeful := func(e queue.Entry) bool {
			_, ok := s.cluster.Closest(e.Request, nil)
			return ok && e.Seq <= last
		}
		var stream [6]string
		for tick := 0; slices.ContainsFunc(s.waiting, hopeful); tick++ {
			if tick == 5000 {
				e := s.waiting[slices.IndexFunc(s.waiting, hopeful)]
				t.Fatalf("%+v still waits: %+v", e, s.planner.Explain(s.cluster, e, nil))
			}
			for i := range stream {
				if r := request(tenants[i/2], 1); !s.isWaiting(stream[i]) {
					r.Sensitivity = []placement.Sensitivity{placement.Internal, placement.Public}[i%2]
					stream[i] = s.submit(r)
				}
			}
			s.stopOldest()
			s.plan(limit)
		}
	})
}

func TestAPassLeavesNoSessionThatFits(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s := drawFleet(t)
		for range 60 {
			s.submit(drawRequest(t))
			s.submit(request(oneOf(t, "tenant", tenants...), 1))
			s.stopOldest()
			for len(s.plan(noLimit)) > 0 {
				continue
			}
			for _, e := range s.waiting {
				if x := s.planner.Explain(s.cluster, e, nil); x.Fits || len(x.Obstacles) == 0 {
					t.Fatalf("%+v waits for no reason: %+v", e, x)
				}
			}
		}
	})
}

func BenchmarkPassOverAFullQueue(b *testing.B) {
	s := newScheduler(b)
	for i := range 1000 {
		s.join(fmt.Sprint("n", i), 2, shared)
		s.submit(request("first", 2))
	}
	s.plan(noLimit)
	for i := range 100_000 {
		s.submit(request(fmt.Sprint("tenant-", i%10), 1))
	}
	b.ReportAllocs()
	for b.Loop() {
		s.planner.Gather(slices.Values(s.waiting)).Plan(s.cluster, nil, 256, queue.Idle{})
	}
}
