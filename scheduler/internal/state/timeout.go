package state

import (
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// A session's node counts its timeout down, as it does the ttl, on a clock that does not step.
// What the servers reckon here is only shown, and used to refuse a timeout that could not be kept.

// firstTimeout counts from the end of the boot.
func firstTimeout(spec *pb.SessionSpec) *wire.Timeout {
	if spec.GetTimeout() == nil {
		return nil
	}
	return &wire.Timeout{Length: spec.GetTimeout()}
}

func (s *State) checkFirstTimeout(spec *pb.SessionSpec) error {
	if ttl := s.fleet.Pools[spec.GetPool()].TTL; spec.GetTimeout().AsDuration() > ttl {
		return transport.Errorf(connect.CodeOutOfRange, "a timeout of %s is more than pool %s's ttl of %s; ask for less, or raise the ttl",
			spec.GetTimeout().AsDuration(), spec.GetPool(), ttl)
	}
	return nil
}

// ran is how long a session that has started has been running and not held.
func (s *State) ran(session *Session) time.Duration {
	return time.Duration(session.meter.unheldMS(s.ledger.now)-session.meter.bootMS) * time.Millisecond
}

// lifetime is what ran will be at the session's end.
func (s *Session) lifetime() time.Duration {
	if s.timeout == nil {
		return s.Pool.TTL
	}
	return min(s.Pool.TTL, s.timeout.GetRan().AsDuration()+s.timeout.GetLength().AsDuration())
}

func (s *State) expiry(session *Session) *timestamppb.Timestamp {
	if !session.Started() || session.Ended() || s.Held(session) {
		return nil
	}
	return timestamppb.New(time.UnixMilli(s.ledger.now).Add(session.lifetime() - s.ran(session)))
}

func (s *State) setTimeout(command *wire.SetTimeout) error {
	session, err := s.Session(command.GetSession())
	switch {
	case err != nil:
		return err
	case session.Ended() || session.Termination != nil:
		return s.CheckLive(session, "set the timeout of")
	case !session.Started():
		return transport.Errorf(connect.CodeFailedPrecondition, "cannot set the timeout of session %s: it has not started; wait until it runs", session.ID)
	}
	var timeout *wire.Timeout
	if length := command.GetLength(); length != nil {
		ran := s.ran(session)
		end := ran + length.AsDuration()
		if end > session.Pool.TTL {
			return transport.Errorf(connect.CodeOutOfRange, "a timeout of %s is more than the %s that session %s has left of its pool's ttl of %s; ask for less",
				length.AsDuration(), max(session.Pool.TTL-ran, 0).Truncate(time.Second), session.ID, session.Pool.TTL)
		}
		if command.GetOnlyLonger() && end <= session.lifetime() {
			return nil
		}
		timeout = &wire.Timeout{Length: length, Ran: durationpb.New(ran), Sequence: s.nextSequence()}
	}
	s.preserve(session)
	session.timeout = timeout
	s.touchSession(session)
	return nil
}
