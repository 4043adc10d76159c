package placement_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/bulkhead-fleet/bulkhead/placement"
)

// claimant is a session that a warm VM was booted for.
func (s placed) claimant() placement.Request {
	s.Warm, s.Node = false, ""
	return s.Request
}

func (m *model) mayClaim(r placement.Request, vm placed) bool {
	return vm.Warm && vm.parked() && !m.retired[vm.Session] && !r.Warm && vm.Pool == r.Pool && vm.VCPUs == r.VCPUs && vm.MemoryMiB == r.MemoryMiB
}

// warmFor returns the first by id of the node's warm VMs that r may claim.
func (m *model) warmFor(r placement.Request, node string) (first placed, ok bool) {
	for _, vm := range m.sessions {
		if vm.at.Node == node && m.mayClaim(r, vm) && (!ok || vm.Session < first.Session) {
			first, ok = vm, true
		}
	}
	return first, ok
}

func (m *model) checkClaim(s placed) error {
	for _, vm := range m.on(s.at.Node) {
		if vm.Session == s.at.WarmVM && m.mayClaim(s.Request, vm) && slices.Equal(vm.at.Memory, s.at.Memory) {
			return nil
		}
	}
	return fmt.Errorf("claim: %s is not there to be claimed, with that memory", s.at.WarmVM)
}

// checkTurns is the bound on sessions that park. A warm VM is judged as its session would be.
func (m *model) checkTurns(s placed) error {
	s.Warm = false
	n, after, parking := m.nodes[s.at.Node], m.with(s), 0
	for _, other := range after.on(n.Name) {
		if other.Parks && !other.Warm {
			parking++
		}
	}
	shared := func(m *model) int {
		return len(coresIn(n, ^m.held(n, func(s placed) bool { return !s.Parks && !s.Warm })))
	}
	perCore := n.ParkedPerCore
	if perCore == 0 {
		perCore = 16
	}
	if parking > max(shared(after), 1)*perCore && (s.Parks || shared(after) < shared(m)) {
		return fmt.Errorf("bound: %d sessions that park on %d cores", parking, shared(after))
	}
	return nil
}

// checkWake judges a parked session's return to s.at.CPUs.
func (m *model) checkWake(s placed) error {
	if err := m.checkCores(s); err != nil {
		return err
	}
	cores := m.with(s).usage(s.Tenant).Cores
	if q, limited := m.quotas[s.Tenant]; limited && q.Cores != -1 && cores > q.Cores && cores > m.usage(s.Tenant).Cores {
		return errors.New("quota: too many cores")
	}
	return nil
}

// any draws a session or warm VM, and prefers one that passes.
func (w *world) any(t *rapid.T, passes func(placed) bool) (placed, bool) {
	among := slices.DeleteFunc(slices.Clone(w.sessions), func(s placed) bool { return !passes(s) })
	if len(among) == 0 || between(t, "any at all", 0, 9) == 5 {
		among = w.sessions
	}
	if len(among) == 0 {
		return placed{}, false
	}
	return oneOf(t, "session", among...), true
}

func (s placed) mayPark() bool { return !s.parked() && (s.Parks || s.Warm) }
func (s placed) mayWake() bool { return s.parked() && !s.Warm }

func (w *world) idle(t *rapid.T) {
	switch oneOf(t, "idle step", "park", "wake", "park", "park", "retire") {
	case "park":
		if s, ok := w.any(t, placed.mayPark); ok {
			if same(t, "parked", w.cluster.Park(s.Session), s.mayPark()); s.mayPark() {
				s.at.CPUs, s.at.WarmVM = nil, ""
				w.model = *w.with(s)
				w.seen["parked"]++
			}
		}
	case "wake":
		w.wake(t, w.cluster.Wake, "woken")
	case "retire":
		if s, ok := w.any(t, func(s placed) bool { return s.Warm }); ok {
			if w.cluster.Retire(s.Session); s.Warm {
				w.retired[s.Session] = true
				w.seen["retired"]++
			}
		}
	}
}

// wake compares PlaceWake with brute force.
func (w *world) wake(t *rapid.T, record func(string, []int) error, event string) {
	s, ok := w.any(t, placed.mayWake)
	if !ok {
		return
	}
	cpus, rule := w.cluster.PlaceWake(s.Session)
	same(t, "that it can wake", rule == "", s.mayWake() && w.seats(s, ^cpuMask(0), func(s placed) bool { return w.checkWake(s) == nil }))
	if rule == "" {
		s.at.CPUs = cpus
		must(t, w.checkWake(s))
		must(t, record(s.Session, cpus))
		w.model = *w.with(s)
		w.seen[event]++
	} else if s.mayWake() {
		w.seen["wake refused"]++
	}
}

// try makes some changes in a trial, and in the model.
func (w *world) try(t *rapid.T, trial *placement.Trial) {
	w.wake(t, trial.Wake, "woken in a trial")
	for range 3 {
		r := w.request(t)
		if p, ok := w.cluster.Place(r, nil); ok {
			must(t, w.check(placed{r, p}))
			must(t, trial.Assign(r, p))
			if w.model = *w.with(placed{r, p}); p.WarmVM != "" {
				w.seen["claimed in a trial"]++
			}
		}
	}
}

func TestWakeRefusesExactlyTheCorruptCores(t *testing.T) {
	explore(t, func(t *rapid.T, w *world) {
		s, ok := w.any(t, placed.mayWake)
		if !ok {
			return
		}
		woken := s
		woken.at.CPUs = oneOf(t, "cores", append(unions(offeredCores(w.nodes[s.at.Node])), 0, 1, 1<<9)...).list()
		sound := s.mayWake() && w.checkWake(woken) == nil
		if same(t, "that it is woken", w.cluster.Wake(s.Session, woken.at.CPUs) == nil, sound); sound {
			w.model = *w.with(woken)
		}
		w.seen[fmt.Sprint("sound: ", sound)]++
		w.checkAccounts(t)
	}, "sound: true", "sound: false")
}

// hasRoomFor reports whether a warm VM could stand beside what the model has.
func (m *model) hasRoomFor(vm placed) bool {
	free, total := m.freeMiB(m.nodes[vm.at.Node])
	for _, share := range vm.at.Memory {
		if total -= share.MiB; share.MiB > free[share.NUMA] || total < 0 {
			return false
		}
	}
	if q, limited := m.quotas[vm.Tenant]; limited && q.MemoryMiB != -1 && m.with(vm).usage(vm.Tenant).MemoryMiB > q.MemoryMiB {
		return false
	}
	return vm.parked() || m.checkWake(vm) == nil
}

func TestDisplaceNamesExactlyTheWarmVMsInTheWay(t *testing.T) {
	explore(t, func(t *rapid.T, w *world) {
		witness := w.request(t)
		before, actual := w.answers(w.cluster, witness), w.model
		var vms []placed
		for _, vm := range actual.sessions {
			if vm.Warm && (!w.retired[vm.Session] || !w.paused[vm.at.Node]) {
				vms, w.model = append(vms, vm), *w.without(vm.Session)
			}
		}
		bare := w.sessions
		displaced := w.cluster.Displace(w.exclude, func(trial *placement.Trial) {
			r := w.request(t)
			p, _ := w.cluster.Place(r, nil)
			same(t, "node without warm VMs", p.Node, w.choose(r, func(n placement.Node) bool { return w.fits(r, n) }))
			w.try(t, trial)
		})
		if changed := !slices.EqualFunc(bare, w.sessions, func(a, b placed) bool { return a.Session == b.Session && a.parked() == b.parked() }); changed {
			w.checkDisplaced(t, vms, displaced)
		} else {
			same(t, "displaced by nothing", len(displaced), 0)
		}
		w.model = actual
		same(t, "afterwards", w.answers(w.cluster, witness), before)
		w.checkAccounts(t)
	}, "displaced", "spared")
}

// checkDisplaced demands that those which are spared fit together, and that no other would.
func (w *world) checkDisplaced(t *rapid.T, vms []placed, displaced []string) {
	var gone []placed
	for _, vm := range vms {
		switch {
		case w.retired[vm.Session]:
		case slices.Contains(displaced, vm.Session):
			gone = append(gone, vm)
		default:
			same(t, "that there is room for "+vm.Session, w.hasRoomFor(vm), true)
			w.model = *w.with(vm)
			w.seen["spared"]++
		}
	}
	same(t, "how many are displaced", len(displaced), len(gone))
	for _, vm := range gone {
		same(t, "that there is room for "+vm.Session, w.hasRoomFor(vm), false)
		w.seen["displaced"]++
	}
}

// The state is locked meanwhile, so this is how long giving way can delay a stop.
func BenchmarkDisplaceAmong10000WarmVMs(b *testing.B) {
	c := placement.NewCluster()
	r := placement.Request{Session: "s", Tenant: "acme", Pool: "acme/cold", Sensitivity: placement.Internal, VCPUs: 1, MemoryMiB: 100}
	for i := range 10_000 {
		node := fmt.Sprint("n", i/10)
		if i%10 == 0 {
			must(b, c.SetNode(machine{cores: 32, smt: 2, caches: 1, numa: 1, mib: 1000}.node(node)))
		}
		vm := r
		vm.Session, vm.Pool, vm.Warm = fmt.Sprint("w", i), fmt.Sprint("acme/", i%10), true
		must(b, c.Restore(vm, placement.Placement{Node: node, Memory: []placement.Memory{{MiB: 100}}}))
	}
	for b.Loop() {
		displaced := c.Displace(nil, func(trial *placement.Trial) {
			p, _ := c.Place(r, nil)
			must(b, trial.Assign(r, p))
		})
		same(b, "displaced", len(displaced), 1)
	}
}
