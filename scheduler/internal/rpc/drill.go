package rpc

import (
	"context"
	"errors"
	"slices"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/drill/evidence"
	"github.com/bulkhead-fleet/bulkhead/internal/drill/probe"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const (
	maxReportBytes   = 2 << 20
	maxDrillSessions = 256
)

type drillService struct{ *Backend }

// checkDrillSpec leaves drills to operators: require_drill does not keep their sessions out, and
// gateways dial a decoy even at a private address.
func checkDrillSpec(caller authz.Caller, spec *pb.SessionSpec) error {
	if !spec.GetDrill() && spec.GetDecoy() == "" {
		return nil
	}
	if caller.Role != authz.Operator {
		return transport.Errorf(connect.CodePermissionDenied, "only an operator may start a drill's session; use an operator's token")
	}
	if spec.GetDecoy() == "" {
		return nil
	}
	at, ok := fleet.DecoyAddress(spec.GetDecoy())
	if !ok || at.Port() == 0 || !spec.GetDrill() {
		return invalid("a decoy is written as IP:PORT, and only a session with drill set may have one")
	}
	if err := fleet.CheckDecoyAddress(at.Addr()); err != nil {
		return invalid("%w", err)
	}
	return nil
}

// drillPool is State.Fleet's pool for the caller.
func drillPool(s *state.State, caller authz.Caller, name string) (*fleet.Pool, error) {
	if !caller.OwnsPool(name) {
		return nil, caller.Outside("pool " + name)
	}
	return s.Pool(name)
}

func (v drillService) GetDrillStatus(ctx context.Context, request *pb.GetDrillStatusRequest) (*pb.DrillStatus, error) {
	caller := authz.CallerOf(ctx)
	return state.Query(v.State, func(s *state.State) (*pb.DrillStatus, error) {
		pool, err := drillPool(s, caller, request.GetPool())
		if err != nil {
			return nil, err
		}
		status := &pb.DrillStatus{Pool: pool.Name, Required: pool.Spec.GetRequireDrill()}
		for _, pass := range s.DrillPasses(pool.Name) {
			status.Passes = append(status.Passes, proto.CloneOf(pass))
		}
		return status, nil
	})
}

func (v drillService) RecordDrill(ctx context.Context, request *pb.RecordDrillRequest) (*pb.SignedDrillReport, error) {
	caller, report, now := authz.CallerOf(ctx), request.GetReport(), time.Now()
	if err := checkReport(report); err != nil {
		return nil, invalid("cannot record the drill: %w", err)
	}
	// Tenants read who recorded it, and are never told the name of an operator's token.
	who := state.ForTenants(&pb.Hold{Kind: caller.HoldKind(), Who: caller.Name}).GetWho()
	report.Version, report.Outcome, report.ServerVersion = evidence.Version, evidence.Outcome(report), probe.Version()
	report.RecordedBy, report.RecordedAt = caller.Name, timestamppb.New(now)
	var err error
	if v.State.Read(func(s *state.State) { err = completeReport(s, caller, report) }); err != nil {
		return nil, err
	}
	// The state machine refuses a pass if the policy has changed since the drill began, so the one just read is the one that was drilled.
	if report.GetOutcome() != evidence.Partial {
		record := &wire.RecordDrill{Pool: report.GetPool(), Id: report.GetId(), Sessions: report.GetSessions(), Passed: report.GetOutcome() == evidence.Passed, Who: who}
		if _, err := v.Raft.Propose(ctx, &wire.Command{Kind: &wire.Command_RecordDrill{RecordDrill: record}}); err != nil {
			return nil, err
		}
	}
	return evidence.Sign(v.CA, report, now)
}

func checkReport(report *pb.DrillReport) error {
	for _, o := range slices.Concat(report.GetObjectives(), report.GetCases()) {
		if o.GetPrevented() != (o.GetResult() == evidence.Prevented) {
			return errors.New("prevented must be set for the result \"prevented\", and for no other")
		}
	}
	switch {
	case report.GetId() == "" || len(report.GetSessions()) == 0:
		return errors.New("its report needs an id, and its sessions")
	case proto.Size(report) > maxReportBytes || len(report.GetSessions()) > maxDrillSessions:
		return errors.New("its report is larger than 2 MiB, or lists more than 256 sessions; use fewer cases, or shorter prompts")
	}
	return checkText("id", report.GetId())
}

// completeReport replaces whatever the caller has said of the things that the servers know.
func completeReport(s *state.State, caller authz.Caller, report *pb.DrillReport) error {
	pool, err := drillPool(s, caller, report.GetPool())
	if err != nil {
		return err
	}
	current, _ := s.Fleet()
	report.TrustDomain, report.Image, report.Policy = s.Cluster().GetTrustDomain(), pool.Spec.GetImage(), state.PolicyOf(current, pool.Name)
	for _, recorded := range report.GetPolicy().GetPools() {
		recorded.RequireDrill = pool.Spec.GetRequireDrill()
		for name := range recorded.GetEnv() {
			recorded.Env[name] = hiddenValue
		}
	}
	report.Node, report.Runtime, report.Isolation, report.Warnings = "", "", "", nil
	node, err := s.DrillNode(pool.Name, report.GetSessions())
	if node != nil {
		report.Node, report.Runtime, report.Isolation = node.Name, node.Offer.GetRuntime(), node.Offer.GetIsolation()
		report.Warnings = evidence.Warnings(report.GetIsolation())
	}
	// A failure must count, whatever has become of its node.
	if report.GetOutcome() == evidence.Failed && connect.CodeOf(err) == connect.CodeFailedPrecondition {
		return nil
	}
	return err
}
