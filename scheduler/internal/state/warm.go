package state

import (
	"cmp"
	"iter"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

// WarmVM is a VM that is booted ahead for a pool. It is no session, so no call can name it and it gets
// no identity. Its record goes when a session claims it, or its node confirms that it is gone.
type WarmVM struct {
	ID   string
	Pool *fleet.Pool
	// Placement has CPUs only while the VM boots.
	Placement placement.Placement
	Retired   bool

	sequence, changedIndex uint64
	created                int64
}

func (vm *WarmVM) booted() bool { return len(vm.Placement.CPUs) == 0 }

func (vm *WarmVM) scopes() [5]fleet.Scope {
	return fleet.ScopesOver(vm.ID, vm.Pool.Name, vm.Placement.Node)
}

func (vm *WarmVM) assignment() *wire.Assignment {
	assignment := &wire.Assignment{
		Session: vm.ID, Warm: true, Spec: &pb.SessionSpec{Pool: vm.Pool.Name}, Pool: vm.Pool.Spec, Placement: wire.NewPlacement(vm.Placement),
	}
	if vm.Retired {
		assignment.Termination = &wire.Termination{Revoke: true}
	}
	return assignment
}

// Describe returns the VM as the API shows it.
func (vm *WarmVM) Describe() *pb.WarmVM {
	word := api.WarmBooting
	if vm.Retired {
		word = api.WarmRetiring
	} else if vm.booted() {
		word = api.WarmReady
	}
	return &pb.WarmVM{Id: vm.ID, State: word, Node: vm.Placement.Node, Cpus: wire.Convert[uint32](vm.Placement.CPUs), CreatedAt: timestamp(vm.created)}
}

// WarmVMs returns every warm VM, oldest first.
func (s *State) WarmVMs() []*WarmVM { return oldestFirst(maps.Values(s.warm)) }

// HasWarm reports whether there is any warm VM.
func (s *State) HasWarm() bool { return len(s.warm) > 0 }

func oldestFirst(vms iter.Seq[*WarmVM]) []*WarmVM {
	return slices.SortedFunc(vms, func(a, b *WarmVM) int { return cmp.Compare(a.sequence, b.sequence) })
}

// HasWarm reports whether the node has a warm VM that is not retired.
func (n *Node) HasWarm() bool {
	for _, vm := range n.warm {
		if !vm.Retired {
			return true
		}
	}
	return false
}

// Booting counts the node's warm VMs that have cores.
func (n *Node) Booting() (booting int) {
	for _, vm := range n.warm {
		if !vm.booted() {
			booting++
		}
	}
	return booting
}

// WarmFailure says why the pool's last warm VMs did not boot on this node. It is nil if they did.
func (n *Node) WarmFailure(pool string) *wire.WarmFailure { return n.warmFailures[pool] }

func (n *Node) setWarmFailure(pool string, failure *wire.WarmFailure) {
	if failure == nil && n.warmFailures[pool] == nil {
		return
	}
	failures := make(map[string]*wire.WarmFailure, len(n.warmFailures)+1)
	maps.Copy(failures, n.warmFailures)
	if failures[pool] = failure; failure == nil {
		delete(failures, pool)
	}
	n.warmFailures = failures
}

func warmPoolsOf(f *fleet.Compiled) []*fleet.Pool {
	pools := slices.DeleteFunc(slices.Collect(maps.Values(f.Pools)), func(pool *fleet.Pool) bool { return pool.Warm == 0 })
	slices.SortFunc(pools, func(a, b *fleet.Pool) int { return cmp.Compare(a.Name, b.Name) })
	return pools
}

// WarmPools yields, by name, each pool that wants warm VMs, and how many it lacks.
func (s *State) WarmPools() iter.Seq2[*fleet.Pool, int] {
	return func(yield func(*fleet.Pool, int) bool) {
		for _, pool := range s.warmPools {
			if !yield(pool, pool.Warm-s.warmPerPool[pool.Name]) {
				return
			}
		}
	}
}

// WarmRequest says what a new warm VM of a pool needs of a node, or why the pool gets none. A pool
// that takes no session has no use for one.
func (s *State) WarmRequest(pool *fleet.Pool, id string) (placement.Request, error) {
	spec := &pb.SessionSpec{Pool: pool.Name}
	request := pool.WarmRequest(id)
	request.Runtimes = s.drilledRuntimes(pool, spec)
	return request, s.admitOne(spec)
}

func (s *State) placeWarm(planned *wire.PlacedWarmVM) bool {
	id, pool, place := planned.GetId(), s.fleet.Pools[planned.GetPool()], planned.GetPlacement().Decode()
	node := s.nodes[place.Node]
	if pool == nil || s.warmPerPool[pool.Name] >= pool.Warm || node == nil || !s.takesWork(node) || s.checkIDs([]string{id}, 1) != nil {
		return false
	}
	request, err := s.WarmRequest(pool, id)
	if err != nil || s.placer.Assign(request, place) != nil {
		return false
	}
	vm := &WarmVM{ID: id, Pool: pool, Placement: place, sequence: s.nextSequence(), created: s.now}
	s.addWarm(vm)
	s.touchWarm(vm)
	s.witnessWarm(vm, "warm", "")
	return true
}

// addWarm enters a new or restored VM that the placer has.
func (s *State) addWarm(vm *WarmVM) {
	s.warm[vm.ID], s.nodes[vm.Placement.Node].warm[vm.ID] = vm, vm
	if vm.Retired {
		s.placer.Retire(vm.ID)
	} else {
		count(s.warmPerPool, vm.Pool.Name, +1)
	}
}

func (s *State) dropWarm(vm *WarmVM) {
	delete(s.warm, vm.ID)
	delete(s.nodes[vm.Placement.Node].warm, vm.ID)
	if !vm.Retired {
		count(s.warmPerPool, vm.Pool.Name, -1)
	}
	s.placer.Release(vm.ID)
	s.touchWarm(vm)
}

func (s *State) touchWarm(vm *WarmVM) {
	vm.changedIndex = s.index
	s.touchNode(s.nodes[vm.Placement.Node])
}

func (vm *WarmVM) isNews(status *wire.SessionStatus) bool {
	return status.GetOutcome() != nil || status.GetParked() != nil && !vm.booted()
}

func (s *State) reportWarm(vm *WarmVM, status *wire.SessionStatus) {
	node, pool := s.nodes[vm.Placement.Node], vm.Pool.Name
	if status.GetOutcome() == nil {
		s.placer.Park(vm.ID)
		vm.Placement.CPUs = nil
		node.setWarmFailure(pool, nil)
		s.touchWarm(vm)
		return
	}
	if !vm.Retired {
		reason := cmp.Or(status.GetOutcome().GetFailure(), "its node gave no reason")
		if !vm.booted() {
			node.setWarmFailure(pool, &wire.WarmFailure{Reason: reason, Count: node.warmFailures[pool].GetCount() + 1})
		}
		s.witnessWarm(vm, "retire", reason)
	}
	s.dropWarm(vm)
}

// retire orders a VM, which may be nil, to be destroyed. It keeps its memory until its node confirms.
func (s *State) retire(vm *WarmVM, reason string) bool {
	if vm == nil || vm.Retired {
		return false
	}
	vm.Retired = true
	count(s.warmPerPool, vm.Pool.Name, -1)
	s.placer.Retire(vm.ID)
	s.touchWarm(vm)
	s.witnessWarm(vm, "retire", reason)
	return true
}

func (s *State) retireIn(scope fleet.Scope, reason string) {
	for _, vm := range oldestFirst(s.warmIn(scope)) {
		s.retire(vm, reason)
	}
}

// warmIn yields in no order.
func (s *State) warmIn(scope fleet.Scope) iter.Seq[*WarmVM] {
	return func(yield func(*WarmVM) bool) {
		if scope.Kind == api.ScopeSession {
			return
		}
		for _, vm := range s.warm {
			if scopes := vm.scopes(); slices.Contains(scopes[:], scope) && !yield(vm) {
				return
			}
		}
	}
}

// retireOutdated follows a new fleet. A change of a pool's count alone keeps its oldest VMs.
func (s *State) retireOutdated(was *fleet.Compiled) {
	changed := map[string]bool{}
	for name, before := range was.Pools {
		after := s.fleet.Pools[name]
		changed[name] = before.Warm > 0 && (after == nil || after.Warm == 0 || !proto.Equal(withoutCount(before), withoutCount(after)))
	}
	for _, vm := range slices.Backward(s.WarmVMs()) {
		switch name := vm.Pool.Name; {
		case vm.Retired:
		case changed[name]:
			s.retire(vm, "its pool has changed")
		case s.warmPerPool[name] > s.fleet.Pools[name].Warm:
			s.retire(vm, "its pool wants fewer")
		}
	}
	for _, node := range s.nodes {
		for name := range node.warmFailures {
			if changed[name] {
				node.setWarmFailure(name, nil)
			}
		}
	}
}

func withoutCount(pool *fleet.Pool) *pb.Pool {
	spec := proto.CloneOf(pool.Spec)
	spec.Warm = 0
	return spec
}
