package queue

import (
	"math"
	"slices"
	"strconv"

	"github.com/bulkhead-fleet/bulkhead/placement"
)

const (
	// maxDisplacing is for how many waiting sessions one pass has warm VMs give way.
	maxDisplacing = 64
	// ruleNoBoot keeps a new warm VM off a node. No explanation shows it.
	ruleNoBoot placement.Rule = "no_boot"
)

// Shortfall is a pool that lacks warm VMs.
type Shortfall struct {
	Request placement.Request
	Missing int
	// Boots says how many more warm VMs a node may boot at once, or zero if it is to boot none for this pool.
	Boots func(node string) int
}

// WarmDecision places one new warm VM.
type WarmDecision struct {
	Pool      string
	Placement placement.Placement
}

// giveWay retires the warm VMs whose room a waiting session could use. The session is placed by a later
// pass, once they are gone, and until then no new warm VM may take that room.
func (p *pass) giveWay(unwoken []Wake) {
	clear(p.forSessions.nodes)
	clear(p.forSessions.tenants)
	if len(unwoken) == 0 && !slices.ContainsFunc(p.backlogs, (*backlog).waits) {
		return
	}
	displaced := p.cluster.Displace(p.exclude, func(trial *placement.Trial) {
		p.tryWakes(trial, unwoken)
		fitted := p.tryWaiting(trial)
		// A reservation gets a node only once the quota has room for it, so warm VMs must make that first.
		for _, r := range p.reservations.granted {
			if !fitted[r.Request.Session] {
				trial.Keep(r.Request.Tenant, r.cost.MemoryMiB)
			}
		}
	})
	for _, vm := range displaced {
		if !p.full() {
			p.retire(vm)
		}
	}
}

func (p *pass) tryWakes(trial *placement.Trial, wakes []Wake) {
	ahead := newWakeLine()
	for _, w := range wakes {
		if where, rule := ahead.place(p.cluster, w); rule != "" || trial.Wake(w.Request.Session, where.CPUs) != nil {
			ahead.add(p.cluster, w, rule)
		}
	}
}

func (p *pass) tryWaiting(trial *placement.Trial) (fitted map[string]bool) {
	fitted, refused := map[string]bool{}, map[placement.Request]bool{}
	for _, b := range p.backlogs {
		b.next = 0
		for e, ok := b.advance(); ok && len(fitted) < maxDisplacing; e, ok = b.advance() {
			kind := p.kind(e.Request)
			if refused[kind] && p.reservations.of(&e) == nil {
				b.skipAlike(p.reservations.byTenant[b.tenant])
				continue
			}
			where, fits := p.Place(p.cluster, e, p.exclude)
			if !fits || trial.Assign(e.Request, where) != nil {
				refused[kind] = true
				continue
			}
			p.forSessions.nodes[where.Node], p.forSessions.tenants[b.tenant] = true, true
			fitted[e.Request.Session] = true
		}
	}
	return fitted
}

// moveStranded retires a warm VM that a session had to pass over for want of cores on its node, so that
// the next is booted where there are some.
func (p *pass) moveStranded(e *Entry, where placement.Placement) {
	if where.WarmVM == "" && e.Request.Node == "" && e.Request.Group == "" {
		if vm := p.cluster.WarmFor(e.Request); vm != "" {
			p.retire(vm)
		}
	}
}

func (p *pass) retire(vm string) {
	if !slices.Contains(p.plan.Retire, vm) {
		p.plan.Retire = append(p.plan.Retire, vm)
	}
}

// refill gives what is left to the pools in turn.
func (p *pass) refill(trial *placement.Trial, shortfalls []Shortfall) {
	booting := map[string]int{}
	for turns := slices.Clone(shortfalls); len(turns) > 0 && !p.full(); turns = turns[1:] {
		pool := turns[0]
		if pool.Missing <= 0 || p.forSessions.tenants[pool.Request.Tenant] {
			continue
		}
		youngest := Entry{Seq: math.MaxUint64, Request: pool.Request}
		youngest.Request.Session = "planned " + strconv.Itoa(len(p.plan.Warm))
		where, ok := p.Place(p.cluster, youngest, alsoExcluding(p.exclude, func(node string) placement.Rule {
			if p.forSessions.nodes[node] || booting[node] >= pool.Boots(node) {
				return ruleNoBoot
			}
			return ""
		}))
		if ok && trial.Assign(youngest.Request, where) == nil {
			p.plan.Warm = append(p.plan.Warm, WarmDecision{pool.Request.Pool, where})
			booting[where.Node]++
			pool.Missing--
			turns = append(turns, pool)
		}
	}
}
