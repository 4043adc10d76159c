package placement

import (
	"cmp"
	"maps"
	"slices"
)

// Rule is a stable code for one reason that a session is not placed.
type Rule string

// The rules that refuse a node, in the order in which they are applied.
const (
	RuleRequiredNode      Rule = "required_node"
	RuleSensitivity       Rule = "sensitivity"
	RuleTenancy           Rule = "tenancy"
	RuleDrill             Rule = "drill_required"
	RuleTooLarge          Rule = "too_large"
	RuleNodeHeld          Rule = "node_held"        // for an Exclude
	RuleNodeDraining      Rule = "node_draining"    // for an Exclude
	RuleNodeUnreachable   Rule = "node_unreachable" // for an Exclude
	RuleNodeUnfit         Rule = "node_unfit"       // for an Exclude
	RuleNodeWaking        Rule = "node_waking"      // for an Exclude
	RuleCores             Rule = "cores"
	RuleMemory            Rule = "memory"
	RuleCPUIsolation      Rule = "cpu_isolation"
	RuleQuotaClaimedNodes Rule = "quota_claimed_nodes"
	RuleQuotaCores        Rule = "quota_cores"
	RuleParked            Rule = "parked_per_core"
	RuleNodeReserved      Rule = "node_reserved" // for an Exclude
)

// The rules that refuse a session whatever the node.
const (
	RuleQuotaSessions  Rule = "quota_sessions"
	RuleQuotaVCPUs     Rule = "quota_vcpus"
	RuleQuotaMemory    Rule = "quota_memory"
	RuleQuotaReserved  Rule = "quota_reserved" // for a queue
	RuleInvalidRequest Rule = "invalid_request"
)

type ruleText struct {
	rule Rule
	text string
}

// rules is in the order in which an Explanation lists them.
var rules = []ruleText{
	{RuleRequiredNode, "the session requires another node; check that it has joined, or drop the requirement"},
	{RuleSensitivity, "the node has another sensitivity; join a node of the pool's sensitivity"},
	{RuleTenancy, "the node belongs to another tenant; join a node that this tenant may use"},
	{RuleDrill, "no drill has passed for the pool as it is now on the node's runtime; run `bulkhead drill`"},
	{RuleTooLarge, "the session would not fit even on the empty node; shrink the pool's size or join a larger node"},
	{RuleNodeHeld, "the node is paused or revoked; resume or replace it"},
	{RuleNodeDraining, "the node is being drained, or has been; cancel the drain or join another node"},
	{RuleNodeUnreachable, "the node is not in touch with the servers; check its agent and its network"},
	{RuleNodeUnfit, "the node reports that it cannot run sessions; mend the problem that it names"},
	{RuleNodeWaking, "a parked session waits for the node's cores, and comes first; wait or add nodes"},
	{RuleCores, "too few cores are free; wait for sessions to end or add nodes"},
	{RuleMemory, "too little memory is free; wait for sessions to end or add nodes"},
	{RuleCPUIsolation, "the free cores share a cache or node with an unrelated session, which cpu_isolation forbids; wait or add nodes"},
	{RuleQuotaClaimedNodes, "the tenant may claim no more nodes; raise its claimed_nodes quota"},
	{RuleQuotaCores, "the tenant would exceed its cores quota; stop some of its sessions or raise the quota"},
	{RuleParked, "the node has as many sessions that park as its cores can take in turn; wait, add nodes or raise its --parked-per-core"},
	{RuleNodeReserved, "the node is kept for a session that others have overtaken; wait for that one to start"},
	{RuleQuotaSessions, "the tenant would exceed its sessions quota; stop some of its sessions or raise the quota"},
	{RuleQuotaVCPUs, "the tenant would exceed its vcpus quota; stop some of its sessions or raise the quota"},
	{RuleQuotaMemory, "the tenant would exceed its memory quota; stop some of its sessions or raise the quota"},
	{RuleQuotaReserved, "the rest of the tenant's quota is kept for an older session; wait for that one, stop it or raise the quota"},
	{RuleInvalidRequest, "the session's tenant, size, sensitivity or isolation is not valid; correct its pool"},
}

// Describe gives the rule's cause and fix in a phrase. An unknown rule describes itself.
func (r Rule) Describe() string {
	if at := r.rank(); at < len(rules) {
		return rules[at].text
	}
	return string(r)
}

func (r Rule) rank() int {
	if at := slices.IndexFunc(rules, func(known ruleText) bool { return known.rule == r }); at >= 0 {
		return at
	}
	return len(rules)
}

// Explanation says what stands between a session and each node.
type Explanation struct {
	// Nodes is how many the cluster has.
	Nodes     int
	Obstacles []Obstacle
	// Fits is whether Place finds room. If so, the obstacles concern other nodes.
	Fits bool
}

// Obstacle is one rule that is in a session's way.
type Obstacle struct {
	Rule Rule
	// Nodes is how many nodes the rule was the first to refuse: zero if it is not about nodes.
	Nodes int
}

// Explain counts each node under the first rule that refuses r. Unlike Place, it visits every node.
func (c *Cluster) Explain(r Request, exclude Exclude) Explanation {
	x := Explanation{Nodes: len(c.nodes)}
	s := c.newSearch(r, exclude)
	if s.validate() != nil {
		x.Obstacles = []Obstacle{{Rule: RuleInvalidRequest}}
		return x
	}
	refused := map[Rule]int{}
	exceeded, willing := c.quota(r.Tenant).exceeded(c.usage[r.Tenant], s.leastCost()), 0
	for _, n := range c.nodes {
		if _, rule := s.fit(n); rule != "" {
			refused[rule]++
		} else {
			willing++
		}
	}
	x.Fits = willing > 0 && len(exceeded) == 0
	for _, rule := range exceeded {
		nodes := refused[rule]
		if nodes > 0 {
			// With a count it is not read as the whole fleet's, so it must include those that it alone bars.
			nodes, willing = nodes+willing, 0
		}
		refused[rule] = nodes
	}
	byRank := func(a, b Rule) int { return cmp.Or(a.rank()-b.rank(), cmp.Compare(a, b)) }
	for _, rule := range slices.SortedFunc(maps.Keys(refused), byRank) {
		x.Obstacles = append(x.Obstacles, Obstacle{rule, refused[rule]})
	}
	return x
}
