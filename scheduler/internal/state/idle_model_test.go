package state_test

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/placement"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/dispatch"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/queue"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// In the model a warm VM is a session that is not among the live, and is revoked once it is retired.

var idleEvents = []string{
	"parked", "stale park", "woken", "wake refused", "wake refused under a hold", "woken to stop",
	"warm placed", "warm refused", "warm claimed", "claim refused", "node confirms for warm VMs alone",
	"retired by a plan", "retired by a revoke", "retired by a drain", "retired by a change", "retired by a count", "retired by a loss", "retired by a recovery",
}

func (s *modelSession) parked() bool { return s.place != nil && len(s.place.Cpus) == 0 }

func (s *modelSession) waking() bool {
	return s.parked() && (s.asked || s.stopped) && !s.lost && !s.revoked && !s.withoutThaw && !s.graceless
}

func (s *modelSession) moveTo(cpus []uint32) {
	s.place = proto.CloneOf(s.place)
	s.place.Cpus = cpus
}

// warmIn is oldest first.
func (m *model) warmIn(scope string) []*modelSession {
	return slices.DeleteFunc(slices.Clone(m.warm), func(vm *modelSession) bool { return !slices.Contains(vm.scopes(), scope) })
}

func (m *model) vmsOn(node string) []*modelSession {
	return append(m.on(node), m.warmIn("node "+node)...)
}

func (m *model) warmVM(id string) *modelSession {
	if at := slices.IndexFunc(m.warm, func(vm *modelSession) bool { return vm.id == id }); at >= 0 {
		return m.warm[at]
	}
	return nil
}

func (m *model) dropWarm(vms ...*modelSession) {
	m.warm = slices.DeleteFunc(m.warm, func(vm *modelSession) bool { return slices.Contains(vms, vm) })
}

func (m *model) retire(cause string, vms ...*modelSession) {
	for _, vm := range vms {
		if vm != nil && !vm.revoked {
			vm.revoked = true
			m.seen["retired by a "+cause]++
		}
	}
}

func (m *model) retireOutdated() {
	kept := map[string]uint32{}
	for _, vm := range m.warm {
		pool := proto.CloneOf(m.pool(vm.spec.Pool))
		wanted := pool.GetWarm()
		if pool != nil {
			pool.Warm = vm.pool.Warm
		}
		switch {
		case vm.revoked:
		case !proto.Equal(pool, vm.pool):
			m.retire("change", vm)
		case kept[vm.spec.Pool] == wanted:
			m.retire("count", vm)
		default:
			kept[vm.spec.Pool]++
		}
	}
}

// applyPlan learns from the state which wakes and warm VMs were accepted, so a plan that has any ends its batch.
func (m *model) applyPlan(plan *wire.PlaceSessions, result state.Result, after *state.State) {
	for _, planned := range plan.Wakes {
		s := m.live[planned.Session]
		if actual, _ := after.Session(planned.Session); s != nil && s.parked() && !actual.Parked() {
			m.wake(s, planned.Placement)
		} else if m.seen["wake refused"]++; s != nil && s.waking() && len(m.holdsOver(s)) > 0 {
			m.seen["wake refused under a hold"]++
		}
	}
	m.place(plan, result.Sessions)
	for _, planned := range plan.Sessions {
		if planned.Placement.GetWarmVm() != "" && !slices.Contains(result.Sessions, planned.Session) {
			m.seen["claim refused"]++
		}
	}
	for _, id := range plan.Retire {
		m.retire("plan", m.warmVM(id))
	}
	for _, planned := range plan.Warm {
		if m.warmVM(planned.Id) == nil && slices.ContainsFunc(after.WarmVMs(), func(vm *state.WarmVM) bool { return vm.ID == planned.Id }) {
			m.placeWarm(planned)
		} else {
			m.seen["warm refused"]++
		}
	}
}

func (m *model) wake(s *modelSession, place *wire.Placement) {
	m.require(s.waking() && len(m.holdsOver(s)) == 0, "P4: %+v was given cores unasked, or while %v held", s, m.holdsOver(s))
	m.require(place.Node == s.place.Node && len(place.Cpus) > 0, "session %s of node %s was woken at %v", s.id, s.place.Node, place)
	before := m.usage(s.tenant()).cores
	s.moveTo(place.Cpus)
	s.asked, s.wakes = false, s.wakes+1
	m.checkNode(place.Node)
	cores, limit := m.usage(s.tenant()).cores, m.quota(s.tenant()).Cores
	m.require(limit == nil || cores <= max(int(*limit), before), "waking %s took its tenant to %d cores", s.id, cores)
	if m.seen["woken"]++; s.stopped {
		m.seen["woken to stop"]++
	}
}

func (m *model) placeWarm(planned *wire.PlacedWarmVM) {
	vm := &modelSession{id: planned.Id, warm: true, spec: &pb.SessionSpec{Pool: planned.Pool}, pool: m.pool(planned.Pool), place: planned.Placement}
	m.warm = append(m.warm, vm)
	wanted := slices.DeleteFunc(m.warmIn("pool "+planned.Pool), func(vm *modelSession) bool { return vm.revoked })
	m.require(len(wanted) <= int(vm.pool.GetWarm()) && m.live[vm.id] == nil && vm.place.WarmVm == "", "warm VM %v is one too many, or is not new", planned)
	m.admit(vm)
	m.seen["warm placed"]++
}

// claim takes a warm VM away, so that a second claim fails.
func (m *model) claim(s *modelSession) {
	vm := m.warmVM(s.place.WarmVm)
	m.require(vm != nil && vm.parked() && !vm.revoked, "session %s claimed %+v, which is not a ready warm VM", s.id, vm)
	place := proto.CloneOf(s.place)
	place.Cpus, place.WarmVm = nil, ""
	m.require(vm.spec.Pool == s.spec.Pool && proto.Equal(place, vm.place), "session %s of %s claimed %+v at %v", s.id, s.spec.Pool, vm, s.place)
	m.dropWarm(vm)
	m.seen["warm claimed"]++
}

func (m *model) reportWarm(node string, status *wire.SessionStatus) {
	switch vm := m.warmVM(status.GetSession()); {
	case vm == nil || vm.place.Node != node:
	case status.Outcome != nil:
		m.dropWarm(vm)
	case status.Parked != nil:
		vm.moveTo(nil)
	}
}

func (m *model) reportParked(s *modelSession, word *wire.Parked) {
	switch {
	case word == nil || s.lost || !s.started || s.pool.ParkAfter == nil:
	case word.Wakes != s.wakes:
		m.seen["stale park"]++
	default:
		s.moveTo(nil)
		s.asked = s.asked || word.Wake
		m.seen["parked"]++
	}
}

func (m *model) compareIdle(s *state.State) {
	var got, want []string
	for _, vm := range s.WarmVMs() {
		got = append(got, fmt.Sprint(vm.ID, vm.Retired, vm.Placement.CPUs))
	}
	lacking := map[string]int{}
	for _, pool := range m.fleet.GetPools() {
		if pool.Warm > 0 {
			lacking[pool.Tenant+"/"+pool.Name] = int(pool.Warm)
		}
	}
	for _, vm := range m.warm {
		if want = append(want, fmt.Sprint(vm.id, vm.revoked, vm.place.Cpus)); !vm.revoked {
			lacking[vm.spec.Pool]--
		}
	}
	m.require(slices.Equal(got, want), "the warm VMs are %v, want %v", got, want)
	for pool, missing := range s.WarmPools() {
		m.require(missing == lacking[pool.Name], "pool %s lacks %d warm VMs, want %d", pool.Name, missing, lacking[pool.Name])
	}

	waking := map[string]bool{}
	for _, session := range s.Waking() {
		waking[session.ID] = true
	}
	for id, session := range m.live {
		m.require(waking[id] == (session.waking() && len(m.holdsOver(session)) == 0), "that %+v may wake is %t", session, waking[id])
		delete(waking, id)
	}
	m.require(len(waking) == 0, "%v have ended, and may wake", waking)
}

func (g *generator) letIdle(pool *pb.Pool) {
	if pool.Warm = pick[uint32](g, 0, 1, 2); pool.CpuIsolation == "core" && !g.oneIn(4) {
		pool.ParkAfter = durationpb.New(time.Minute)
	}
}

// idleness is what the nodes say of their VMs, often with a stop in between, and then a plan.
func (g *generator) idleness() (commands []*wire.Command) {
	g.store.Read(func(s *state.State) {
		for _, node := range s.Nodes() {
			told := &follower{}
			told.catchUp(s, node)
			var statuses []*wire.SessionStatus
			for _, id := range slices.Sorted(maps.Keys(told.assignments)) {
				statuses = append(statuses, g.word(told.assignments[id]))
			}
			if len(statuses) > 0 {
				commands = append(commands, report(pick(g, node.Name, node.Name, node.Name, pick(g, nodeNames...)), statuses...))
			}
		}
		if compiled, revision := s.Fleet(); g.oneIn(3) {
			recounted := proto.CloneOf(compiled.Spec)
			for _, pool := range recounted.Pools {
				pool.Warm = g.between(0, 2)
			}
			commands = append(commands, &wire.Command{Kind: &wire.Command_SetFleet{SetFleet: &wire.SetFleet{Fleet: recounted, BaseRevision: revision}}})
		}
	})
	if g.oneIn(5) {
		commands = append(commands, pick(g, stop(g.session().GetId(), time.Minute), g.asked(pause("session "+g.session().GetId()))))
	}
	return slices.Concat(commands, g.ramp(), g.aimAtWarm(), []*wire.Command{g.placements()})
}

// ramp advances the gradual resumes, or now and then begins one.
func (g *generator) ramp() []*wire.Command {
	if steps := g.steps(1); len(steps) > 0 || !g.oneIn(20) {
		return steps
	}
	stop, lift := g.asked(pause("fleet")), resume("fleet")
	if g.asked(lift) != lift {
		return nil
	}
	lift.GetLiftHolds().Rate = 1
	return []*wire.Command{stop, lift}
}

// aimAtWarm brings a warm VM a session to claim it, a hold, or its end.
func (g *generator) aimAtWarm() []*wire.Command {
	var vms []*state.WarmVM
	g.store.Read(func(s *state.State) {
		vms = slices.DeleteFunc(s.WarmVMs(), func(vm *state.WarmVM) bool { return vm.Retired })
	})
	if len(vms) == 0 {
		return nil
	}
	vm := pick(g, vms...)
	switch g.below(16) {
	case 0:
		return []*wire.Command{g.asked(revoke("pool " + vm.Pool.Name)), g.asked(resume("pool " + vm.Pool.Name))}
	case 1:
		return []*wire.Command{lose(vm.Placement.Node, vm.Placement.Node)}
	case 2, 3:
		return []*wire.Command{g.asked(pause("pool " + vm.Pool.Name))}
	case 4, 5:
		return g.recovery()
	}
	g.ids++
	return []*wire.Command{create("", vm.Pool.Name, fmt.Sprint("s", g.ids))}
}

// word is mostly true, and otherwise late, early or about a session that cannot park.
func (g *generator) word(assignment *wire.Assignment) *wire.SessionStatus {
	id := assignment.Session
	if assignment.Warm && (assignment.Termination != nil && g.oneIn(2) || g.oneIn(12)) {
		return &wire.SessionStatus{Session: id, Outcome: &wire.Outcome{Failure: "it is gone"}}
	}
	if g.oneIn(5) {
		return nil
	}
	wakes := assignment.Wakes
	return &wire.SessionStatus{
		Session: id, Started: !g.oneIn(6), Isolation: api.IsolationKVM,
		Parked: &wire.Parked{Wakes: pick(g, wakes, wakes, wakes, wakes-1, wakes+1), Wake: g.oneIn(2)},
	}
}

// draft asks the real planner. If it is careless it wakes whatever is parked, fills pools too far and heeds no hold.
func (g *generator) draft(careless bool) *wire.Command {
	var plan queue.Plan
	g.store.Exclusive(func(s *state.State) {
		var waiting []queue.Entry
		idle := queue.Idle{GiveWay: true}
		for session := range s.Sessions(0) {
			switch {
			case session.Pending() && (careless || !s.Held(session)):
				waiting = append(waiting, queue.Entry{Seq: session.Sequence, Request: s.Request(session)})
			case session.Parked() && (careless || s.MayWake(session)):
				idle.Wakes = append(idle.Wakes, queue.Wake{Request: session.Pool.Request(session.ID, session.Spec), Node: session.Placement.Node})
			}
		}
		for pool, missing := range s.WarmPools() {
			if request, err := s.WarmRequest(pool, ""); err == nil || careless {
				idle.Shortfalls = append(idle.Shortfalls, queue.Shortfall{Request: request, Missing: missing + g.below(4)/3, Boots: func(string) int { return 1 }})
			}
		}
		plan = queue.NewPlanner().Gather(slices.Values(waiting)).Plan(s.Placer(), nil, 100, idle)
		g.spoil(&plan, s.WarmVMs())
	})
	return dispatch.Command(plan, func() string {
		g.ids++
		return fmt.Sprint("w", g.ids)
	})
}

func (g *generator) spoil(plan *queue.Plan, vms []*state.WarmVM) {
	misplace := func(where *placement.Placement) {
		switch g.below(16) {
		case 0:
			where.Node = pick(g, nodeNames...)
		case 1:
			where.CPUs = pick(g, nil, []int{0}, []int{0, 2})
		}
	}
	for i := range plan.Wakes {
		misplace(&plan.Wakes[i].Placement)
	}
	for i := range plan.Warm {
		misplace(&plan.Warm[i].Placement)
	}
	for i := 0; i < len(plan.Sessions) && len(vms) > 0; i++ {
		if vm, where := pick(g, vms...), &plan.Sessions[i].Placement; vm.Placement.Node == where.Node && g.oneIn(4) {
			where.WarmVM, where.Memory = vm.ID, vm.Placement.Memory
		}
	}
}

// endsBatch is true of a command of which only the state says how much was accepted.
func endsBatch(command *wire.Command) bool {
	plan := command.GetPlaceSessions()
	return command.GetRegisterNode() != nil || len(plan.GetWakes())+len(plan.GetWarm()) > 0
}
