package placement

import "slices"

// seating proves that a group keeps to its overcommit. A core has one seat per thread and unit of
// overcommit, and every vCPU needs a seat on some core of its session's cpuset.
//
// Cpusets overlap, so this is a bipartite matching. Which vCPU sits where depends on the order of
// the members and is thrown away; how many more fit on a given set of cores does not.
type seating struct {
	group *group
	// seated has, for each core, the cpuset of each vCPU on it.
	seated  [][][]int
	visited []bool
}

func newSeating(g *group) *seating {
	s := &seating{group: g, seated: make([][][]int, len(g.node.cores)), visited: make([]bool, len(g.node.cores))}
	for _, member := range g.members {
		s.seat(member.vcpus, member.cores)
	}
	return s
}

// seat seats up to vcpus on cores, and returns how many found a seat.
func (s *seating) seat(vcpus int, cores []int) int {
	for done := range vcpus {
		clear(s.visited)
		if !s.seatOne(cores) {
			return done
		}
	}
	return vcpus
}

// seatOne takes a free seat on one of cores, or else that of a vCPU that can move elsewhere.
func (s *seating) seatOne(cores []int) bool {
	if at := slices.IndexFunc(cores, s.hasFreeSeat); at >= 0 {
		s.seated[cores[at]] = append(s.seated[cores[at]], cores)
		return true
	}
	for _, core := range cores {
		if s.visited[core] {
			continue
		}
		s.visited[core] = true
		for i, cpuset := range s.seated[core] {
			if s.seatOne(cpuset) {
				s.seated[core][i] = cores
				return true
			}
		}
	}
	return false
}

func (s *seating) hasFreeSeat(core int) bool {
	return len(s.seated[core]) < s.group.node.width(core)*s.group.overcommit
}
