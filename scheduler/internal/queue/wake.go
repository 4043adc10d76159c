package queue

import "github.com/bulkhead-fleet/bulkhead/placement"

// Wake is a parked session that wants cores on its node.
type Wake struct {
	Request placement.Request
	Node    string
}

// wake serves each node's wakes in order, and returns those that must wait. What they wait for is
// then kept from new sessions.
func (p *pass) wake(trial *placement.Trial, wakes []Wake) (unwoken []Wake) {
	clear(p.forWakes.nodes)
	clear(p.forWakes.tenants)
	for _, w := range wakes {
		where, rule := p.placeWake(w, p.forWakes)
		if rule == "" && !p.full() && trial.Wake(w.Request.Session, where.CPUs) == nil {
			p.plan.Wakes = append(p.plan.Wakes, Decision{w.Request.Session, where})
			continue
		}
		p.forWakes.add(p.cluster, w, rule)
		unwoken = append(unwoken, w)
	}
	return unwoken
}

// placeWake lets a session pass those ahead only to join cores that its group has anyway. Its
// relatives may be waiting for it, and would otherwise never give those up.
func (p *pass) placeWake(w Wake, ahead kept) (placement.Placement, placement.Rule) {
	cpus, rule := p.cluster.PlaceWake(w.Request.Session)
	where := placement.Placement{Node: w.Node, CPUs: cpus}
	switch {
	case rule != "" || p.cluster.Cost(w.Request, where).Cores == 0:
	case ahead.nodes[w.Node]:
		rule = placement.RuleNodeWaking
	case ahead.tenants[w.Request.Tenant]:
		rule = placement.RuleQuotaReserved
	}
	return where, rule
}

// add keeps nothing for a wake that no session's end could help.
func (k kept) add(c *placement.Cluster, w Wake, refusal placement.Rule) {
	switch tenant := w.Request.Tenant; {
	case refusal == placement.RuleQuotaCores && c.Usage(tenant).Cores > 0:
		k.tenants[tenant] = true
	case (refusal == placement.RuleCores || refusal == placement.RuleCPUIsolation) && c.Affords(tenant, placement.Usage{}):
		k.nodes[w.Node] = true
	}
}
