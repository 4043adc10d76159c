package nodesync

import (
	"context"
	"errors"

	"connectrpc.com/connect"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// reportTraffic takes no node's word: a hostile one could bill its tenants for anything.
func (v *Service) reportTraffic(ctx context.Context, report *wire.TrafficReport) error {
	caller := authz.CallerOf(ctx)
	if !isGateway(ctx) {
		return transport.Errorf(connect.CodePermissionDenied, "only a gateway reports traffic")
	}
	gateway, err := state.Query(v.State, func(s *state.State) (*wire.GatewayRecord, error) {
		if err := caller.CheckGateway(s); err != nil {
			return nil, err
		}
		return caller.Gateway(s)
	})
	if err != nil {
		return err
	}
	if report, err = boundedTraffic(report); err != nil {
		return transport.Errorf(connect.CodeInvalidArgument, "cannot take the report of traffic: %w", err)
	}
	count := &wire.CountTraffic{Gateway: gateway.GetName(), Enrolment: state.GatewayIdentity(gateway).Enrolment, Report: report}
	_, err = v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_CountTraffic{CountTraffic: count}})
	return err
}

// boundedTraffic copies what a gateway may say.
func boundedTraffic(report *wire.TrafficReport) (*wire.TrafficReport, error) {
	copied := &wire.TrafficReport{Mark: &wire.TrafficMark{Run: report.GetMark().GetRun(), Sequence: report.GetMark().GetSequence()}}
	counts := 0
	for _, traffic := range report.GetSessions() {
		if counts += max(len(traffic.GetDestinations()), 1); counts > wire.MaxTrafficCounts {
			return nil, errors.New("it has too many counts")
		}
		if _, _, err := fleet.SplitPool(traffic.GetPool()); err != nil {
			return nil, err
		}
		session := &wire.SessionTraffic{Session: transport.Clip(traffic.GetSession(), maxWordBytes), Pool: traffic.GetPool()}
		for _, used := range traffic.GetDestinations() {
			session.Destinations = append(session.Destinations, &pb.DestinationUsage{
				Destination: transport.Clip(used.GetDestination(), maxWordBytes), BytesSent: used.GetBytesSent(), BytesReceived: used.GetBytesReceived(),
			})
		}
		copied.Sessions = append(copied.Sessions, session)
	}
	return copied, nil
}
