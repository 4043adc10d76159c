package placement_test

import (
	"fmt"
	"maps"
	"math/bits"
	"slices"

	"github.com/bulkhead-fleet/bulkhead/placement"
)

// model is the promises written down again, as slowly and plainly as possible. It uses the package's
// types and none of its code.
type model struct {
	nodes    map[string]placement.Node // ClaimedBy is kept current
	quotas   map[string]placement.Quota
	sessions []placed // and warm VMs
	retired  map[string]bool
}

type placed struct {
	placement.Request
	at placement.Placement
}

func (s placed) parked() bool { return len(s.at.CPUs) == 0 }

// cpuMask is a set of CPUs. The fleets in these tests have none above 63.
type cpuMask uint64

func maskOf(cpus []int) (m cpuMask) {
	for _, cpu := range cpus {
		m |= 1 << cpu
	}
	return m
}

func (m cpuMask) size() int { return bits.OnesCount64(uint64(m)) }

func (m cpuMask) list() (cpus []int) {
	for ; m != 0; m &= m - 1 {
		cpus = append(cpus, bits.TrailingZeros64(uint64(m)))
	}
	return cpus
}

// widen grows a set of CPUs to whole cores, whole cache domains or the whole node.
func widen(n placement.Node, m cpuMask, unit placement.Isolation) (wide cpuMask) {
	for _, a := range n.CPUs {
		for _, b := range n.CPUs {
			if m&(1<<a.ID) != 0 && (unit == "node" || (unit == "cache" && a.Cache == b.Cache) || a.Core == b.Core) {
				wide |= 1 << b.ID
			}
		}
	}
	return wide
}

// offeredCores returns each core that has no reserved thread.
func offeredCores(n placement.Node) (cores []cpuMask) {
	byName := map[int]cpuMask{}
	for _, cpu := range n.CPUs {
		byName[cpu.Core] |= 1 << cpu.ID
	}
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		if byName[name]&maskOf(n.Reserved) == 0 {
			cores = append(cores, byName[name])
		}
	}
	return cores
}

// unions returns every non-empty union of some of sets.
func unions(sets []cpuMask) []cpuMask {
	all := []cpuMask{0}
	for _, set := range sets {
		for _, earlier := range all {
			all = append(all, earlier|set)
		}
	}
	return all[1:]
}

func coresIn(n placement.Node, m cpuMask) []cpuMask {
	return slices.DeleteFunc(offeredCores(n), func(core cpuMask) bool { return core&m == 0 })
}

func threadsIn(n placement.Node, m cpuMask) (threads int) {
	for _, core := range coresIn(n, m) {
		threads += core.size()
	}
	return threads
}

func related(a, b placement.Request) bool {
	return a.Group != "" && a.Group == b.Group && a.Pool == b.Pool && a.Isolation == b.Isolation && a.Overcommit == b.Overcommit && a.Parks == b.Parks
}

func (m *model) on(node string) []placed {
	return slices.DeleteFunc(slices.Clone(m.sessions), func(s placed) bool { return s.at.Node != node })
}

// held returns the CPUs of a node that the chosen sessions keep from others.
func (m *model) held(n placement.Node, chosen func(placed) bool) (cpus cpuMask) {
	for _, s := range m.sessions {
		if s.at.Node == n.Name && chosen(s) {
			cpus |= widen(n, maskOf(s.at.CPUs), s.Isolation)
		}
	}
	return cpus
}

func anyone(placed) bool { return true }

// freeMiB returns the memory left on each NUMA node, and on the whole node.
func (m *model) freeMiB(n placement.Node) (byNUMA map[int]int, total int) {
	byNUMA = map[int]int{}
	for _, bank := range n.Memory {
		byNUMA[bank.NUMA], total = bank.MiB, total+bank.MiB
	}
	for _, s := range m.on(n.Name) {
		for _, share := range s.at.Memory {
			byNUMA[share.NUMA] -= share.MiB
			total -= share.MiB
		}
	}
	return byNUMA, max(total, 0)
}

func (m *model) usage(tenant string) (u placement.Usage) {
	ours := func(s placed) bool { return s.Tenant == tenant }
	for _, s := range m.sessions {
		if ours(s) {
			u.MemoryMiB += s.MemoryMiB
		}
		if ours(s) && !s.Warm {
			u.Sessions, u.VCPUs = u.Sessions+1, u.VCPUs+s.VCPUs
		}
	}
	for _, n := range m.nodes {
		if cpus := m.held(n, ours); cpus != 0 {
			u.Cores += len(coresIn(n, cpus))
		}
		if n.ClaimedBy == tenant {
			u.ClaimedNodes++
		}
	}
	return u
}

// with returns the model after s has been placed.
func (m *model) with(s placed) *model {
	next := m.without(s.Session, s.at.WarmVM)
	next.sessions = append(next.sessions, s)
	if n := m.nodes[s.at.Node]; n.Partition.Tenancy == "claimable" && n.ClaimedBy == "" {
		n.ClaimedBy = s.Tenant
		next.nodes[n.Name] = n
	}
	return next
}

func (m *model) without(ids ...string) *model {
	sessions := slices.DeleteFunc(slices.Clone(m.sessions), func(s placed) bool { return slices.Contains(ids, s.Session) })
	return &model{nodes: maps.Clone(m.nodes), quotas: m.quotas, sessions: sessions, retired: m.retired}
}

// check says which promise adding s would break.
func (m *model) check(s placed) error {
	for _, check := range []func(placed) error{m.checkPartition, m.checkCores, m.checkMemory, m.checkTurns, m.checkQuota} {
		if err := check(s); err != nil {
			return err
		}
	}
	return nil
}

func (m *model) checkPartition(s placed) error {
	n, ok := m.nodes[s.at.Node]
	if !ok || (s.Node != "" && s.Node != n.Name) || n.Partition.Sensitivity != s.Sensitivity {
		return fmt.Errorf("P1: wrong node %q", s.at.Node)
	}
	tenancy := n.Partition.Tenancy
	if tenancy == "shared" || tenancy == s.Tenant || (tenancy == "claimable" && (n.ClaimedBy == "" || n.ClaimedBy == s.Tenant)) {
		return nil
	}
	return fmt.Errorf("P1: %s is another tenant's", n.Name)
}

func (m *model) checkCores(s placed) error {
	n, ours := m.nodes[s.at.Node], maskOf(s.at.CPUs)
	var whole cpuMask
	for _, core := range coresIn(n, ours) {
		whole |= core
	}
	if whole != ours || ours.size() != len(s.at.CPUs) || ours.size() < s.VCPUs {
		return fmt.Errorf("P2: %v is not enough whole, unreserved cores", s.at.CPUs)
	}
	family, all := []placed{s}, ours
	for _, other := range m.on(n.Name) {
		theirs := maskOf(other.at.CPUs)
		if other.parked() {
			continue
		}
		if related(s.Request, other.Request) {
			family, all = append(family, other), all|theirs
		} else if widen(n, ours, s.Isolation)&theirs != 0 || widen(n, theirs, other.Isolation)&ours != 0 {
			return fmt.Errorf("P2: too close to %s", other.Session)
		}
	}
	// Hall's condition: no set of cores may have more vCPUs confined to it than it can carry.
	for _, cpus := range unions(coresIn(n, all)) {
		confined := 0
		for _, member := range family {
			if maskOf(member.at.CPUs)&^cpus == 0 {
				confined += member.VCPUs
			}
		}
		if confined > cpus.size()*s.Overcommit {
			return fmt.Errorf("overcommit: %d vCPUs on %v", confined, cpus.list())
		}
	}
	return nil
}

func (m *model) checkMemory(s placed) error {
	if s.at.WarmVM != "" {
		return m.checkClaim(s)
	}
	n := m.nodes[s.at.Node]
	free, total := m.freeMiB(n)
	sum := 0
	for _, share := range s.at.Memory {
		if share.MiB < 0 || share.MiB > free[share.NUMA] {
			return fmt.Errorf("memory: %v is not free", share)
		}
		free[share.NUMA], sum = -1, sum+share.MiB
	}
	if sum != s.MemoryMiB+n.OverheadMiB || sum > total {
		return fmt.Errorf("memory: %d MiB with %d free", sum, total)
	}
	return nil
}

func (m *model) checkQuota(s placed) error {
	q, limited := m.quotas[s.Tenant]
	if !limited {
		return nil
	}
	u, n := m.with(s).usage(s.Tenant), m.nodes[s.at.Node]
	over := func(used, limit int) bool { return limit != -1 && used > limit }
	claims := n.Partition.Tenancy == "claimable" && n.ClaimedBy == ""
	if over(u.Sessions, q.Sessions) || over(u.VCPUs, q.VCPUs) || over(u.Cores, q.Cores) || over(u.MemoryMiB, q.MemoryMiB) ||
		(claims && over(u.ClaimedNodes, q.ClaimedNodes)) {
		return fmt.Errorf("quota: %+v exceeds %+v", u, q)
	}
	return nil
}
