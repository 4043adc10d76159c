package state

import (
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// meter measures a session from its placement to its end. Times are milliseconds of the ledger's clock.
//
// No time passes within a batch, so the rates are set once, at the end of one that touched the session.
type meter struct {
	// clock is nil unless the meter runs.
	clock *holdClock
	// The totals are as of settled, when the clock read clockRead.
	placed, settled, clockRead int64
	coreUS, heldMS, parkedMS   int64
	// bootMS is what unheldMS was when the session started.
	bootMS int64
	// traffic is by destination. It is replaced, never modified.
	traffic []*pb.DestinationUsage

	millicores int32
	// heldAlone is for a hold that the clock knows nothing of: the session's own, or a ramp.
	heldAlone, parked bool
}

// holdClock runs while a pool's sessions on a node are all held, so that a pause visits none of them.
// Meters use only differences between its readings, so it is not in snapshots.
type holdClock struct {
	total, since int64
	running      bool
	meters       int
}

type poolOnNode struct{ pool, node string }

// meterChanges is what a batch has done that can change the rates of sessions that it has not touched.
type meterChanges struct {
	sessions []string
	scopes   []fleet.Scope
}

func (c *meterChanges) noteHolds(scope fleet.Scope, records []*wire.HoldRecord) {
	if scope.Kind == api.ScopeSession {
		c.sessions = append(c.sessions, scope.Name)
	} else if slices.ContainsFunc(records, isRamp) && !slices.Contains(c.scopes, scope) {
		c.scopes = append(c.scopes, scope)
	}
}

// noteCapacity is for isolation, which keeps more or fewer cores idle if the node has changed its shape.
func (c *meterChanges) noteCapacity(node *Node) {
	for id := range node.sessions {
		c.sessions = append(c.sessions, id)
	}
}

func (c *holdClock) read(now int64) int64 {
	if c.running {
		return c.total + now - c.since
	}
	return c.total
}

func (s *State) setHoldClock(key poolOnNode, c *holdClock) {
	scopes := wideScopes(key.pool, key.node)
	c.total, c.since, c.running = c.read(s.ledger.now), s.ledger.now, slices.ContainsFunc(scopes[:], s.stopped)
}

// at returns the meter with its totals brought up to a time.
func (m meter) at(now int64) meter {
	if m.clock == nil {
		return m
	}
	return m.by(m.clock.read(now), now)
}

// by is at, given what the meter's clock reads then.
func (m meter) by(reading, now int64) meter {
	elapsed := now - m.settled
	m.coreUS += int64(m.millicores) * elapsed
	if m.heldAlone {
		m.heldMS += elapsed
	} else {
		m.heldMS += reading - m.clockRead
	}
	if m.parked {
		m.parkedMS += elapsed
	}
	m.settled, m.clockRead = now, reading
	return m
}

// unheldMS is how long the session has been placed and not held.
func (m meter) unheldMS(now int64) int64 {
	if m.clock == nil {
		return 0
	}
	return now - m.placed - m.at(now).heldMS
}

// setMeters is called at the end of each batch. The order in which it visits sessions makes no difference.
func (s *State) setMeters() {
	if s.changes.wideHolds {
		for key, clock := range s.holdClocks {
			s.setHoldClock(key, clock)
		}
	}
	for _, scope := range s.changes.meters.scopes {
		for name := range s.reach(scope) {
			for _, session := range s.nodes[name].sessions {
				if session.in(scope) {
					s.setMeter(session)
				}
			}
		}
	}
	s.setMetersOf(s.changes.sessions, s.changes.meters.sessions)
}

// setMetersOf also sets those of the sessions that share cores with these, or did until now.
func (s *State) setMetersOf(lists ...[]string) {
	shared := map[*Session]bool{}
	for _, ids := range lists {
		for _, id := range ids {
			session := s.sessions[id]
			if session == nil || session.Pool == nil || shared[session] {
				continue
			}
			s.setMeter(session)
			for id, millicores := range s.placer.Shares(session.Placement.Node, session.Pool.Request(id, session.Spec)) {
				member := s.sessions[id]
				if member != session {
					s.setMeter(member)
					shared[member] = true
				}
				member.meter.millicores = int32(millicores)
			}
		}
	}
}

// setMeter sets all but the share of cores, which is left as it is unless the session is parked.
func (s *State) setMeter(session *Session) {
	if session.phase != wire.Phase_PHASE_PLACED {
		return
	}
	s.preserve(session)
	m := &session.meter
	if m.clock == nil {
		s.startMeter(session)
	}
	*m = m.at(s.ledger.now)
	if m.parked, m.heldAlone = session.Parked(), s.heldAlone(session); m.parked {
		m.millicores = 0
	}
}

// startMeter keeps any totals that a snapshot had.
func (s *State) startMeter(session *Session) {
	key, m := poolOnNode{session.Pool.Name, session.Placement.Node}, &session.meter
	if m.clock = s.holdClocks[key]; m.clock == nil {
		m.clock = &holdClock{}
		s.holdClocks[key] = m.clock
		s.setHoldClock(key, m.clock)
	}
	m.clock.meters++
	m.settled, m.clockRead = s.ledger.now, m.clock.read(s.ledger.now)
	if m.placed == 0 {
		m.placed = s.ledger.now
	}
}

// closeMeter writes the final record of a session that has just ended, unless it was never placed.
func (s *State) closeMeter(session *Session) {
	if session.Pool == nil {
		return
	}
	if session.meter.clock == nil { // It was placed in this batch.
		s.startMeter(session)
	}
	s.ledger.write(session.Tenant(), s.usageOf(session, api.UsageFinal, s.ledger.now))
	if session.meter.clock.meters--; session.meter.clock.meters == 0 {
		delete(s.holdClocks, poolOnNode{session.Spec.GetPool(), session.Placement.Node})
	}
	session.meter = meter{}
}

// LiveUsage returns what a session has used up to now, or nil if it is pending or has ended.
func (s *State) LiveUsage(session *Session, now time.Time) *pb.UsageRecord {
	if session.meter.clock == nil {
		return nil
	}
	record := s.usageOf(session, api.UsageLive, max(now.UnixMilli(), s.ledger.now))
	record.Tenant = session.Tenant()
	return record
}

func (s *State) usageOf(session *Session, kind string, now int64) *pb.UsageRecord {
	m, record := session.meter.at(now), s.usageHeading(session, kind)
	record.StartTime, record.EndTime, record.PlacedMs = milliTimestamp(m.placed), milliTimestamp(now), uint64(now-m.placed)
	record.CoreUs, record.MemoryMibMs = uint64(m.coreUS), uint64(record.MemoryMib)*record.PlacedMs
	record.HeldMs, record.ParkedMs, record.Destinations = uint64(m.heldMS), uint64(m.parkedMS), m.traffic
	return record
}

func (s *State) usageHeading(session *Session, kind string) *pb.UsageRecord {
	return &pb.UsageRecord{
		Kind: kind, Session: session.ID, Pool: session.Spec.GetPool(), Labels: session.Spec.GetLabels(), Node: session.Placement.Node,
		State: s.StateOf(session), Drill: session.Spec.GetDrill(), Vcpus: uint32(session.Pool.VCPUs), MemoryMib: uint32(session.Pool.MemoryMiB),
	}
}

func milliTimestamp(unixMilli int64) *timestamppb.Timestamp {
	return timestamppb.New(time.UnixMilli(unixMilli))
}

// recordIn overwrites a record and returns it, or nil if the meter does not run. It needs the meter to be
// settled as of the ledger's time.
func (m meter) recordIn(record *wire.MeterRecord) *wire.MeterRecord {
	if m.clock == nil {
		return nil
	}
	*record = wire.MeterRecord{PlacedUnixMilli: m.placed, CoreUs: m.coreUS, HeldMs: m.heldMS, ParkedMs: m.parkedMS, BootMs: m.bootMS, Destinations: m.traffic}
	return record
}

// restoredMeter does not run until restartMeters.
func restoredMeter(r *wire.MeterRecord) meter {
	return meter{
		placed: r.GetPlacedUnixMilli(), coreUS: r.GetCoreUs(), heldMS: r.GetHeldMs(), parkedMS: r.GetParkedMs(),
		bootMS: r.GetBootMs(), traffic: r.GetDestinations(),
	}
}

func (s *State) restartMeters() {
	var changes meterChanges
	for _, node := range s.nodes {
		changes.noteCapacity(node)
	}
	s.setMetersOf(changes.sessions)
}
