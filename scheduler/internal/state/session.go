package state

import (
	"cmp"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/identity"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

// Session is one VM's record, from its creation until it is pruned. See State.preserve before changing one.
type Session struct {
	ID       string
	Sequence uint64
	Spec     *pb.SessionSpec
	// Pool is the pool as it was when the session was placed, and nil until then. Its KeepRunning
	// is set if the pool has had that setting at any time since.
	Pool        *fleet.Pool
	Placement   placement.Placement
	Termination *wire.Termination
	Isolation   string
	ExitCode    *int32
	Reason      string
	// Evidence is as in the API.
	Evidence string

	created, started, ended int64
	endedSequence           uint64
	changedIndex            uint64
	parking                 parking
	phase                   wire.Phase
	pruned                  bool
	// trips counts its stops by each tripwire. It is replaced, never modified.
	trips map[string]uint32
	meter meter
	// timeout is replaced, never modified.
	timeout *wire.Timeout
}

// Pending reports whether the session waits for a node.
func (s *Session) Pending() bool { return s.phase == wire.Phase_PHASE_PENDING }

// Started reports whether the session's command was ever started.
func (s *Session) Started() bool { return s.started != 0 }

// Ended reports whether the session is over. Only one that is lost may still have its cores.
func (s *Session) Ended() bool { return !s.Pending() && s.phase != wire.Phase_PHASE_PLACED }

// Tenant returns the name of the session's tenant.
func (s *Session) Tenant() string { return fleet.TenantOf(s.Spec.GetPool()) }

func (s *Session) scopes() [5]fleet.Scope {
	return fleet.ScopesOver(s.ID, s.Spec.GetPool(), s.Placement.Node)
}

func (s *Session) assignment() *wire.Assignment {
	assignment := spareAssignments.Get().(*wire.Assignment)
	*assignment = wire.Assignment{
		Session:     s.ID,
		Spec:        s.Spec,
		Pool:        s.Pool.Spec,
		Placement:   assignment.Placement.Set(s.Placement),
		Started:     s.Started(),
		Termination: s.Termination,
		Trips:       s.trips,
		Wakes:       s.parking.wakes,
		Waking:      s.Waking(),
		Timeout:     s.timeout,
	}
	return assignment
}

func bySequence(a, b *Session) int { return cmp.Compare(a.Sequence, b.Sequence) }

// Session returns the session with this id, or an error for the caller.
func (s *State) Session(id string) (*Session, error) {
	if session := s.sessions[id]; session != nil {
		return session, nil
	}
	return nil, NoSession(id)
}

// NoSession is the error for an id that names no session, or none that the caller may know of.
func NoSession(id string) error {
	return notFound("session", id, "`bulkhead session list` shows those that are live or ended lately")
}

// Sessions yields, oldest first, those created after a sequence number.
func (s *State) Sessions(after uint64) iter.Seq[*Session] { return s.all.after(after) }

// SessionsBefore yields, newest first, those created before a sequence number, or all for zero.
func (s *State) SessionsBefore(before uint64) iter.Seq[*Session] {
	return func(yield func(*Session) bool) {
		items := s.all.items
		if before != 0 {
			end, _ := slices.BinarySearchFunc(items, &Session{Sequence: before}, bySequence)
			items = items[:end]
		}
		for _, session := range slices.Backward(items) {
			if s.all.member(session) && !yield(session) {
				return
			}
		}
	}
}

// SessionCount counts the sessions that have not been pruned.
func (s *State) SessionCount() int { return len(s.sessions) }

// Pending yields the sessions that wait for a node, oldest first.
func (s *State) Pending() iter.Seq[*Session] { return s.pending.after(0) }

// PendingAfter is Pending from after a sequence number.
func (s *State) PendingAfter(sequence uint64) iter.Seq[*Session] { return s.pending.after(sequence) }

// AnyWaiting reports whether any session waits for a node, or to wake.
func (s *State) AnyWaiting() bool { return s.pending.len()+len(s.waking) > 0 }

// Request says what a pending session needs of a node, by its pool as it is now.
func (s *State) Request(session *Session) placement.Request {
	pool := s.fleet.Pools[session.Spec.GetPool()]
	request := pool.Request(session.ID, session.Spec)
	request.Runtimes = s.drilledRuntimes(pool, session.Spec)
	return request
}

// StateOf returns the word for a session's state. "paused" is not stored: it follows from the holds.
func (s *State) StateOf(session *Session) string {
	switch session.phase {
	case wire.Phase_PHASE_PENDING:
		return api.SessionPending
	case wire.Phase_PHASE_EXITED:
		return api.SessionExited
	case wire.Phase_PHASE_FAILED:
		return api.SessionFailed
	case wire.Phase_PHASE_REVOKED:
		return api.SessionRevoked
	case wire.Phase_PHASE_LOST:
		return api.SessionLost
	}
	switch {
	case session.Termination != nil:
		return api.SessionStopping
	case s.Held(session):
		return api.SessionPaused
	case session.Parked():
		return api.SessionParked
	case session.Started():
		return api.SessionRunning
	}
	return api.SessionStarting
}

// CheckLive refuses an action on a session unless it is starting, running or parked.
func (s *State) CheckLive(session *Session, action string) error {
	action += " session " + session.ID
	switch word := s.StateOf(session); {
	case word == api.SessionStarting || word == api.SessionRunning || word == api.SessionParked:
		return nil
	case s.Held(session) && session.Termination == nil:
		return refuseHeld(action, s.HoldsOver(session))
	case session.Pending():
		return refuse(api.RefusalNotRunning, "cannot %s: it is pending; `bulkhead session explain %s` says why", action, session.ID)
	}
	return refuse(api.RefusalNotRunning, "cannot %s: %s", action, s.Fate(session))
}

// Fate says how a session has ended, or is ending.
func (s *State) Fate(session *Session) string {
	verb := "it is "
	if word := s.StateOf(session); word == api.SessionExited || word == api.SessionFailed {
		verb = "it has "
	}
	if session.phase == wire.Phase_PHASE_REVOKED {
		return "it was " + session.Reason
	}
	if session.Reason == "" {
		return verb + s.StateOf(session)
	}
	return verb + s.StateOf(session) + ": " + session.Reason
}

// Version differs whenever a session, or the set of holds over it, does.
type Version struct {
	changedIndex, newestHold uint64
	holds                    int
}

// VersionOf returns a session's present version.
func (s *State) VersionOf(session *Session) Version {
	version := Version{changedIndex: session.changedIndex}
	for record := range s.covering(session) {
		version.newestHold, version.holds = max(version.newestHold, record.GetSequence()), version.holds+1
	}
	for _, record := range s.supervisionsOver(session) {
		version.newestHold, version.holds = max(version.newestHold, record.GetSequence()), version.holds+1
	}
	return version
}

// IdentityOf returns the session's SPIFFE ID.
func (s *State) IdentityOf(session *Session) (identity.ID, error) {
	domain, err := spiffeid.TrustDomainFromString(s.cluster.GetTrustDomain())
	if err != nil {
		return identity.ID{}, err
	}
	tenant, pool, _ := strings.Cut(session.Spec.GetPool(), "/") // It was one of the fleet's.
	return identity.NewID(domain, tenant, pool, session.ID)
}

// Describe returns a session as the API shows it.
func (s *State) Describe(session *Session) *pb.Session {
	spec := session.Spec
	described := &pb.Session{
		Id:        session.ID,
		State:     s.StateOf(session),
		Pool:      spec.GetPool(),
		Tenant:    session.Tenant(),
		Node:      session.Placement.Node,
		Cpus:      wire.Convert[uint32](session.Placement.CPUs),
		Isolation: session.Isolation,
		Command:   spec.GetCommand(),
		Group:     spec.GetGroup(),
		User:      spec.GetUser(),
		Params:    spec.GetParams(),
		Labels:    spec.GetLabels(),
		ExitCode:  session.ExitCode,
		Reason:    session.Reason,
		Evidence:  session.Evidence,
		Holds:     s.HoldsOver(session),
		CreatedAt: timestamp(session.created),
		StartedAt: timestamp(session.started),
		EndedAt:   timestamp(session.ended),

		Traceparent: spec.GetTraceparent(),
		Nomad:       spec.GetNomad(),
		Drill:       spec.GetDrill(),
		WarmStart:   session.Placement.WarmVM != "",
		ParkedAt:    timestamp(session.parking.since),
		Waking:      session.Waking(),
		ExpiresAt:   s.expiry(session),
	}
	if !session.Ended() {
		described.Supervisions = s.supervisionsOf(spec.GetPool())
	}
	if id, err := s.IdentityOf(session); err == nil {
		described.SpiffeId = id.String()
	}
	pool := session.Pool
	if session.Pending() {
		pool = s.fleet.Pools[spec.GetPool()]
	}
	if pool != nil {
		described.Image, described.Sensitivity = pool.Spec.GetImage(), string(pool.Sensitivity)
		described.Vcpus, described.MemoryMib, described.DiskMib = uint32(pool.VCPUs), uint32(pool.MemoryMiB), uint32(pool.DiskMiB)
	}
	return described
}

func timestamp(unixNano int64) *timestamppb.Timestamp {
	if unixNano == 0 {
		return nil
	}
	return timestamppb.New(time.Unix(0, unixNano))
}
