package placement_test

import (
	"fmt"
	"maps"
	"reflect"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/bulkhead-fleet/bulkhead/placement"
)

// world drives a cluster and its model through the same history.
type world struct {
	model
	cluster *placement.Cluster
	paused  map[string]bool
	names   []string // of every node there has been
	created int
	seen    map[string]int // how often each interesting thing happened
	// parking means that most sessions park, and often do.
	parking bool
}

func newWorld(t *rapid.T, nodes int) *world {
	w := &world{cluster: placement.NewCluster(), paused: map[string]bool{}, seen: map[string]int{}}
	w.nodes, w.quotas, w.retired = map[string]placement.Node{}, map[string]placement.Quota{}, map[string]bool{}
	for range nodes {
		w.join(t)
	}
	return w
}

// explore runs probe at random points of random histories. Whatever the probe, every placement is
// checked against the promises and the cluster's accounts against the model's.
// Some history must reach each of the events.
func explore(t *testing.T, probe func(*rapid.T, *world), events ...string) {
	seen := map[string]int{}
	defer func() {
		for _, event := range events {
			if seen[event] == 0 && !t.Failed() {
				t.Errorf("no history reached %q, so the generator has become too tame", event)
			}
		}
		if len(events) > 0 {
			t.Log(seen)
		}
	}()
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld(t, between(t, "nodes", 1, 4))
		w.seen, w.parking = seen, rapid.Bool().Draw(t, "parking")
		for range 60 {
			w.step(t)
			w.checkAccounts(t)
			if between(t, "probe", 0, 1) == 0 {
				probe(t, w)
			}
		}
	})
}

func (w *world) step(t *rapid.T) {
	switch n := between(t, "step", 0, 23); {
	case n%8 == 1 || w.parking && n%2 == 1 && n != 7:
		w.idle(t)
	case n%4 == 3:
		w.stop(t)
	case n == 10:
		name := oneOf(t, "node", w.names...)
		w.paused[name] = !w.paused[name]
	case n == 12:
		w.changeQuota(t)
	case n == 14:
		w.resizeMemory(t)
	case n == 16:
		w.replaceNode(t)
	default:
		w.create(t)
	}
}

func (w *world) exclude(node string) placement.Rule {
	if w.paused[node] {
		return placement.RuleNodeHeld
	}
	return ""
}

func must(t rapid.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func same(t rapid.TB, what string, got, want any) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("%s:\n got %+v\nwant %+v", what, got, want)
	}
}

func (w *world) join(t *rapid.T) {
	n := drawNode(t, fmt.Sprint("n", len(w.names)), drawPartition(t))
	must(t, w.cluster.SetNode(n))
	w.nodes[n.Name], w.names = n, append(w.names, n.Name)
}

func (w *world) liveNode(t *rapid.T) placement.Node {
	return w.nodes[oneOf(t, "node", slices.Sorted(maps.Keys(w.nodes))...)]
}

func (w *world) replaceNode(t *rapid.T) {
	name := w.liveNode(t).Name
	w.cluster.RemoveNode(name)
	delete(w.nodes, name)
	w.sessions = slices.DeleteFunc(w.sessions, func(s placed) bool { return s.at.Node == name })
	w.join(t)
}

func (w *world) resizeMemory(t *rapid.T) {
	n := w.liveNode(t)
	n.Memory, n.OverheadMiB = drawMemory(t), between(t, "overhead", 0, 1)
	w.nodes[n.Name] = n
	if slices.ContainsFunc(w.on(n.Name), placed.parked) {
		w.seen["node changed under a parked session"]++
	}
	n.ClaimedBy = "" // a node's report does not know its claim
	must(t, w.cluster.SetNode(n))
}

func (w *world) changeQuota(t *rapid.T) {
	tenant := oneOf(t, "tenant", tenants...)
	if between(t, "delete", 0, 3) == 3 {
		delete(w.quotas, tenant)
		w.cluster.DeleteQuota(tenant)
		return
	}
	w.quotas[tenant] = drawQuota(t)
	w.cluster.SetQuota(tenant, w.quotas[tenant])
}

// request is often related to a running session, which chance alone would seldom arrange.
func (w *world) request(t *rapid.T) placement.Request {
	w.created++
	r := drawRequest(t, fmt.Sprint("s", w.created))
	if w.parking && between(t, "keeps its cores", 0, 3) != 3 {
		r.Isolation, r.Parks, r.VCPUs = placement.IsolateCore, true, min(r.VCPUs, 3)
	}
	if len(w.sessions) > 0 && rapid.Bool().Draw(t, "relative") {
		s := oneOf(t, "of", w.sessions...)
		r.Tenant, r.Pool, r.Group, r.Sensitivity, r.Isolation, r.Overcommit = s.Tenant, s.Pool, s.Group, s.Sensitivity, s.Isolation, s.Overcommit
		if r.Parks = s.Parks; s.Warm {
			r.VCPUs, r.MemoryMiB = s.VCPUs, s.MemoryMiB
		}
	}
	if between(t, "pinned", 0, 9) == 7 {
		r.Node = oneOf(t, "node", w.names...)
	}
	return r
}

func (w *world) create(t *rapid.T) {
	r := w.request(t)
	if between(t, "warm", 0, 3) == 1 {
		r.Warm, r.Group = true, ""
	}
	p, ok := w.cluster.Place(r, w.exclude)
	if !ok {
		return
	}
	if w.paused[p.Node] {
		t.Fatalf("placed on held node %s", p.Node)
	}
	must(t, w.check(placed{r, p}))
	cost, before := w.cluster.Cost(r, p), w.usage(r.Tenant)
	must(t, w.cluster.Assign(r, p))
	w.model = *w.with(placed{r, p})
	after := w.usage(r.Tenant)
	same(t, "cost", cost, placement.Usage{
		Sessions: after.Sessions - before.Sessions, VCPUs: after.VCPUs - before.VCPUs, MemoryMiB: after.MemoryMiB - before.MemoryMiB,
		Cores: after.Cores - before.Cores, ClaimedNodes: after.ClaimedNodes - before.ClaimedNodes,
	})
	if p.WarmVM != "" {
		w.seen["claimed"]++
	}
}

func (w *world) stop(t *rapid.T) {
	id := fmt.Sprint("s", between(t, "ended or never placed", 0, w.created))
	if len(w.sessions) > 0 && between(t, "live", 0, 3) < 3 {
		id = oneOf(t, "session", w.sessions...).Session
	}
	w.cluster.Release(id)
	w.sessions = slices.DeleteFunc(w.sessions, func(s placed) bool { return s.Session == id })
}

func (w *world) checkAccounts(t *rapid.T) {
	for _, tenant := range tenants {
		same(t, "usage of "+tenant, w.cluster.Usage(tenant), w.usage(tenant))
	}
	for _, name := range w.names {
		var want placement.Capacity
		n, exists := w.nodes[name]
		if exists {
			want = placement.Capacity{Cores: len(offeredCores(n)), FreeCores: len(coresIn(n, ^w.held(n, anyone))), Sessions: len(w.on(name)), ClaimedBy: n.ClaimedBy}
			_, want.MemoryMiB = (&model{}).freeMiB(n)
			_, want.FreeMemoryMiB = w.freeMiB(n)
		}
		got, ok := w.cluster.Capacity(name)
		same(t, "capacity of "+name, []any{got, ok}, []any{want, exists})
		held := 0
		for _, cores := range w.cluster.CoresByPool(name) {
			held += int(cores)
		}
		same(t, "the pools' cores on "+name, held, want.Cores-want.FreeCores)
	}
}

// answers returns everything that a cluster has to say about r.
func (w *world) answers(c *placement.Cluster, r placement.Request) []any {
	p, _ := c.Place(r, w.exclude)
	prospect, _ := c.Closest(r, w.exclude)
	all := []any{p, prospect, c.Explain(r, w.exclude), c.Usage(r.Tenant), c.CanJoin(r), c.WarmFor(r)}
	for _, s := range w.sessions {
		cpus, rule := c.PlaceWake(s.Session)
		all = append(all, cpus, rule, c.WarmFor(s.claimant()))
	}
	for _, name := range w.names {
		capacity, _ := c.Capacity(name)
		all = append(all, capacity)
	}
	return all
}

func TestPlaceKeepsThePromisesAndMatchesBruteForce(t *testing.T) {
	explore(t, func(t *rapid.T, w *world) {
		r := w.request(t)
		w.wake(t, w.cluster.Wake, "woken")
		p, _ := w.cluster.Place(r, w.exclude)
		same(t, fmt.Sprintf("node for %+v", r), p.Node, w.choose(r, func(n placement.Node) bool { return !w.paused[n.Name] && w.fits(r, n) }))
		if slices.ContainsFunc(w.cluster.Explain(r, nil).Obstacles, func(o placement.Obstacle) bool { return o.Rule == placement.RuleParked }) {
			w.seen["bound reached"]++
		}
	}, "parked", "woken", "wake refused", "claimed", "retired", "bound reached", "node changed under a parked session")
}

// Brute force limits the fleet to a few nodes, and their index to a few levels.
func TestIndexMatchesAScanOfALargerFleet(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld(t, 40)
		for step := range 120 {
			if w.step(t); step%4 != 0 {
				continue
			}
			r := w.request(t)
			r.Node = ""
			p, _ := w.cluster.Place(r, w.exclude)
			same(t, "node", p.Node, w.choose(r, func(n placement.Node) bool {
				there := r
				there.Node = n.Name
				_, ok := w.cluster.Place(there, w.exclude)
				return ok
			}))
		}
	})
}

func TestPlaceStaysOnOneNUMANodeWhenItCan(t *testing.T) {
	explore(t, func(t *rapid.T, w *world) {
		r := w.request(t)
		r.Group = "" // relatives' cores come before locality
		p, ok := w.cluster.Place(r, w.exclude)
		if n := w.nodes[p.Node]; ok && p.WarmVM == "" && w.cluster.Affords(r.Tenant, placement.Usage{Cores: len(n.CPUs)}) && w.fitsOneNUMANode(r, n) {
			if len(p.Memory) != 1 || maskOf(p.CPUs)&^cpusOn(n, p.Memory[0].NUMA) != 0 {
				t.Fatalf("%+v spans NUMA nodes", p)
			}
		}
	})
}

func TestExplainAgreesWithPlace(t *testing.T) {
	explore(t, func(t *rapid.T, w *world) {
		r := w.request(t)
		_, fits := w.cluster.Place(r, w.exclude)
		x := w.cluster.Explain(r, w.exclude)
		refused, overQuota := 0, false
		for _, o := range x.Obstacles {
			refused, overQuota = refused+o.Nodes, overQuota || o.Nodes == 0
		}
		if x.Fits != fits || x.Nodes != len(w.nodes) || refused > x.Nodes || fits != (refused < x.Nodes && !overQuota) {
			t.Fatalf("fits is %v, but the explanation is %+v", fits, x)
		}
	})
}

func TestClosestFindsANodeExactlyIfWaitingHelps(t *testing.T) {
	explore(t, func(t *rapid.T, w *world) {
		r, drained := w.request(t), &model{nodes: w.nodes, quotas: w.quotas}
		helps := func(n placement.Node) bool { return !w.paused[n.Name] && drained.fits(r, n) }
		prospect, ok := w.cluster.Closest(r, w.exclude)
		same(t, "found", ok, drained.choose(r, helps) != "")
		if !ok {
			return
		}
		// The cost is both enough and needed.
		quota := placement.Quota(prospect.Cost)
		quota.ClaimedNodes, drained.quotas = placement.Unlimited, map[string]placement.Quota{}
		drained.quotas[r.Tenant] = quota
		same(t, "fits within its cost", helps(w.nodes[prospect.Node]), true)
		quota.Cores--
		drained.quotas[r.Tenant] = quota
		same(t, "fits with a core less", helps(w.nodes[prospect.Node]), false)
	})
}

func TestAssignRefusesExactlyTheCorruptPlacements(t *testing.T) {
	explore(t, func(t *rapid.T, w *world) {
		r := w.request(t)
		p, ok := w.cluster.Place(r, nil)
		if !ok {
			n := w.liveNode(t)
			p = placement.Placement{Node: n.Name, CPUs: []int{0}, Memory: []placement.Memory{{MiB: r.MemoryMiB + n.OverheadMiB}}}
		}
		corrupt(t, w, &r, &p, !ok)
		before := w.answers(w.cluster, r)
		want, got := w.check(placed{r, p}), w.cluster.Assign(r, p)
		if (got == nil) != (want == nil) {
			t.Fatalf("%+v at %+v: Assign says %v, the model %v", r, p, got, want)
		}
		if got == nil {
			w.model = *w.with(placed{r, p})
		} else {
			same(t, "after a refusal", w.answers(w.cluster, r), before)
		}
	})
}

func corrupt(t *rapid.T, w *world, r *placement.Request, p *placement.Placement, otherCores bool) {
	switch how := between(t, "corruption", 0, 12); {
	case how < 2 || otherCores:
		if cores := offeredCores(w.nodes[p.Node]); len(cores) > 0 {
			p.CPUs = oneOf(t, "cores", unions(cores)...).list()
		}
	case how == 2:
		p.CPUs = p.CPUs[1:]
	case how == 3:
		p.CPUs = append(p.CPUs, between(t, "cpu", 0, 31))
	case how == 4:
		p.Node = oneOf(t, "node", w.names...)
	case how == 5:
		p.Memory[0].MiB += oneOf(t, "mib", -1, 1, -100)
	case how == 6:
		p.Memory[0].NUMA = between(t, "numa", 0, 4)
	case how == 7:
		r.VCPUs++
	case how == 8:
		r.Isolation = oneOf(t, "isolation", placement.IsolateCore, placement.IsolateCache, placement.IsolateNode)
		r.Parks = r.Parks && r.Isolation == placement.IsolateCore
	case how == 9:
		r.Tenant, r.Pool = "bolt", "bolt/a"
	case how == 10 && len(w.sessions) > 0:
		other := oneOf(t, "claims", w.sessions...)
		p.WarmVM, p.Memory = other.Session, other.at.Memory
	case how == 11:
		p.CPUs = nil
	default:
		r.Sensitivity = placement.Public
	}
}

func TestTrialLeavesNoTrace(t *testing.T) {
	explore(t, func(t *rapid.T, w *world) {
		witness := w.request(t)
		before, actual := w.answers(w.cluster, witness), w.model
		w.cluster.Trial(func(trial *placement.Trial) {
			w.try(t, trial)
			w.checkAccounts(t)
		})
		w.model = actual
		same(t, "after the trial", w.answers(w.cluster, witness), before)
		w.checkAccounts(t)
	}, "claimed in a trial", "woken in a trial")
}

func TestRestoreInAnyOrderEqualsHistory(t *testing.T) {
	explore(t, func(t *rapid.T, w *world) {
		restored := placement.NewCluster()
		for _, name := range rapid.Permutation(slices.Sorted(maps.Keys(w.nodes))).Draw(t, "nodes") {
			must(t, restored.SetNode(w.nodes[name]))
		}
		for tenant, q := range w.quotas {
			restored.SetQuota(tenant, q)
		}
		for _, s := range rapid.Permutation(w.sessions).Draw(t, "sessions") {
			if must(t, restored.Restore(s.Request, s.at)); w.retired[s.Session] {
				restored.Retire(s.Session)
			}
		}
		for range 3 {
			r := w.request(t)
			same(t, "answers", w.answers(restored, r), w.answers(w.cluster, r))
		}
	})
}
