package scheduler

import (
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// tripped tells the operator of a trip that has been acted on.
func (s *server) tripped(trip *pb.Trip) {
	s.monitor.Tripped(trip)
	s.webhook.Send(trip)
	s.Log.Warn().Str("event", "tripwire").Str("session", trip.GetSession()).Str("pool", trip.GetPool()).Str("tripwire", trip.GetTripwire()).
		Str("action", trip.GetAction()).Str("seen_by", trip.GetSeenBy()).Str("receipt", trip.GetReceipt()).Msg(trip.GetReason())
}
