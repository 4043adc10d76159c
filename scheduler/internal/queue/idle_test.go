package queue_test

import (
	"fmt"
	"slices"

	"github.com/bulkhead-fleet/bulkhead/placement"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/queue"
)

func (s *scheduler) idle() queue.Idle {
	idle := queue.Idle{Wakes: s.wakes, GiveWay: true}
	for _, pool := range s.wanted {
		for _, vm := range s.warm {
			if vm.Pool == pool.Request.Pool {
				pool.Missing--
			}
		}
		idle.Shortfalls = append(idle.Shortfalls, pool)
	}
	return idle
}

func (s *scheduler) wake(decisions []queue.Decision) {
	for _, d := range decisions {
		if err := s.cluster.Wake(d.Session, d.Placement.CPUs); err != nil {
			s.t.Fatal(err)
		}
		s.dropWake(d.Session)
		s.others = append(s.others, "wake:"+d.Session)
	}
}

// tendWarm leaves a retired VM in the cluster, as the servers do until its node confirms.
func (s *scheduler) tendWarm(plan queue.Plan) {
	for _, vm := range plan.Retire {
		s.cluster.Retire(vm)
		s.dropWarm(vm)
		s.retired, s.others = append(s.retired, vm), append(s.others, "retire:"+vm)
	}
	for _, d := range plan.Warm {
		vm := s.wanted[slices.IndexFunc(s.wanted, func(f queue.Shortfall) bool { return f.Request.Pool == d.Pool })].Request
		s.booted++
		vm.Session = fmt.Sprint("w", s.booted)
		if err := s.cluster.Assign(vm, d.Placement); err != nil || s.held[d.Placement.Node] {
			s.t.Fatalf("%+v is on a held node, or is refused: %v", d, err)
		}
		s.warm = append(s.warm, vm)
		s.others = append(s.others, "boot:"+vm.Session+"@"+d.Placement.Node)
	}
}

func (s *scheduler) dropWake(id string) {
	s.wakes = slices.DeleteFunc(s.wakes, func(w queue.Wake) bool { return w.Request.Session == id })
}

func (s *scheduler) dropWarm(id string) {
	s.warm = slices.DeleteFunc(s.warm, func(vm placement.Request) bool { return vm.Session == id })
}
