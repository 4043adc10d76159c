package nodesync

import (
	"context"
	"crypto/sha256"
	"encoding/base32"
	"fmt"
	"strings"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/trip"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/receipt"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	// Of one node's or gateway's trips, each second. More stops wait, where they are enforced already.
	// More that were only logged are left to the audit trail.
	stopRate, stopBurst     = 20, 256
	loggedRate, loggedBurst = 1, 64
	// tripTimeout outlasts the reporter's patience: a stop that it reports again is no news, and the operator would never be told.
	tripTimeout = time.Minute
)

// reportTrips puts stops in the log. Trips that were only logged stay out of it.
func (v *Service) reportTrips(ctx context.Context, reports []*wire.TripReport) error {
	if len(reports) > trip.MaxPerReport {
		return transport.Errorf(connect.CodeInvalidArgument, "a report has %d trips; send at most %d at once", len(reports), trip.MaxPerReport)
	}
	caller := authz.CallerOf(ctx)
	allowance, stops := v.allowanceOf(caller.Holder()), &wire.TakeTrips{Reporter: caller.Holder(), Margin: durationpb.New(receipt.Margin)}
	logged, err := state.Query(v.State, func(s *state.State) (logged []*pb.Trip, err error) {
		if err = caller.CheckGateway(s); !isGateway(ctx) {
			_, err = caller.Node(s)
		}
		for _, report := range reports {
			switch report = boundedTrip(caller.Holder(), report); {
			case err != nil || !s.TripIsNews(caller.Holder(), report):
			case report.GetStopped():
				stops.Trips = append(stops.Trips, report)
			case allowance.loggedTrips.Allow():
				logged = append(logged, s.DescribeTrip(caller.Holder(), report, time.Now()))
			}
		}
		return logged, err
	})
	v.announceTrips(logged)
	if len(stops.Trips) == 0 {
		return err
	}
	if !allowance.stops.AllowN(time.Now(), len(stops.Trips)) {
		return transport.Errorf(connect.CodeResourceExhausted, "%s reports too many trips; the servers take %d a second", caller.Holder(), stopRate)
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), tripTimeout)
	defer cancel()
	result, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_TakeTrips{TakeTrips: stops}})
	v.announceTrips(result.Trips)
	return err
}

func (v *Service) announceTrips(trips []*pb.Trip) {
	for _, one := range trips {
		v.Tripped(one)
	}
}

// boundedTrip copies what a reporter may say. The id covers all that makes a trip a new one, so that
// no reporter can have a hold mistaken for the repeat of another.
func boundedTrip(reporter string, report *wire.TripReport) *wire.TripReport {
	id := sha256.Sum256(fmt.Appendf(nil, "%q %d %t",
		[]string{reporter, report.GetId(), report.GetSession(), report.GetTripwire()}, report.GetRound(), report.GetStopped()))
	return &wire.TripReport{
		Id: strings.ToLower(base32.StdEncoding.EncodeToString(id[:10])), Session: report.GetSession(), Tripwire: report.GetTripwire(),
		Stopped: report.GetStopped(), Round: report.GetRound(), Reason: audit.Printable(report.GetReason(), trip.MaxReasonBytes),
	}
}
