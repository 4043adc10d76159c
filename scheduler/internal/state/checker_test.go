package state_test

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

func mib(size string) int {
	n, _ := strconv.Atoi(strings.TrimSuffix(size, "MiB"))
	return n
}

func related(a, b *modelSession) bool {
	return a.spec.Pool == b.spec.Pool && a.spec.Group != "" && a.spec.Group == b.spec.Group
}

// fenced returns the cores that a session keeps from strangers, at a level of isolation.
func (n *modelNode) fenced(s *modelSession, level string) map[uint32]bool {
	cores := map[uint32]bool{}
	for _, own := range n.capacity.Cpus {
		for _, cpu := range n.capacity.Cpus {
			if slices.Contains(s.place.Cpus, own.Id) && (cpu.Core == own.Core || level == "cache" && cpu.Cache == own.Cache || level == "node") {
				cores[cpu.Core] = true
			}
		}
	}
	for _, cpu := range n.capacity.Cpus {
		if slices.Contains(n.capacity.Reserved, cpu.Id) {
			delete(cores, cpu.Core)
		}
	}
	return cores
}

// checkNode checks P1 and P2, and that the node is within its join token.
func (m *model) checkNode(name string) {
	node, sessions := m.nodes[name], m.vmsOn(name)
	m.require(len(node.capacity.GetCpus()) <= grantedCPUs && node.memoryMiB() <= grantedMiB, "node %s exceeds its token: %v", name, node.capacity)
	for _, s := range sessions {
		owner := cmp.Or(node.claimedBy, node.partition.Tenancy)
		m.require(s.pool.Sensitivity == node.partition.Sensitivity && (s.warm && s.revoked || m.pool(s.spec.Pool).GetSensitivity() == s.pool.Sensitivity),
			"P1: %s session %s is on %v", s.pool.Sensitivity, s.id, node.partition)
		m.require(owner == s.tenant() || owner == "shared" && s.pool.Sensitivity == "internal", "P1: session %s of %s is on a node of %s", s.id, s.tenant(), owner)
		m.require(s.spec.Node == "" || s.spec.Node == name, "session %s requires %s and is on %s", s.id, s.spec.Node, name)
		if s.parked() {
			continue
		}

		cores, threads := node.fenced(s, "core"), []uint32{}
		for _, cpu := range node.capacity.Cpus {
			if cores[cpu.Core] {
				threads = append(threads, cpu.Id)
			}
		}
		m.require(slices.Equal(threads, slices.Sorted(slices.Values(s.place.Cpus))) && len(threads) >= int(s.pool.Vcpus),
			"P2: CPUs %v of session %s are not enough whole, unreserved cores of %v", s.place.Cpus, s.id, node.capacity)
		for _, other := range sessions {
			if other == s {
				continue
			}
			for core := range node.fenced(other, other.pool.CpuIsolation) {
				m.require(!cores[core] || related(s, other), "P2: session %s runs on core %d, which is session %s's", s.id, core, other.id)
				if cores[core] {
					m.seen["core shared"]++
				}
			}
		}
	}
}

func (n *modelNode) memoryMiB() (total int) {
	for _, memory := range n.capacity.GetMemory() {
		total += int(memory.Mib)
	}
	return total
}

type usage struct{ sessions, vcpus, cores, mib, claims int }

func (m *model) usage(tenant string) (u usage) {
	for name, node := range m.nodes {
		cores := map[uint32]bool{}
		for _, s := range m.vmsOn(name) {
			if s.tenant() == tenant {
				if u.mib += mib(s.pool.Memory); !s.warm {
					u.sessions, u.vcpus = u.sessions+1, u.vcpus+int(s.pool.Vcpus)
				}
				maps.Copy(cores, node.fenced(s, s.pool.CpuIsolation))
			}
		}
		if u.cores += len(cores); node.claimedBy == tenant {
			u.claims++
		}
	}
	return u
}

func (m *model) quota(tenant string) *pb.Quota {
	return m.fleet.Tenants[slices.IndexFunc(m.fleet.Tenants, func(t *pb.Tenant) bool { return t.Name == tenant })].Quota
}

// checkBudget checks what holds only when s has just been placed: quotas and memory may shrink later.
func (m *model) checkBudget(s *modelSession, claims bool) {
	quota := m.quota(s.tenant())
	within := func(used int, limit *uint32) bool { return limit == nil || used <= int(*limit) }
	u := m.usage(s.tenant())
	m.require(within(u.sessions, quota.Sessions) && within(u.vcpus, quota.Vcpus) && within(u.cores, quota.Cores) &&
		(quota.Memory == nil || u.mib <= mib(*quota.Memory)) && (!claims || within(u.claims, quota.ClaimedNodes)),
		"placing %s took its tenant to %+v, over its quota %v", s.id, u, quota)

	free := m.nodes[s.place.Node].memoryMiB()
	for _, neighbour := range m.vmsOn(s.place.Node) {
		for _, memory := range neighbour.place.Memory {
			free -= int(memory.Mib)
		}
	}
	m.require(free >= 0 || s.place.WarmVm != "", "placing %s overdrew its node by %d MiB", s.id, -free)
}

// compare checks that the state has what the model has: no hold lifted, no core freed, no session revived.
func (m *model) compare(s *state.State) {
	m.compareSupervisions(s)
	live, ended := 0, 0
	for session := range s.Sessions(0) {
		want := m.endings[session.ID]
		if modelled := m.live[session.ID]; modelled != nil {
			want, live = m.word(modelled), live+1
		} else {
			ended++
		}
		m.require(s.StateOf(session) == want, "session %s is %s, want %q", session.ID, s.StateOf(session), want)
	}
	m.require(live == len(m.live) && live+ended == s.SessionCount(), "%d sessions are live, want %d", live, len(m.live))
	m.require(ended >= min(len(m.endings), int(m.limits.EndedSessions)), "only %d ended sessions are kept", ended)
	for id := range m.endings {
		if _, err := s.Session(id); err != nil {
			delete(m.endings, id)
			m.seen["pruned"]++
		}
	}
	maps.DeleteFunc(m.keyedIDs, func(_ string, ids []string) bool {
		return !slices.ContainsFunc(ids, func(id string) bool { return m.live[id] != nil || m.endings[id] != "" })
	})

	m.compareHolds(s)
	m.compareReceipts(s)
	for _, tenant := range []string{"a", "b", "c"} {
		u := s.Placer().Usage(tenant)
		m.require(usage{u.Sessions, u.VCPUs, u.Cores, u.MemoryMiB, u.ClaimedNodes} == m.usage(tenant), "tenant %s is charged %+v, want %+v", tenant, u, m.usage(tenant))
	}
	for _, session := range m.live {
		m.require(m.pool(session.spec.Pool) != nil, "session %s has lost its pool", session.id)
	}
	for name := range m.nodes {
		m.checkNode(name)
	}
	m.compareIdle(s)
	m.compareDrains(s)
	m.compareRecovery(s)
}

// follower is what a node knows from its stream.
type follower struct {
	view        state.View
	position    *wire.Position
	mark        []byte
	assignments map[string]*wire.Assignment
	released    bool
	held        []string
}

func (f *follower) catchUp(s *state.State, node *state.Node) {
	update := f.view.Next(s, node)
	if update == nil {
		return
	}
	if update.Snapshot {
		f.assignments = map[string]*wire.Assignment{}
	}
	for _, assignment := range update.Assignments {
		f.assignments[assignment.Session] = assignment
	}
	for _, id := range update.RemovedSessions {
		delete(f.assignments, id)
	}
	f.position, f.mark, f.held, f.released = update.Position, update.Mark, nil, update.Released
	for _, scope := range update.Held {
		f.held = append(f.held, scopeText(scope))
	}
}

func (f *follower) equal(other *follower) bool {
	return slices.Equal(f.held, other.held) && f.released == other.released &&
		maps.EqualFunc(f.assignments, other.assignments, func(a, b *wire.Assignment) bool { return proto.Equal(a, b) })
}

// checkStream checks a node's stream, which lags if skip is set, against a fresh one and the model.
func (m *model) checkStream(s *state.State, node *state.Node, f *follower, woken, skip bool) {
	fresh, sessions := &follower{}, m.vmsOn(node.Name)
	fresh.catchUp(s, node)
	m.require(len(fresh.assignments) == len(sessions), "node %s is assigned %d sessions, want %d", node.Name, len(fresh.assignments), len(sessions))
	m.require(fresh.released == m.nodes[node.Name].releasing(), "node %s is told that its release is %v", node.Name, fresh.released)
	held := map[string]bool{}
	for _, session := range sessions {
		got, destroy := fresh.assignments[session.id], session.revoked || session.lost
		m.require(proto.Equal(got.GetPlacement(), session.place) && proto.Equal(got.Pool, session.pool) && got.Started == session.started &&
			got.Termination.GetRevoke() == destroy && got.Termination.GetLost() == session.lost && (got.Termination != nil) == (destroy || session.stopped) &&
			got.Warm == session.warm && got.Wakes == session.wakes && got.Waking == session.waking() &&
			got.Termination.GetWithoutThaw() == (session.withoutThaw && !destroy),
			"node %s is told %v, want %+v", node.Name, got, session)
		for _, scope := range m.holdsOver(session) {
			held[scope] = true
		}
	}
	m.require(slices.Equal(slices.Sorted(slices.Values(fresh.held)), slices.Sorted(maps.Keys(held))), "node %s is told that %v are held, want %v", node.Name, fresh.held, held)

	resumed := &follower{view: state.ResumeView(f.mark), assignments: maps.Clone(f.assignments)}
	resumed.catchUp(s, node)
	m.require(resumed.equal(fresh), "node %s would be wrong after a new stream from its mark", node.Name)

	if !f.equal(fresh) {
		m.require(f.position.Compare(s.LeasePosition(node)) < 0, "node %s could renew its lease at %v, without the latest change", node.Name, f.position)
		m.require(woken, "the stream of node %s was not woken for a change", node.Name)
		m.seen["stream behind"]++
	}
	if !skip {
		f.catchUp(s, node)
		m.require(f.equal(fresh), "node %s has followed to %+v, and a fresh stream says %+v", node.Name, f, fresh)
		m.require(f.position.Compare(s.LeasePosition(node)) >= 0, "node %s has been told everything, and still cannot renew", node.Name)
	}
}
