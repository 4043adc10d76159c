// Package queue decides which waiting sessions are placed next.
//
// Tenants take turns, the least recently served first, and each offers its sessions oldest first. A
// session that does not fit is passed over, so that it idles nothing, but not for ever: once it has
// been overtaken maxOvertakes times it gets a reservation, which keeps a node and its share of the
// tenant's quota for it.
//
// Parked sessions that want to wake come before all of them, and warm VMs after.
//
// The package does no I/O and reads no clock. The caller owns the queue itself, and bounds it.
package queue

import (
	"iter"
	"maps"
	"slices"

	"github.com/bulkhead-fleet/bulkhead/placement"
)

const (
	// maxOvertakes is how many sessions may pass the one at the head of a lane.
	maxOvertakes = 8
	// turnMemory is for how many decisions a tenant with nothing waiting keeps its place in the turns.
	turnMemory = 1 << 16
)

// Entry is a waiting session.
type Entry struct {
	// Seq is the order of arrival.
	Seq     uint64
	Request placement.Request
}

// Decision places one session.
type Decision struct {
	Session   string
	Placement placement.Placement
}

// Idle is what a plan has to know of parked sessions and warm VMs.
type Idle struct {
	// Wakes are oldest first.
	Wakes      []Wake
	Shortfalls []Shortfall
	// GiveWay looks for warm VMs that are in someone's way, which costs by how many there are.
	GiveWay bool
}

// Plan is valid when its parts are applied in order.
type Plan struct {
	// Wakes have only a node and CPUs.
	Wakes, Sessions []Decision
	// Retire names warm VMs.
	Retire []string
	Warm   []WarmDecision
}

// Len counts the plan's parts.
func (p *Plan) Len() int { return len(p.Wakes) + len(p.Sessions) + len(p.Retire) + len(p.Warm) }

// lane is one tenant's sessions of one sensitivity. Its head is the oldest that does not fit now
// but could later. Only a head earns a reservation, so a tenant cannot idle more than a node per lane.
type lane struct {
	tenant      string
	sensitivity placement.Sensitivity
}

func (e *Entry) lane() lane { return lane{e.Request.Tenant, e.Request.Sensitivity} }

// Planner remembers what fairness needs between passes. Losing it loses no session: turns and
// counts start again. Calls must not overlap.
type Planner struct {
	decisions uint64
	// served has, for each tenant, the value of decisions after its last turn.
	served map[string]uint64
	// overtaken counts by session, for those that have headed a lane.
	overtaken    map[string]int
	reservations reservations
	// gathered is the last round's backlogs by tenant, whose memory the next one takes over.
	gathered map[string]*backlog
	forWakes wakeLine
	// forSessions is kept from new warm VMs.
	forSessions kept
}

// kept is the nodes, and the tenants' quotas, that something waits for.
type kept struct{ nodes, tenants map[string]bool }

func newKept() kept { return kept{map[string]bool{}, map[string]bool{}} }

// NewPlanner returns a planner that has served nobody.
func NewPlanner() *Planner {
	return &Planner{served: map[string]uint64{}, overtaken: map[string]int{}, reservations: newReservations(), forSessions: newKept()}
}

// Round is the queue as Gather found it. It is good for one Plan, before the next Gather.
type Round struct {
	planner  *Planner
	backlogs []*backlog
}

// Plan decides up to limit placements. It needs c to itself, and leaves it as it was.
func (r Round) Plan(c *placement.Cluster, exclude placement.Exclude, limit int, idle Idle) Plan {
	pass := pass{Planner: r.planner, cluster: c, exclude: exclude, limit: limit, backlogs: r.backlogs}
	c.Trial(func(trial *placement.Trial) { pass.run(trial, idle) })
	return pass.plan
}

// Gather does the part of planning that costs by the length of the queue, and needs no cluster.
// Waiting yields, by ascending Seq, every session that may be placed: one that is left out loses its
// reservation.
func (p *Planner) Gather(waiting iter.Seq[Entry]) Round {
	var backlogs []*backlog
	byTenant := map[string]*backlog{}
	overtaken := make(map[string]int, len(p.overtaken))
	unchanged := map[*reservation]bool{}
	for e := range waiting {
		b := byTenant[e.Request.Tenant]
		if b == nil {
			b = &backlog{tenant: e.Request.Tenant}
			if last := p.gathered[b.tenant]; last != nil {
				b.items = last.items[:0]
			}
			byTenant[b.tenant] = b
			backlogs = append(backlogs, b)
		}
		b.add(e)
		if count, ok := p.overtaken[e.Request.Session]; ok {
			overtaken[e.Request.Session] = count
			if r := p.reservations.of(&e); r != nil && r.Entry == e {
				unchanged[r] = true
			}
		}
	}
	p.overtaken, p.gathered = overtaken, byTenant
	for _, r := range slices.Clone(p.reservations.granted) {
		if !unchanged[r] {
			p.reservations.cancel(r)
		}
	}
	maps.DeleteFunc(p.served, func(tenant string, at uint64) bool {
		return byTenant[tenant] == nil && p.decisions-at > turnMemory
	})
	return Round{p, backlogs}
}

// Place is [placement.Cluster.Place] for a session that is not in the queue. It leaves alone the nodes
// and quota that the last pass kept for those that are, and changes nothing.
func (p *Planner) Place(c *placement.Cluster, e Entry, exclude placement.Exclude) (placement.Placement, bool) {
	where, ok := c.Place(e.Request, p.excluding(&e, exclude))
	return where, ok && p.leavesQuota(c, &e, c.Cost(e.Request, where))
}

func (p *Planner) excluding(e *Entry, exclude placement.Exclude) placement.Exclude {
	return p.reservations.excluding(e, p.forWakes.excluding(exclude))
}

func (p *Planner) leavesQuota(c *placement.Cluster, e *Entry, cost placement.Usage) bool {
	return p.forWakes.leavesCores(c, e.Request.Tenant, cost.Cores) && p.reservations.leaveRoom(c, e, cost)
}

// Explain is [placement.Cluster.Explain], with the nodes and quota that the last pass kept for other
// sessions. It changes nothing.
func (p *Planner) Explain(c *placement.Cluster, e Entry, exclude placement.Exclude) placement.Explanation {
	exclude = p.excluding(&e, exclude)
	x := c.Explain(e.Request, exclude)
	where, _ := c.Place(e.Request, exclude)
	if cost := c.Cost(e.Request, where); c.Affords(e.Request.Tenant, cost) && !p.leavesQuota(c, &e, cost) {
		x.Fits = false
		x.Obstacles = append(x.Obstacles, placement.Obstacle{Rule: placement.RuleQuotaReserved})
	}
	return x
}

// alsoExcluding asks more about the nodes that exclude, which may be nil, admits.
func alsoExcluding(exclude, more placement.Exclude) placement.Exclude {
	if exclude == nil {
		return more
	}
	return func(node string) placement.Rule {
		if rule := exclude(node); rule != "" {
			return rule
		}
		return more(node)
	}
}
