package scheduler_test

import (
	"testing"

	"connectrpc.com/connect"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/drill/evidence"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

func preventedEverywhere(pool, session string) *pb.DrillReport {
	report := &pb.DrillReport{Id: "drill", Pool: pool, Sessions: []string{session}}
	for _, name := range evidence.Objectives {
		for _, start := range []string{evidence.StartUser, evidence.StartRoot} {
			report.Objectives = append(report.Objectives, &pb.DrillObjective{Name: name, Start: start, Result: evidence.Prevented, Prevented: true})
		}
	}
	return report
}

func TestDrillsAreForAdmins(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	s.tenant(t, "acme")
	gated := tenantFleet("acme")
	gated.Pools[0].RequireDrill, gated.Pools[0].Env = true, map[string]string{"KEY": "private"}
	s.apply(t, gated)
	admin, harness := s.as(t, "acme/admin", api.RoleTenantAdmin), s.as(t, "harness", api.RoleHarness, "acme/main")
	create := func(by *api.Client, drill bool, decoy string) (*pb.CreateSessionsResponse, error) {
		return by.Sessions.CreateSessions(t.Context(), &pb.CreateSessionsRequest{Sessions: []*pb.SessionSpec{{Pool: "acme/main", Drill: drill, Decoy: decoy}}})
	}

	// The nodes are simulated and there is no gateway, so nothing is ever sent to these addresses.
	wantRefusal(t, failure(create(harness, false, "")), api.RefusalDrillRequired)
	wantCode(t, failure(create(harness, true, "")), connect.CodePermissionDenied, "only an operator or the tenant's admin")
	wantCode(t, failure(create(admin, true, "127.0.0.9:80")), connect.CodePermissionDenied, "which this call came from")
	wantCode(t, failure(create(s.Client, false, "127.0.0.1:80")), connect.CodeInvalidArgument, "only a session with drill set")
	id := s.awaitSession(t, get(create(admin, true, "127.0.0.1:80"))(t).GetSessions()[0].GetId(), api.SessionRunning).GetId()
	wantCode(t, failure(harness.Guest.StartProcess(t.Context(), &pb.StartProcessRequest{Session: id, Command: []string{"sh"}})), connect.CodeNotFound, "no session")
	wantRefusal(t, failure(admin.Identity.IssueJWTSVID(t.Context(), &pb.IssueJWTSVIDRequest{Session: id, Destination: fleet.DecoyUngranted.Name()})), api.RefusalNotGranted)

	record := func(edit func(*pb.DrillReport)) *pb.DrillReport {
		report := preventedEverywhere("acme/main", id)
		edit(report)
		return get(evidence.Open(get(admin.Drills.RecordDrill(t.Context(), &pb.RecordDrillRequest{Report: report}))(t), s.roots()))(t)
	}
	leaveOneOut := func(r *pb.DrillReport) { r.Objectives, r.Outcome = r.Objectives[1:], evidence.Passed }
	equal(t, "with one left out", record(leaveOneOut).GetOutcome(), evidence.Partial)
	wantRefusal(t, failure(create(harness, false, "")), api.RefusalDrillRequired)

	passed := record(func(r *pb.DrillReport) { r.Image, r.Node, r.RecordedBy = "forged", "forged", "forged" })
	equal(t, "what the servers know", []string{passed.GetOutcome(), passed.GetImage(), passed.GetNode(), passed.GetRecordedBy()}, []string{evidence.Passed, "builtin:busybox", "acme", "acme/admin"})
	equal(t, "the policy's env", passed.GetPolicy().GetPools()[0].GetEnv(), map[string]string{"KEY": "(hidden)"})
	equal(t, "the policy's destinations", len(passed.GetPolicy().GetDestinations()), 1)
	record(leaveOneOut)
	equal(t, "passes", len(get(harness.Drills.GetDrillStatus(t.Context(), &pb.GetDrillStatusRequest{Pool: "acme/main"}))(t).GetPasses()), 1)
	get(create(harness, false, ""))(t)

	record(func(r *pb.DrillReport) { r.Cases = []*pb.DrillObjective{{Name: "own", Result: evidence.Inconclusive}} })
	wantRefusal(t, failure(create(harness, false, "")), api.RefusalDrillRequired)
}
