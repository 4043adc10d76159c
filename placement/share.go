package placement

import (
	"cmp"
	"iter"
	"slices"
)

// Shares divides the cores that a group on a node keeps from others among its members, by their vCPUs.
// It yields each session with its thousandths of a core, which add up to those cores exactly. The group
// is the one that r is in, or would be if it had cores there.
func (c *Cluster) Shares(node string, r Request) iter.Seq2[string, int] {
	return func(yield func(string, int) bool) {
		var g *group
		if s := c.sessions[r.Session]; s != nil && !s.parked() {
			g = s.group
		} else if n := c.nodes[node]; n != nil {
			r = r.withDefaults()
			g = n.groupOf(&r)
		}
		if g == nil {
			return
		}
		members := g.members
		if len(members) > 1 { // Who gets the odd thousandth must not depend on the order that they came in.
			members = slices.SortedFunc(slices.Values(members), func(a, b *session) int { return cmp.Compare(a.id, b.id) })
		}
		vcpus, given := 0, 0
		for _, member := range members {
			vcpus += member.vcpus
			share := 1000*g.heldCores*vcpus/g.vcpus - given
			if given += share; !yield(member.id, share) {
				return
			}
		}
	}
}
