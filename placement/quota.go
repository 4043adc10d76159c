package placement

import "math"

// Unlimited lifts one limit of a Quota.
const Unlimited = -1

// Quota caps what a tenant's placed sessions hold. A limit of zero allows none.
type Quota struct{ Sessions, VCPUs, Cores, MemoryMiB, ClaimedNodes int }

// NoQuota limits nothing. A tenant has it until it is given another.
var NoQuota = Quota{Unlimited, Unlimited, Unlimited, Unlimited, Unlimited}

// Usage is what counts against a Quota. Cores includes the idle cores that cache or node isolation
// keeps from others.
type Usage struct{ Sessions, VCPUs, Cores, MemoryMiB, ClaimedNodes int }

// Admits reports whether r could ever fit the quota on its own, and if not, which limit refuses it.
func (q Quota) Admits(r Request) (Rule, bool) {
	if broken := q.exceeded(Usage{}, r.cost(1, false)); len(broken) > 0 {
		return broken[0], false
	}
	return "", true
}

// exceeded lists the limits that used and more break together. Claims outlive sessions, so a tenant
// with too many is only kept from making another.
func (q Quota) exceeded(used, more Usage) []Rule {
	var broken []Rule
	check := func(rule Rule, limit, used, more int) {
		if more > remaining(limit, used) {
			broken = append(broken, rule)
		}
	}
	check(RuleQuotaSessions, q.Sessions, used.Sessions, more.Sessions)
	check(RuleQuotaVCPUs, q.VCPUs, used.VCPUs, more.VCPUs)
	check(RuleQuotaCores, q.Cores, used.Cores, more.Cores)
	check(RuleQuotaMemory, q.MemoryMiB, used.MemoryMiB, more.MemoryMiB)
	if more.ClaimedNodes > 0 {
		check(RuleQuotaClaimedNodes, q.ClaimedNodes, used.ClaimedNodes, more.ClaimedNodes)
	}
	return broken
}

// remaining is negative if the limit was lowered below what is used.
func remaining(limit, used int) int {
	if limit == Unlimited {
		return math.MaxInt
	}
	return max(limit, 0) - used
}

func (r *Request) cost(cores int, claims bool) Usage {
	cost := Usage{Sessions: 1, VCPUs: r.VCPUs, Cores: cores, MemoryMiB: r.MemoryMiB}
	if r.Warm {
		cost.Sessions, cost.VCPUs = 0, 0
	}
	if claims {
		cost.ClaimedNodes = 1
	}
	return cost
}

func (u Usage) plus(v Usage) Usage {
	return Usage{u.Sessions + v.Sessions, u.VCPUs + v.VCPUs, u.Cores + v.Cores, u.MemoryMiB + v.MemoryMiB, u.ClaimedNodes + v.ClaimedNodes}
}

func (u Usage) negated() Usage {
	return Usage{-u.Sessions, -u.VCPUs, -u.Cores, -u.MemoryMiB, -u.ClaimedNodes}
}

// SetQuota limits a tenant's future placements. Sessions already placed stay.
func (c *Cluster) SetQuota(tenant string, q Quota) { c.quotas[tenant] = q }

// DeleteQuota makes a tenant unlimited again.
func (c *Cluster) DeleteQuota(tenant string) { delete(c.quotas, tenant) }

// Usage returns what a tenant holds.
func (c *Cluster) Usage(tenant string) Usage { return c.usage[tenant] }

// CoresLeft returns how many more cores a tenant's quota allows it.
func (c *Cluster) CoresLeft(tenant string) int {
	return max(remaining(c.quota(tenant).Cores, c.usage[tenant].Cores), 0)
}

// Affords reports whether a tenant's quota has room for all of costs on top of what it holds.
func (c *Cluster) Affords(tenant string, costs ...Usage) bool {
	var sum Usage
	for _, cost := range costs {
		sum = sum.plus(cost)
	}
	return len(c.quota(tenant).exceeded(c.usage[tenant], sum)) == 0
}

// Cost returns what assigning p would add to the usage of r's tenant. For a placement that is not
// on a node's cores, such as the zero one, it counts only what r costs wherever it runs.
func (c *Cluster) Cost(r Request, p Placement) Usage {
	r = r.withDefaults()
	cost := r.cost(0, false)
	if n := c.nodes[p.Node]; n != nil {
		if cores, err := n.coresOf(p.CPUs); err == nil {
			cost = r.cost(n.coreCost(n.groupOf(&r), r.Isolation, cores), n.unclaimed())
		}
	}
	if p.WarmVM != "" {
		cost.MemoryMiB = 0 // The tenant has it already.
	}
	return cost
}

func (c *Cluster) quota(tenant string) Quota {
	if q, ok := c.quotas[tenant]; ok {
		return q
	}
	return NoQuota
}

func (c *Cluster) charge(tenant string, cost Usage) {
	if sum := c.usage[tenant].plus(cost); sum == (Usage{}) {
		delete(c.usage, tenant)
	} else {
		c.usage[tenant] = sum
	}
}
