package queue

import (
	"cmp"
	"slices"

	"github.com/bulkhead-fleet/bulkhead/placement"
)

// pass is one call of Plan.
type pass struct {
	*Planner
	cluster  *placement.Cluster
	exclude  placement.Exclude
	limit    int
	backlogs []*backlog
	plan     Plan
}

// sweep offers each waiting session once. Room only shrinks meanwhile, so a refusal stands until
// the sweep ends, for that session and for every later one like it.
type sweep struct {
	*pass
	trial   *placement.Trial
	refused map[placement.Request]bool
	// stalls has an element for each lane with a refused session, in the order of refusal.
	stalls []*stall
	byLane map[lane]*stall
	// fulfilled is whether a session with a reservation was placed.
	fulfilled bool
}

// stall is the refused sessions of a lane, oldest first.
type stall struct {
	lane
	entries []Entry
	// headKnown is whether entries[0] has been found to fit some day.
	headKnown bool
}

func (p *pass) run(trial *placement.Trial, idle Idle) {
	unwoken := p.wake(trial, idle.Wakes)
	p.placeWaiting(trial)
	if p.full() {
		return
	}
	if idle.GiveWay {
		p.giveWay(unwoken)
	}
	p.refill(trial, idle.Shortfalls)
}

func (p *pass) full() bool { return p.plan.Len() >= p.limit }

func (p *pass) placeWaiting(trial *placement.Trial) {
	for {
		p.reservations.renew(p.cluster, p.exclude)
		s := sweep{pass: p, trial: trial, refused: map[placement.Request]bool{}, byLane: map[lane]*stall{}}
		s.takeTurns()
		// What is left of a node that was reserved deserves another sweep.
		if !s.fulfilled {
			return
		}
	}
}

func (s *sweep) takeTurns() {
	turns := slices.Clone(s.backlogs)
	slices.SortStableFunc(turns, func(a, b *backlog) int { return cmp.Compare(s.served[a.tenant], s.served[b.tenant]) })
	for _, b := range turns {
		b.next = 0
	}
	for ; len(turns) > 0 && !s.full(); turns = turns[1:] {
		if s.serve(turns[0]) {
			turns = append(turns, turns[0])
		}
	}
}

// serve places the tenant's oldest session that fits, if it has one.
func (s *sweep) serve(b *backlog) bool {
	for {
		e, ok := b.advance()
		if !ok {
			return false
		}
		r, kind := s.reservations.of(&e), s.kind(e.Request)
		if r == nil && s.refused[kind] {
			b.skipAlike(s.reservations.byTenant[b.tenant])
			continue
		}
		where, ok := s.place(&e)
		if !ok {
			s.refused[kind] = true
			s.stall(e)
			continue
		}
		b.markPlaced()
		s.plan.Sessions = append(s.plan.Sessions, Decision{e.Request.Session, where})
		s.moveStranded(&e, where)
		s.decisions++
		s.served[b.tenant] = s.decisions
		if r != nil {
			s.reservations.cancel(r)
			s.fulfilled = true
		}
		s.countOvertakes(&e, where.Node)
		return true
	}
}

// kind strips from a request whatever has no bearing on where it fits.
func (p *pass) kind(r placement.Request) placement.Request {
	if r.Group == "" || !p.cluster.CanJoin(r) {
		if r.Group = ""; p.cluster.WarmFor(r) == "" {
			r.Pool = ""
		}
	}
	r.Session = ""
	return r
}

func (s *sweep) place(e *Entry) (placement.Placement, bool) {
	where, ok := s.Place(s.cluster, *e, s.exclude)
	if !ok {
		return placement.Placement{}, false
	}
	return where, s.trial.Assign(e.Request, where) == nil
}

func (s *sweep) stall(e Entry) {
	st := s.byLane[e.lane()]
	if st == nil {
		st = &stall{lane: e.lane()}
		s.byLane[st.lane] = st
		s.stalls = append(s.stalls, st)
	}
	st.entries = append(st.entries, e)
}

// countOvertakes charges a placement to each refused head that competes with it, for the tenant's
// quota or for a shared node.
func (s *sweep) countOvertakes(placed *Entry, node string) {
	shared := s.cluster.IsShared(node)
	for _, st := range s.stalls {
		competes := st.tenant == placed.Request.Tenant || (shared && st.sensitivity == placed.Request.Sensitivity)
		if !competes || s.reservations.has(st.lane) {
			continue
		}
		if head, ok := s.head(st); ok {
			if s.overtaken[head.Request.Session]++; s.overtaken[head.Request.Session] >= maxOvertakes {
				s.reservations.grant(s.cluster, head, s.exclude)
			}
		}
	}
}

// head returns the lane's oldest refused session that waiting can help.
func (s *sweep) head(st *stall) (Entry, bool) {
	for ; len(st.entries) > 0; st.entries = st.entries[1:] {
		if !st.headKnown {
			_, st.headKnown = s.cluster.Closest(st.entries[0].Request, s.exclude)
		}
		if st.headKnown {
			return st.entries[0], true
		}
	}
	return Entry{}, false
}
