package queue

import "github.com/bulkhead-fleet/bulkhead/placement"

// Wake is a parked session that wants cores on its node.
type Wake struct {
	Request placement.Request
	Node    string
}

// wakeLine is what the wakes that must wait keep from those who come after them.
type wakeLine struct {
	// nodes take no new session, and a new session must leave its tenant this many cores of its quota.
	// A wake needs both at once, so it could lose each in turn for ever if only one were kept.
	nodes map[string]bool
	cores map[string]int
	// turns is the nodes and tenants whose later wakes must wait too.
	turns kept
}

func newWakeLine() wakeLine { return wakeLine{map[string]bool{}, map[string]int{}, newKept()} }

// wake serves each node's wakes in order, and returns those that must wait.
func (p *pass) wake(trial *placement.Trial, wakes []Wake) (unwoken []Wake) {
	p.forWakes = newWakeLine()
	for _, w := range wakes {
		where, rule := p.forWakes.place(p.cluster, w)
		if rule == "" && !p.full() && trial.Wake(w.Request.Session, where.CPUs) == nil {
			p.plan.Wakes = append(p.plan.Wakes, Decision{w.Request.Session, where})
			continue
		}
		p.forWakes.add(p.cluster, w, rule)
		unwoken = append(unwoken, w)
	}
	return unwoken
}

// place lets a session pass those ahead only to join cores that its group has anyway. Its relatives
// may be waiting for it, and would otherwise never give those up.
func (l wakeLine) place(c *placement.Cluster, w Wake) (placement.Placement, placement.Rule) {
	cpus, rule := c.PlaceWake(w.Request.Session)
	where := placement.Placement{Node: w.Node, CPUs: cpus}
	switch {
	case rule != "" || c.Cost(w.Request, where).Cores == 0:
	case l.turns.nodes[w.Node]:
		rule = placement.RuleNodeWaking
	case l.turns.tenants[w.Request.Tenant]:
		rule = placement.RuleQuotaReserved
	}
	return where, rule
}

// add keeps nothing for a wake that no session's end could help. One that waits for a session that
// never parks holds up no other wake, which would idle the cores that they take turns on.
func (l wakeLine) add(c *placement.Cluster, w Wake, refusal placement.Rule) {
	tenant, there := w.Request.Tenant, w.Request
	there.Node = w.Node
	switch refusal {
	case placement.RuleCores, placement.RuleCPUIsolation:
		if l.turns.nodes[w.Node] {
			return
		}
		l.nodes[w.Node], l.turns.nodes[w.Node] = true, c.WakesInTurn(w.Request.Session)
	case placement.RuleQuotaCores:
	default:
		return
	}
	if prospect, ok := c.Closest(there, nil); ok {
		l.cores[tenant] = max(l.cores[tenant], prospect.Cost.Cores)
		l.turns.tenants[tenant] = l.turns.tenants[tenant] || refusal == placement.RuleQuotaCores && c.Usage(tenant).Cores > 0
	}
}

func (l wakeLine) leavesCores(c *placement.Cluster, tenant string, cores int) bool {
	return cores == 0 || l.cores[tenant] == 0 || cores+l.cores[tenant] <= c.CoresLeft(tenant)
}

// excluding adds the nodes to exclude.
func (l wakeLine) excluding(exclude placement.Exclude) placement.Exclude {
	if len(l.nodes) == 0 {
		return exclude
	}
	return alsoExcluding(exclude, func(node string) placement.Rule {
		if l.nodes[node] {
			return placement.RuleNodeWaking
		}
		return ""
	})
}
