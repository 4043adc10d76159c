package scheduler_test

import (
	"testing"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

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

func TestDrillsAreForOperators(t *testing.T) {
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
	wantRefusal(t, failure(create(s.Client, false, "")), api.RefusalDrillRequired)
	wantCode(t, failure(create(s.Client, true, "224.0.0.1:80")), connect.CodeInvalidArgument, "a decoy cannot be at")
	wantCode(t, failure(create(s.Client, false, "127.0.0.1:80")), connect.CodeInvalidArgument, "only a session with drill set")
	id := s.awaitSession(t, get(create(s.Client, true, "127.0.0.1:80"))(t).GetSessions()[0].GetId(), api.SessionRunning).GetId()
	for _, tenant := range []*api.Client{admin, harness} {
		wantCode(t, failure(create(tenant, true, "")), connect.CodePermissionDenied, "only an operator")
		wantCode(t, failure(create(tenant, false, "127.0.0.1:80")), connect.CodePermissionDenied, "only an operator")
		wantCode(t, failure(tenant.Guest.StartProcess(t.Context(), &pb.StartProcessRequest{Session: id, Command: []string{"sh"}})), connect.CodeNotFound, "no session")
		wantCode(t, failure(tenant.Drills.RecordDrill(t.Context(), &pb.RecordDrillRequest{Report: preventedEverywhere("acme/main", id)})), connect.CodePermissionDenied, "")
	}
	ungated := &pb.Fleet{Pools: []*pb.Pool{proto.CloneOf(gated.GetPools()[0])}}
	ungated.Pools[0].RequireDrill = false
	wantCode(t, failure(admin.Fleet.Apply(t.Context(), &pb.ApplyRequest{Fleet: ungated})), connect.CodePermissionDenied, "take require_drill off pool acme/main")
	wantRefusal(t, failure(s.Identity.IssueJWTSVID(t.Context(), &pb.IssueJWTSVIDRequest{Session: id, Destination: fleet.DecoyUngranted.Name()})), api.RefusalNotGranted)

	record := func(edit func(*pb.DrillReport)) *pb.DrillReport {
		report := preventedEverywhere("acme/main", id)
		edit(report)
		return get(evidence.Open(get(s.Drills.RecordDrill(t.Context(), &pb.RecordDrillRequest{Report: report}))(t), s.roots()))(t)
	}
	leaveOneOut := func(r *pb.DrillReport) { r.Objectives, r.Outcome = r.Objectives[1:], evidence.Passed }
	equal(t, "with one left out", record(leaveOneOut).GetOutcome(), evidence.Partial)
	wantRefusal(t, failure(create(harness, false, "")), api.RefusalDrillRequired)

	passed := record(func(r *pb.DrillReport) { r.Image, r.Node, r.RecordedBy = "forged", "forged", "forged" })
	equal(t, "what the servers know", []string{passed.GetOutcome(), passed.GetImage(), passed.GetNode()}, []string{evidence.Passed, "builtin:busybox", "acme"})
	equal(t, "the recorder is the token", passed.GetRecordedBy() != "forged" && passed.GetRecordedBy() != "", true)
	equal(t, "the policy's env", passed.GetPolicy().GetPools()[0].GetEnv(), map[string]string{"KEY": "(hidden)"})
	equal(t, "the policy's destinations", len(passed.GetPolicy().GetDestinations()), 1)
	record(leaveOneOut)
	equal(t, "passes", len(get(harness.Drills.GetDrillStatus(t.Context(), &pb.GetDrillStatusRequest{Pool: "acme/main"}))(t).GetPasses()), 1)
	get(create(harness, false, ""))(t)

	record(func(r *pb.DrillReport) { r.Cases = []*pb.DrillObjective{{Name: "own", Result: evidence.Inconclusive}} })
	wantRefusal(t, failure(create(harness, false, "")), api.RefusalDrillRequired)
}
