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
}

func newWorld(t *rapid.T, nodes int) *world {
	w := &world{cluster: placement.NewCluster(), paused: map[string]bool{}}
	w.nodes, w.quotas = map[string]placement.Node{}, map[string]placement.Quota{}
	for range nodes {
		w.join(t)
	}
	return w
}

// explore runs probe at random points of random histories. Whatever the probe, every placement is
// checked against the promises and the cluster's accounts against the model's.
func explore(t *testing.T, probe func(*rapid.T, *world)) {
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld(t, between(t, "nodes", 1, 4))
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
	switch n := between(t, "step", 0, 19); {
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
	if len(w.sessions) > 0 && rapid.Bool().Draw(t, "relative") {
		s := oneOf(t, "of", w.sessions...)
		r.Tenant, r.Pool, r.Group, r.Sensitivity, r.Isolation, r.Overcommit = s.Tenant, s.Pool, s.Group, s.Sensitivity, s.Isolation, s.Overcommit
	}
	if between(t, "pinned", 0, 9) == 7 {
		r.Node = oneOf(t, "node", w.names...)
	}
	return r
}

func (w *world) create(t *rapid.T) {
	r := w.request(t)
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
		Sessions: 1, VCPUs: r.VCPUs, MemoryMiB: r.MemoryMiB, Cores: after.Cores - before.Cores, ClaimedNodes: after.ClaimedNodes - before.ClaimedNodes,
	})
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
	}
}

// answers returns everything that a cluster has to say about r.
func (w *world) answers(c *placement.Cluster, r placement.Request) []any {
	p, _ := c.Place(r, w.exclude)
	prospect, _ := c.Closest(r, w.exclude)
	all := []any{p, prospect, c.Explain(r, w.exclude), c.Usage(r.Tenant), c.CanJoin(r)}
	for _, name := range w.names {
		capacity, _ := c.Capacity(name)
		all = append(all, capacity)
	}
	return all
}

func TestPlaceKeepsThePromisesAndMatchesBruteForce(t *testing.T) {
	explore(t, func(t *rapid.T, w *world) {
		r := w.request(t)
		p, _ := w.cluster.Place(r, w.exclude)
		same(t, fmt.Sprintf("node for %+v", r), p.Node, w.choose(r, func(n placement.Node) bool { return !w.paused[n.Name] && w.fits(r, n) }))
	})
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
		if n := w.nodes[p.Node]; ok && w.cluster.Affords(r.Tenant, placement.Usage{Cores: len(n.CPUs)}) && w.fitsOneNUMANode(r, n) {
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
	switch how := between(t, "corruption", 0, 10); {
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
	case how == 9:
		r.Tenant, r.Pool = "bolt", "bolt/a"
	default:
		r.Sensitivity = placement.Public
	}
}

func TestTrialLeavesNoTrace(t *testing.T) {
	explore(t, func(t *rapid.T, w *world) {
		witness := w.request(t)
		before, actual := w.answers(w.cluster, witness), w.model
		w.cluster.Trial(func(trial *placement.Trial) {
			for range 3 {
				r := w.request(t)
				if p, ok := w.cluster.Place(r, nil); ok {
					must(t, w.check(placed{r, p}))
					must(t, trial.Assign(r, p))
					w.model = *w.with(placed{r, p})
				}
			}
			w.checkAccounts(t)
		})
		w.model = actual
		same(t, "after the trial", w.answers(w.cluster, witness), before)
	})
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
			must(t, restored.Restore(s.Request, s.at))
		}
		for range 3 {
			r := w.request(t)
			same(t, "answers", w.answers(restored, r), w.answers(w.cluster, r))
		}
	})
}
