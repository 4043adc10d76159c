package state

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"slices"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

const (
	// countedRuns of a gateway are remembered, since the last report of one may arrive after the first of the next.
	countedRuns = 8
	// maxMeteredDestinations bounds a meter, whose session's grants may change any number of times.
	maxMeteredDestinations = 256
)

// countTraffic ignores a report that it has counted before.
func (s *State) countTraffic(command *wire.CountTraffic) error {
	gateway, mark := s.gateways[command.GetGateway()], command.GetReport().GetMark()
	if gateway == nil || gateway.GetRevoked() || GatewayIdentity(gateway).Enrolment != command.GetEnrolment() {
		return transport.Errorf(connect.CodeAborted, "gateway %s was revoked or removed meanwhile", command.GetGateway())
	}
	sameRun := func(counted *wire.TrafficMark) bool { return counted.GetRun() == mark.GetRun() }
	if at := slices.IndexFunc(gateway.GetCounted(), sameRun); mark == nil || at >= 0 && mark.GetSequence() <= gateway.Counted[at].GetSequence() {
		return nil
	}
	gateway = proto.CloneOf(gateway)
	gateway.Counted = append(slices.DeleteFunc(gateway.Counted, sameRun), mark)
	gateway.Counted = gateway.Counted[max(len(gateway.Counted)-countedRuns, 0):]
	s.gateways[gateway.GetName()] = gateway // Nothing that a gateway follows has changed.

	for _, traffic := range command.GetReport().GetSessions() {
		s.countSessionTraffic(traffic, mark)
	}
	return nil
}

// countSessionTraffic gives what a meter cannot take a record of its own, since no record ever changes.
func (s *State) countSessionTraffic(traffic *wire.SessionTraffic, mark *wire.TrafficMark) {
	session := s.sessions[traffic.GetSession()]
	record := &pb.UsageRecord{Kind: api.UsageTraffic, Session: traffic.GetSession(), Pool: traffic.GetPool()}
	if session != nil && session.Pool != nil {
		if sum := addTraffic(session.meter.traffic, traffic); !session.Ended() && len(sum) <= maxMeteredDestinations {
			s.preserve(session)
			session.meter.traffic = sum
			return
		}
		record = s.usageHeading(session, api.UsageTraffic)
	}
	// No gateway can open accounts without end.
	if tenant := fleet.TenantOf(record.Pool); s.fleet.Tenants[tenant] != nil || s.ledger.accounts[tenant] != nil {
		// A report that a restore has counted again gets the same id. The hash hides how busy the gateway is.
		digest := sha256.Sum256(fmt.Append(nil, mark.GetRun(), mark.GetSequence()))
		record.Id = fmt.Sprintf("%s.%x", record.Session, digest[:8])
		record.EndTime, record.Destinations = milliTimestamp(s.ledger.now), addTraffic(nil, traffic)
		s.ledger.write(tenant, record)
	}
}

func addTraffic(before []*pb.DestinationUsage, more *wire.SessionTraffic) []*pb.DestinationUsage {
	sum := slices.Clone(before)
	for _, used := range more.GetDestinations() {
		name := used.GetDestination()
		at, found := slices.BinarySearchFunc(sum, name, func(d *pb.DestinationUsage, name string) int { return cmp.Compare(d.GetDestination(), name) })
		if !found {
			sum = slices.Insert(sum, at, nil)
		}
		sum[at] = &pb.DestinationUsage{
			Destination: name, BytesSent: sum[at].GetBytesSent() + used.GetBytesSent(), BytesReceived: sum[at].GetBytesReceived() + used.GetBytesReceived(),
		}
	}
	return sum
}
