package queue_test

import (
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/bulkhead-fleet/bulkhead/placement"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/queue"
)

// checkWakesComeFirst judges the wakes that a plan leaves waiting, before its other parts are applied.
func (s *scheduler) checkWakesComeFirst(plan queue.Plan, full bool) {
	for i, w := range s.wakes {
		_, rule := s.cluster.PlaceWake(w.Request.Session)
		behind := slices.ContainsFunc(s.wakes[:i], func(o queue.Wake) bool { return o.Node == w.Node || o.Request.Tenant == w.Request.Tenant })
		// A relative that woke later in the pass may have brought room with it.
		if rule == "" && !behind && !full && w.Request.Group == "" {
			s.t.Fatalf("%+v waits for no reason", w)
		}
		passed := slices.ContainsFunc(plan.Sessions, func(d queue.Decision) bool { return d.Placement.Node == w.Node }) ||
			slices.ContainsFunc(plan.Warm, func(d queue.WarmDecision) bool { return d.Placement.Node == w.Node })
		if rule == placement.RuleCores && !behind && passed && s.cluster.CoresLeft(w.Request.Tenant) >= w.Request.VCPUs {
			s.t.Fatalf("%+v waits for cores, and %+v gives its node's to others", w, plan)
		}
	}
}

// drawIdleFleet has for each tenant a pool that parks and wants warm VMs.
func drawIdleFleet(t *rapid.T) *scheduler {
	s := drawFleet(t)
	for _, tenant := range tenants {
		r := request(tenant, oneOf(t, "vcpus", 1, 2))
		r.Pool, r.MemoryMiB, r.Parks, r.Warm = tenant+"/warm", oneOf(t, "mib", 100, 40, 190), true, true
		s.wanted = append(s.wanted, queue.Shortfall{Request: r, Missing: oneOf(t, "warm", 2, 0, 5), Boots: func(string) int { return 1 }})
	}
	return s
}

func (s *scheduler) askWake(e queue.Entry) {
	_, rule := s.cluster.PlaceWake(e.Request.Session)
	if parked := rule != placement.RuleInvalidRequest; parked && !slices.ContainsFunc(s.wakes, func(w queue.Wake) bool { return w.Request == e.Request }) {
		s.wakes = append(s.wakes, queue.Wake{Request: e.Request, Node: s.nodeOf[e.Request.Session]})
	}
}

// confirm has the nodes finish every boot, and destroy every retired VM.
func (s *scheduler) confirm() {
	for _, vm := range s.warm {
		s.cluster.Park(vm.Session)
	}
	for _, vm := range s.retired {
		s.cluster.Release(vm)
	}
	s.retired = nil
}

// disturb makes one thing happen, and plans.
func (s *scheduler) disturb(t *rapid.T, seen map[string]int) {
	switch event := oneOf(t, "event", "park", "submit to a warm pool", "wake", "confirm", "submit", "end", "hold node"); {
	case event == "submit":
		s.submit(drawRequest(t))
	case event == "submit to a warm pool":
		r := oneOf(t, "pool", s.wanted...).Request
		r.Warm, r.Group, r.Overcommit = false, oneOf(t, "group", "", "", "g"), 2
		s.submit(r)
	case event == "confirm":
		s.confirm()
	case event == "hold node":
		s.held[oneOf(t, "node", s.nodes...)] = oneOf(t, "held", false, false, true)
	case len(s.running) == 0:
	case event == "end":
		s.stopOldest()
	case event == "park":
		s.cluster.Park(oneOf(t, "session", s.running...).Request.Session)
	default:
		for _, e := range s.running {
			s.askWake(e)
		}
	}
	for _, d := range s.plan(oneOf(t, "limit", noLimit, noLimit, 1)) {
		if d.Placement.WarmVM != "" {
			seen["claim"]++
		}
	}
	for _, other := range s.others {
		kind, _, _ := strings.Cut(other, ":")
		seen[kind]++
	}
	seen["a wake waits"] += len(s.wakes)
}

func demand(t *testing.T, seen map[string]int, events ...string) {
	t.Log(seen)
	for _, event := range events {
		if seen[event] == 0 && !t.Failed() {
			t.Errorf("no history reached %q, so the generator has become too tame", event)
		}
	}
}

func TestWarmPoolsSettleAndKeepNobodyWaiting(t *testing.T) {
	seen := map[string]int{}
	rapid.Check(t, func(t *rapid.T) {
		s := drawIdleFleet(t)
		for range 4 {
			for range 20 {
				s.disturb(t, seen)
			}
			for passes := 0; ; passes++ {
				if s.confirm(); len(s.plan(noLimit))+len(s.others) == 0 {
					break
				}
				if passes == 200 {
					t.Fatalf("the plans never end; the last was %v", s.others)
				}
			}
			if len(s.waiting) > 0 && len(s.warm) > 0 {
				seen["a session waits beside warm VMs"]++
			}
			for _, vm := range s.warm {
				s.cluster.Release(vm.Session)
			}
			s.warm = nil
			for _, e := range s.waiting {
				if s.planner.Explain(s.cluster, e, s.exclude).Fits {
					t.Fatalf("only warm VMs kept %+v waiting", e)
				}
			}
		}
	})
	demand(t, seen, "boot", "claim", "retire", "wake", "a wake waits", "a session waits beside warm VMs")
}

// After the disturbance new sessions keep coming, and each that runs parks or ends in time.
func TestEveryWakeAndSessionIsServedDespiteAStreamAndWarmPools(t *testing.T) {
	seen := map[string]int{}
	rapid.Check(t, func(t *rapid.T) {
		s := drawIdleFleet(t)
		for range 60 {
			s.disturb(t, seen)
		}
		clear(s.held)
		last := s.seq
		hopeful := func(e queue.Entry) bool {
			_, ok := s.cluster.Closest(e.Request, nil)
			return ok && e.Seq <= last
		}
		var stream [3]string
		for tick := 0; len(s.wakes) > 0 || slices.ContainsFunc(s.waiting, hopeful); tick++ {
			if tick == 2000 {
				t.Fatalf("%+v, or some of %+v, still wait", s.wakes, s.waiting)
			}
			for i, tenant := range tenants {
				if !s.isWaiting(stream[i]) {
					stream[i] = s.submit(request(tenant, 1))
				}
			}
			// Those that wait to wake stay, and keep their quota. So the rest may have to wait for them.
			if at := slices.IndexFunc(s.running, func(e queue.Entry) bool {
				return !slices.ContainsFunc(s.wakes, func(w queue.Wake) bool { return w.Request == e.Request })
			}); at >= 0 {
				s.stop(s.running[at].Request.Session)
			}
			s.confirm()
			s.plan(noLimit)
		}
	})
	demand(t, seen, "a wake waits", "retire")
}
