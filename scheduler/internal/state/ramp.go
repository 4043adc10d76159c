package state

import (
	"fmt"
	"iter"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// Ramps yields the holds of gradual resumes, in no order.
func (s *State) Ramps() iter.Seq[*wire.HoldRecord] {
	return func(yield func(*wire.HoldRecord) bool) {
		for scope := range s.ramping {
			for _, record := range s.holds[scope] {
				if record.GetRamp() != nil && !yield(record) {
					return
				}
			}
		}
	}
}

func isRamp(record *wire.HoldRecord) bool { return record.GetRamp() != nil }

func coversAll(record *wire.HoldRecord) bool { return !isRamp(record) }

// covers reports whether a hold on one of the session's scopes applies to it. Only a ramp may not.
func covers(record *wire.HoldRecord, session *Session) bool {
	ramp := record.GetRamp()
	return ramp == nil || ramp.GetWatermark() < session.Sequence && session.Sequence <= ramp.GetLast()
}

// beginRamp holds what the lifted holds did, so that a ramp whose rate is changed goes on where it was.
// Later sessions are not its business, or it might never end.
func (s *State) beginRamp(command *wire.LiftHolds, lifted []*wire.HoldRecord) *pb.Hold {
	ramp := &wire.Ramp{Watermark: s.sequence, Rate: command.GetRate(), Kind: command.GetTicket().GetKind()}
	for _, record := range lifted {
		if earlier := record.GetRamp(); earlier != nil {
			ramp.Watermark, ramp.Last = min(ramp.Watermark, earlier.GetWatermark()), max(ramp.Last, earlier.GetLast())
		} else {
			ramp.Watermark, ramp.Last = 0, s.sequence
		}
	}
	hold := &pb.Hold{
		Id: command.GetRamp(), Scope: command.GetScope(), Action: api.ActionResume, Kind: api.HoldRamp,
		Who: command.GetTicket().GetWho(), Reason: fmt.Sprintf("gradually, %d a second", ramp.Rate), CreatedAt: timestamp(s.now),
	}
	s.keepHold(&wire.HoldRecord{Sequence: s.nextSequence(), Hold: hold, Ramp: ramp})
	return hold
}

// advanceRamp lets the oldest sessions go, and lifts the ramp with the last of them.
func (s *State) advanceRamp(command *wire.AdvanceRamp) {
	scope := fleet.ScopeOf(command.GetScope())
	at := slices.IndexFunc(s.holds[scope], func(record *wire.HoldRecord) bool {
		return isRamp(record) && record.GetSequence() == command.GetSequence() && record.GetRamp().GetWatermark() == command.GetWatermark()
	})
	if at < 0 {
		return
	}
	record := proto.CloneOf(s.holds[scope][at])
	s.holds[scope][at] = record
	ramp, left, done, nodes := record.GetRamp(), command.GetSessions(), true, map[string]int{}
	for session := range s.Sessions(ramp.GetWatermark()) {
		if session.Sequence > ramp.GetLast() {
			break
		}
		if !session.in(scope) {
			continue
		}
		if s.takesTurn(session, record) {
			if done = left > 0; !done {
				break
			}
			left--
		}
		ramp.Watermark = session.Sequence
		if !session.Ended() {
			s.changes.sessions = append(s.changes.sessions, session.ID)
		}
		if session.onNode() {
			s.touchNode(s.nodes[session.Placement.Node])
			nodes[session.Placement.Node]++
		}
	}
	if done {
		s.dropHolds(scope, record)
	}
	s.stopOverdue(nodes)
}

// takesTurn spends no time on a session that the resume was never going to let run. One that was
// paused since does take its turn, or a short pause would be a way round the rate.
func (s *State) takesTurn(session *Session, ramp *wire.HoldRecord) bool {
	for record := range s.covering(session) {
		if !isRamp(record) && record.GetSequence() < ramp.GetSequence() {
			return false
		}
	}
	return !session.Ended() && session.Termination == nil
}
