package simnode

import (
	"context"
	"slices"
	"sync"
	"time"
	"unique"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// sessions stands in for a node's reconciler, watchdog and VMs. It is a lease.Holder.
type sessions struct {
	config    Config
	claimable bool
	// news has a value while there is something to report.
	news chan struct{}

	mu       sync.Mutex
	byID     map[string]*session
	held     map[fleet.Scope]bool
	applied  *wire.Position
	thawed   *wire.Position
	leased   bool
	leaseEnd time.Duration
	watchdog *time.Timer
	claim    string
	// slowBoots leaves it to Fidget to finish the boots of warm VMs.
	slowBoots bool
}

type session struct {
	assignment      *wire.Assignment
	started, frozen bool
	outcome         *wire.Outcome
	// parked is nil unless it has left its cores. It is then frozen too.
	parked *wire.Parked
	// about is what all its events say.
	about Event
}

func (s *session) alive() bool { return s.started && s.outcome == nil }

func newSessions(config Config) *sessions {
	return &sessions{config: config, news: make(chan struct{}, 1), byID: map[string]*session{}}
}

// lock lets the watchdog act first, however late its timer is.
func (ss *sessions) lock() {
	ss.mu.Lock()
	if !ss.leased || host.Uptime() < ss.leaseEnd {
		return
	}
	ss.leased = false
	for _, s := range ss.byID {
		if s.alive() && !s.frozen && s.assignment.GetPool().GetOnDisconnect() != api.OnDisconnectKeepRunning {
			s.frozen = true
			ss.observe(s, Frozen, LeaseEnded, ss.leaseEnd)
		}
	}
}

// Apply ends what must end before anything starts or thaws.
func (ss *sessions) Apply(update *wire.FollowResponse) {
	ss.lock()
	defer ss.mu.Unlock()
	ss.applied, ss.held = update.GetPosition(), map[fleet.Scope]bool{}
	for _, scope := range update.GetHeld() {
		ss.held[fleet.ScopeOf(scope)] = true
	}
	listed := make(map[string]bool, len(update.GetAssignments()))
	for _, assignment := range update.GetAssignments() {
		listed[assignment.GetSession()] = true
		ss.assign(assignment)
	}
	for _, id := range update.GetRemovedSessions() {
		ss.unlist(id)
	}
	if update.GetSnapshot() {
		for id := range ss.byID {
			if !listed[id] {
				ss.unlist(id)
			}
		}
	}
	ss.converge()
}

func (ss *sessions) assign(assignment *wire.Assignment) {
	s := ss.byID[assignment.GetSession()]
	if s == nil {
		s = &session{}
		ss.byID[assignment.GetSession()] = s
	}
	s.assignment, s.about = assignment, ss.about(assignment)
	switch order := assignment.GetTermination(); {
	case order.GetLost():
		ss.end(s, Lost, nil)
	case order.GetRevoke():
		ss.end(s, Revoked, nil)
	case order != nil:
		ss.end(s, Stopped, nil)
	case assignment.GetStarted() && !s.started && s.outcome == nil:
		s.outcome = &wire.Outcome{Failure: "it has been started before, and this node does not have it"}
	}
}

func (ss *sessions) unlist(id string) {
	if s := ss.byID[id]; s != nil {
		ss.end(s, Unlisted, nil)
		delete(ss.byID, id)
	}
}

func (ss *sessions) end(s *session, cause Cause, exitCode *int32) {
	if s.outcome != nil {
		return
	}
	if s.outcome = (&wire.Outcome{ExitCode: exitCode}); exitCode == nil {
		s.outcome.Failure = "it was " + string(cause)
	}
	if s.started {
		ss.observe(s, Ended, cause, host.Uptime())
	}
}

// Extend never fails.
func (ss *sessions) Extend(_ context.Context, until time.Duration) error {
	ss.lock()
	defer ss.mu.Unlock()
	now, had := host.Uptime(), ss.leased
	if until <= now {
		return nil
	}
	ss.leased, ss.leaseEnd = true, until
	if ss.config.Observe != nil {
		ss.config.Observe(Event{Kind: Leased, Node: ss.config.Name, At: now, Until: until})
	}
	if ss.watchdog == nil {
		ss.watchdog = time.AfterFunc(until-now, func() { ss.count() })
	}
	ss.watchdog.Reset(until - now)
	if !had {
		ss.converge()
	}
	return nil
}

func (ss *sessions) converge() {
	now, waiting := host.Uptime(), false
	for id, s := range ss.byID {
		scopes := fleet.ScopesOver(id, s.about.Pool, ss.config.Name)
		switch {
		case s.outcome != nil:
		case len(ss.held) > 0 && slices.ContainsFunc(scopes[:], func(scope fleet.Scope) bool { return ss.held[scope] }):
			if s.started && !s.frozen {
				s.frozen = true
				ss.observe(s, Frozen, Held, now)
			}
		case !ss.leased:
			waiting = waiting || s.frozen && s.parked == nil
		case s.parked != nil:
			ss.takeTurn(s, now)
		case !s.started:
			s.started = true
			if ss.claimable && ss.claim == "" {
				ss.claim = fleet.TenantOf(s.assignment.GetSpec().GetPool())
			}
			if s.assignment.GetWarm() {
				ss.bootWarm(s, now)
			} else {
				ss.observe(s, Started, "", now)
			}
		case s.frozen:
			s.frozen = false
			ss.observe(s, Thawed, "", now)
			ss.finishBoot(s)
		}
	}
	if !waiting {
		ss.thawed = ss.applied
	}
	ss.announce()
}

func (ss *sessions) observe(s *session, kind Kind, cause Cause, at time.Duration) {
	if ss.config.Observe == nil {
		return
	}
	event := s.about
	event.Kind, event.Cause, event.At = kind, cause, at
	ss.config.Observe(event)
}

// about interns the pool's name. One process has all the nodes' sessions, and would otherwise spend a pause on
// cache misses that no real node has.
func (ss *sessions) about(assignment *wire.Assignment) Event {
	spec, placement := assignment.GetSpec(), assignment.GetPlacement()
	return Event{
		Node: ss.config.Name, Session: assignment.GetSession(), Pool: unique.Make(spec.GetPool()).Value(), Group: spec.GetGroup(),
		Sensitivity: assignment.GetPool().GetSensitivity(), CPUs: wire.Convert[int](placement.GetCpus()), WarmVM: placement.GetWarmVm(),
	}
}

func (ss *sessions) announce() {
	select {
	case ss.news <- struct{}{}:
	default:
	}
}

// report returns all that the servers have not yet shown that they know.
func (ss *sessions) report() *wire.ReportRequest {
	ss.lock()
	defer ss.mu.Unlock()
	report := &wire.ReportRequest{Progress: &wire.Progress{Frozen: ss.applied, Destroyed: ss.applied, Thawed: ss.thawed}}
	for id, s := range ss.byID {
		if parked := s.parkingNews(); s.outcome != nil || parked != nil || s.started && !s.assignment.GetStarted() && !s.assignment.GetWarm() {
			report.Sessions = append(report.Sessions, &wire.SessionStatus{
				Session: id, Started: s.started, Isolation: ss.config.Isolation, Outcome: s.outcome, Parked: parked,
			})
		}
	}
	return report
}

func (ss *sessions) describe(renewal *wire.RenewRequest) {
	ss.lock()
	defer ss.mu.Unlock()
	renewal.ClaimedBy = ss.claim
}

func (ss *sessions) seen() *wire.Position {
	ss.lock()
	defer ss.mu.Unlock()
	return ss.applied
}

func (ss *sessions) exit(id string, code int32) bool {
	ss.lock()
	defer ss.mu.Unlock()
	s := ss.byID[id]
	if s == nil || !s.alive() || s.frozen {
		return false
	}
	ss.end(s, Exited, &code)
	ss.announce()
	return true
}

func (ss *sessions) destroyAll() {
	ss.lock()
	defer ss.mu.Unlock()
	for _, s := range ss.byID {
		ss.end(s, Revoked, nil)
	}
}

func (ss *sessions) count() (running, frozen int) {
	ss.lock()
	defer ss.mu.Unlock()
	for _, s := range ss.byID {
		switch {
		case !s.alive() || s.assignment.GetWarm():
		case s.frozen:
			frozen++
		default:
			running++
		}
	}
	return running, frozen
}
