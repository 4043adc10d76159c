package queue_test

import (
	"fmt"
	"slices"

	"pgregory.net/rapid"

	"github.com/bulkhead-fleet/bulkhead/placement"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/queue"
)

const noLimit = 1 << 30

// scheduler plays the planner's caller: it owns the queue and carries out the decisions.
type scheduler struct {
	t       rapid.TB
	cluster *placement.Cluster
	planner *queue.Planner
	nodes   []string
	waiting []queue.Entry
	running []queue.Entry
	// held names the sessions and nodes that are paused.
	held map[string]bool
	seq  uint64

	wakes []queue.Wake
	// wanted is the pools that want warm VMs, each with how many, and warm the VMs that are not retired.
	wanted []queue.Shortfall
	warm   []placement.Request
	booted int
	// retired are the warm VMs that their nodes have yet to confirm gone.
	retired []string
	// nodeOf has the node of each session and warm VM, and others what the last pass did besides placing sessions.
	nodeOf map[string]string
	others []string
}

func newScheduler(t rapid.TB) *scheduler {
	return &scheduler{t: t, cluster: placement.NewCluster(), planner: queue.NewPlanner(), held: map[string]bool{}, nodeOf: map[string]string{}}
}

// join adds a node with a thread and 100 MiB per core, and two cores per cache.
func (s *scheduler) join(name string, cores int, partition placement.Partition) {
	n := placement.Node{Name: name, Partition: partition, Memory: []placement.Memory{{MiB: 100 * cores}}}
	for id := range cores {
		n.CPUs = append(n.CPUs, placement.CPU{ID: id, Core: id, Cache: id &^ 1})
	}
	if err := s.cluster.SetNode(n); err != nil {
		s.t.Fatal(err)
	}
	s.nodes = append(s.nodes, name)
}

var shared = placement.Partition{Sensitivity: placement.Internal, Tenancy: placement.Shared}

func request(tenant string, vcpus int) placement.Request {
	return placement.Request{Tenant: tenant, Pool: tenant + "/default", Sensitivity: placement.Internal, VCPUs: vcpus, MemoryMiB: 10}
}

func (s *scheduler) submit(r placement.Request) string {
	if s.seq++; r.Session == "" {
		r.Session = fmt.Sprint(r.Tenant, "-", s.seq)
	}
	s.waiting = append(s.waiting, queue.Entry{Seq: s.seq, Request: r})
	return r.Session
}

func (s *scheduler) exclude(node string) placement.Rule {
	if s.held[node] {
		return placement.RuleNodeHeld
	}
	return ""
}

func (s *scheduler) unheld(yield func(queue.Entry) bool) {
	for _, e := range s.waiting {
		if !s.held[e.Request.Session] && !yield(e) {
			return
		}
	}
}

func named(session string) func(queue.Entry) bool {
	return func(e queue.Entry) bool { return e.Request.Session == session }
}

func (s *scheduler) isWaiting(session string) bool {
	return slices.ContainsFunc(s.waiting, named(session))
}

// plan runs a pass, and fails unless it left the cluster alone and all its decisions are valid.
func (s *scheduler) plan(limit int) []queue.Decision {
	before := s.capacities()
	plan := s.planner.Gather(s.unheld).Plan(s.cluster, s.exclude, limit, s.idle())
	decisions := plan.Sessions
	if len(decisions) > limit || !slices.Equal(before, s.capacities()) {
		s.t.Fatalf("the pass changed the cluster, or its %d decisions exceed the limit of %d", len(decisions), limit)
	}
	s.others = nil
	s.wake(plan.Wakes)
	s.checkWakesComeFirst(plan, plan.Len() >= limit)
	for _, d := range decisions {
		s.nodeOf[d.Session] = d.Placement.Node
		s.dropWarm(d.Placement.WarmVM)
		at := slices.IndexFunc(s.waiting, named(d.Session))
		if at < 0 || s.held[d.Session] || s.held[d.Placement.Node] {
			s.t.Fatalf("%+v is for a session that is not waiting, or for a held node", d)
		}
		if err := s.cluster.Assign(s.waiting[at].Request, d.Placement); err != nil {
			s.t.Fatal(err)
		}
		s.running = append(s.running, s.waiting[at])
		s.waiting = slices.Delete(s.waiting, at, at+1)
	}
	s.tendWarm(plan)
	return decisions
}

func (s *scheduler) capacities() (all []placement.Capacity) {
	for _, name := range s.nodes {
		capacity, _ := s.cluster.Capacity(name)
		all = append(all, capacity)
	}
	return all
}

func (s *scheduler) stop(session string) {
	s.cluster.Release(session)
	s.running = slices.DeleteFunc(s.running, named(session))
	s.waiting = slices.DeleteFunc(s.waiting, named(session))
	s.dropWake(session)
}

func (s *scheduler) stopOldest() {
	if len(s.running) > 0 {
		s.stop(s.running[0].Request.Session)
	}
}
