package queue

import (
	"slices"

	"github.com/bulkhead-fleet/bulkhead/placement"
)

// reservation keeps room for a session that has been overtaken too often.
//
// Reservations cannot deadlock. One has a node only while the quota has room for it, so it then waits
// for nothing but running sessions to end. One without a node waits for those, for a node that
// another has, or for an older session of its own tenant.
type reservation struct {
	Entry
	// cost is the quota that the tenant's later sessions must leave.
	cost placement.Usage
	// node takes no other session. It is empty while the quota is short or others have all the nodes.
	node string
}

type reservations struct {
	// granted is oldest first, which is the order in which they get nodes.
	granted  []*reservation
	byTenant map[string][]*reservation
	// byNode keeps a cancelled reservation's node until renew, so that those in line for it come first.
	byNode map[string]*reservation
}

func newReservations() reservations {
	return reservations{byTenant: map[string][]*reservation{}, byNode: map[string]*reservation{}}
}

func (rs *reservations) of(e *Entry) *reservation {
	for _, r := range rs.byTenant[e.Request.Tenant] {
		if r.Request.Session == e.Request.Session {
			return r
		}
	}
	return nil
}

func (rs *reservations) has(l lane) bool {
	return slices.ContainsFunc(rs.byTenant[l.tenant], func(r *reservation) bool { return r.lane() == l })
}

// excluding adds to exclude the nodes that are kept for sessions other than e.
func (rs *reservations) excluding(e *Entry, exclude placement.Exclude) placement.Exclude {
	if len(rs.byNode) == 0 {
		return exclude
	}
	session := e.Request.Session
	return alsoExcluding(exclude, func(node string) placement.Rule {
		if r := rs.byNode[node]; r != nil && r.Request.Session != session {
			return placement.RuleNodeReserved
		}
		return ""
	})
}

// leaveRoom reports whether e's tenant can afford cost on top of what is kept for its older sessions.
func (rs *reservations) leaveRoom(c *placement.Cluster, e *Entry, cost placement.Usage) bool {
	costs := []placement.Usage{cost}
	for _, r := range rs.byTenant[e.Request.Tenant] {
		if r.Seq < e.Seq {
			costs = append(costs, r.cost)
		}
	}
	return c.Affords(e.Request.Tenant, costs...)
}

func (rs *reservations) grant(c *placement.Cluster, e Entry, exclude placement.Exclude) {
	r := &reservation{Entry: e}
	rs.granted = append(rs.granted, r)
	rs.byTenant[e.Request.Tenant] = append(rs.byTenant[e.Request.Tenant], r)
	rs.seekNode(c, r, exclude)
}

func (rs *reservations) cancel(r *reservation) {
	same := func(other *reservation) bool { return other == r }
	tenant := r.Request.Tenant
	rs.granted = slices.DeleteFunc(rs.granted, same)
	if rs.byTenant[tenant] = slices.DeleteFunc(rs.byTenant[tenant], same); len(rs.byTenant[tenant]) == 0 {
		delete(rs.byTenant, tenant)
	}
}

// renew brings the reservations up to date with the cluster. One keeps its node for as long as that
// can serve it: moving would throw away the room that has gathered there.
func (rs *reservations) renew(c *placement.Cluster, exclude placement.Exclude) {
	clear(rs.byNode)
	for _, r := range rs.granted {
		if r.node == "" {
			continue
		}
		there := r.Request
		there.Node, r.node = r.node, ""
		if prospect, ok := c.Closest(there, exclude); ok {
			rs.take(c, r, prospect)
		}
	}
	for _, r := range slices.Clone(rs.granted) {
		if r.node == "" {
			rs.seekNode(c, r, exclude)
		}
	}
}

// seekNode gives r the closest node that no other has, and cancels r if it can no longer fit anywhere.
func (rs *reservations) seekNode(c *placement.Cluster, r *reservation, exclude placement.Exclude) {
	if prospect, ok := c.Closest(r.Request, rs.excluding(&r.Entry, exclude)); ok {
		rs.take(c, r, prospect)
	} else if prospect, ok := c.Closest(r.Request, exclude); ok {
		r.cost = prospect.Cost
	} else {
		rs.cancel(r)
	}
}

func (rs *reservations) take(c *placement.Cluster, r *reservation, prospect placement.Prospect) {
	r.cost = prospect.Cost
	if rs.leaveRoom(c, &r.Entry, r.cost) {
		r.node = prospect.Node
		rs.byNode[r.node] = r
	}
}
