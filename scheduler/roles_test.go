package scheduler_test

import (
	"crypto/tls"
	"fmt"
	"path"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/pki"
	private "github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

// admitted restates the policy by caller, where the table goes by procedure, so that widening the
// table takes a second, deliberate edit. Every request is aimed at tenant acme and its pool main.
var admitted = func() map[string][]string {
	const (
		anyToken = " GetBundle GetOwnToken GetReceipt "
		read     = " SearchAudit TailAudit ListArtifacts GetArtifact GetFleet GetFleetStatus GetSession ListSessions WatchSessions ExplainSession ListWarmPools ListHolds ListReceipts GetDrillStatus "
		readAll  = read + "ExportAudit CheckAuditManifest ListTokens GetNode ListNodes ListJoinTokens ListServers ListGateways "
		run      = " DownloadArtifact CreateSessions StopSession StartProcess AttachProcess WriteStdin SignalProcess ResizeTerminal Upload Download Forward Wake PutSecret ListSecrets DeleteSecret " +
			"SetSessionTimeout ListProcesses ReadFile WriteFile StatFile ListDirectory MakeDirectory MoveFile RemoveFile "
		identity = " IssueX509SVID IssueJWTSVID "
		admin    = anyToken + read + run + identity + "ApproveArtifact RejectArtifact Introspect WatchRevocations Pause Resume Revoke Apply DeletePool CreateToken ListTokens RevokeToken "
	)
	callers := map[string][]string{}
	for caller, methods := range map[string]string{
		"no token": "GetBundle Join Admit",
		"an operator": admin + readAll + "RecordDrill DeleteTenant ConfirmToken CreateJoinToken RevokeJoinToken RemoveNode DrainNode CancelDrain ReleaseNode " +
			"CreateServerToken RemoveServer TransferLeadership Backup ConfirmNode RotateKeys CreateGatewayToken DrainGateway ConfirmGateway RevokeGateway RemoveGateway",
		"on-call":                   anyToken + readAll + "Pause Resume",
		"a stopper":                 anyToken + "Pause",
		"an auditor":                anyToken + readAll + "ListSecrets",
		"the tenant's admin":        admin,
		"the tenant's harness":      anyToken + read + run + "Pause Resume",
		"the tenant's stopper":      anyToken + "Pause",
		"the tenant's auditor":      anyToken + read + "ListTokens ListSecrets",
		"the tenant's verifier":     "GetBundle GetOwnToken Introspect WatchRevocations",
		"another tenant's verifier": "GetBundle GetOwnToken",
		// These name nothing, and so are answered from the caller's own part of the fleet.
		"another tenant's admin": "GetArtifact DownloadArtifact ApproveArtifact RejectArtifact GetBundle GetOwnToken GetFleet GetFleetStatus ListTokens ListHolds ListReceipts",
		"another pool's harness": "GetArtifact DownloadArtifact GetBundle GetOwnToken GetFleet GetFleetStatus ListHolds ListReceipts",
		"a suspended operator":   anyToken + "Pause",
		"a suspended auditor":    anyToken,
		"a node":                 identity + "AdmitTask GetBundle RenewCertificate Register Follow Renew Report ShipTrail ConfirmErasure",
		"a gateway":              identity + "GetBundle RenewCertificate Register Follow Renew Report ShipTrail",
	} {
		callers[caller] = strings.Fields(methods)
	}
	// A request for approval is named only by its id, which to another tenant is no one's.
	const follow, decide = "GetApproval ListApprovals WatchApprovals ", "GetApproval Approve Deny "
	const supervise = follow + decide + "Supervise Unsupervise"
	for caller, methods := range map[string]string{
		"an operator": supervise, "on-call": supervise, "the tenant's admin": supervise, "the tenant's harness": follow,
		"another tenant's admin": decide, "another pool's harness": "GetApproval", "a gateway": "Ask",
	} {
		callers[caller] = append(callers[caller], strings.Fields(methods)...)
	}
	const see, capture = "ListExceptions ListEvidence ListUsage ListLiveUsage ", "CaptureSession FetchEvidence "
	for caller, methods := range map[string]string{
		"an operator": see + capture + "DeleteEvidence", "on-call": see + capture, "the tenant's admin": see + capture,
		"an auditor": see, "the tenant's auditor": see,
	} {
		callers[caller] = append(callers[caller], strings.Fields(methods)...)
	}
	return callers
}()

// driverMethods are a node's for its own Nomad sessions alone, as TestADriverReachesOnlyItsOwnTasks shows.
var driverMethods = strings.Fields("GetSession WatchSessions StopSession StartProcess AttachProcess WriteStdin SignalProcess ResizeTerminal")

// admittedToNone are for servers alone, or are served by nodes.
var admittedToNone = []string{"ListTrailHeads", "PutTrail", "GetTrail", "Status", "ReadIndex", "Rescue", "Beckon", "ReadArtifact"}

// target is what requests are aimed at.
type target struct{ tenant, pool, session, receipt, destination string }

// request names the target wherever a method can. It asks for nothing that would change a later
// answer, provided that the session has ended and its pool has another.
func (at target) request(t *testing.T, method string) proto.Message {
	switch method {
	case "Apply":
		return &pb.ApplyRequest{Fleet: &pb.Fleet{Pools: []*pb.Pool{newPool(at.tenant, "new")}}, DryRun: true}
	case "ListArtifacts":
		return &pb.ListArtifactsRequest{Pool: at.pool}
	case "SearchAudit":
		return &pb.SearchAuditRequest{Pool: at.pool}
	case "TailAudit":
		return &pb.TailAuditRequest{Filter: &pb.SearchAuditRequest{Pool: at.pool}}
	case "DeletePool":
		return &pb.DeletePoolRequest{Pool: at.pool}
	case "GetDrillStatus":
		return &pb.GetDrillStatusRequest{Pool: at.pool}
	case "RecordDrill":
		return &pb.RecordDrillRequest{Report: &pb.DrillReport{Id: "drill", Pool: at.pool, Sessions: []string{at.session}}}
	case "DeleteTenant":
		return &pb.DeleteTenantRequest{Tenant: at.tenant}
	case "CreateSessions":
		return &pb.CreateSessionsRequest{Sessions: []*pb.SessionSpec{{Pool: at.pool}}}
	case "ListWarmPools":
		return &pb.ListWarmPoolsRequest{Pool: at.pool}
	case "ListSessions", "WatchSessions":
		return &pb.ListSessionsRequest{Filter: &pb.SessionFilter{Pool: at.pool}}
	// All of these have the session as their first field.
	case "GetSession", "ExplainSession", "StopSession", "SetSessionTimeout",
		"ListProcesses", "ReadFile", "WriteFile", "StatFile", "ListDirectory", "MakeDirectory", "MoveFile", "RemoveFile",
		"StartProcess", "AttachProcess", "WriteStdin", "SignalProcess", "ResizeTerminal", "Upload", "Download", "Forward", "Wake":
		return &pb.GetSessionRequest{Id: at.session}
	case "ListApprovals", "WatchApprovals":
		return &pb.ListApprovalsRequest{Filter: &pb.ApprovalFilter{Pool: at.pool}}
	case "CaptureSession", "ListEvidence", "FetchEvidence", "DeleteEvidence":
		return &pb.EvidenceRequest{Session: at.session}
	case "ListUsage", "ListLiveUsage":
		return &pb.ListUsageRequest{Filter: &pb.UsageFilter{Pool: at.pool}}
	case "ListExceptions":
		return &pb.ListExceptionsRequest{Tenant: at.tenant}
	case "Pause", "Resume", "Revoke", "Supervise", "Unsupervise":
		return noWait(stopOf(api.ScopeSession, at.session))
	case "GetReceipt":
		return &pb.GetReceiptRequest{Id: at.receipt, Wait: durationpb.New(0)}
	case "IssueX509SVID":
		return &pb.IssueX509SVIDRequest{Session: at.session, Destination: at.destination, Csr: string(get(pki.NewCSR(get(pki.NewKey())(t)))(t))}
	case "IssueJWTSVID":
		return &pb.IssueJWTSVIDRequest{Session: at.session, Destination: at.destination}
	case "PutSecret", "DeleteSecret":
		return &pb.DeleteSecretRequest{Name: at.tenant + "/key", Session: at.session}
	case "ListSecrets":
		return &pb.ListSecretsRequest{Tenant: at.tenant, Session: at.session}
	case "Introspect":
		return &pb.IntrospectRequest{Destination: at.tenant + "/" + at.destination, Token: "none"}
	case "WatchRevocations":
		return &pb.WatchRevocationsRequest{Destination: at.tenant + "/" + at.destination}
	case "CreateToken":
		return &pb.CreateTokenRequest{Name: "spare", Role: api.RoleAuditor, Tenant: at.tenant}
	case "RevokeToken":
		return &pb.RevokeTokenRequest{Name: at.tenant + "/spare"}
	}
	return &emptypb.Empty{}
}

func noWait(request *pb.StopRequest) *pb.StopRequest {
	request.Wait = durationpb.New(0)
	return request
}

// methodsOf returns every method of these protobuf packages' services, by procedure.
func methodsOf(packages ...protoreflect.FullName) map[string]protoreflect.MethodDescriptor {
	methods := map[string]protoreflect.MethodDescriptor{}
	for _, name := range packages {
		protoregistry.GlobalFiles.RangeFilesByPackage(name, func(file protoreflect.FileDescriptor) bool {
			for i := range file.Services().Len() {
				service := file.Services().Get(i)
				for j := range service.Methods().Len() {
					method := service.Methods().Get(j)
					methods[fmt.Sprintf("/%s/%s", service.FullName(), method.Name())] = method
				}
			}
			return true
		})
	}
	return methods
}

type visitor struct {
	name, token string
	conn        *grpc.ClientConn
	// refusal and says describe what it is told where it is not admitted.
	refusal codes.Code
	says    string
	// stranger may also be told that what it named does not exist.
	stranger bool
}

func TestEveryProcedureAdmitsOnlyWhomItShould(t *testing.T) {
	t.Parallel()
	s := startServer(t, scheduler.Config{})
	suspendedOperator, suspendedAuditor := s.token, s.newToken(t, "old", api.RoleAuditor)
	s.suspendTokens(t)

	node := s.tenant(t, "acme")
	s.apply(t, tenantFleet("globex"))
	s.running(t, "acme/main", "")
	at := target{tenant: "acme", pool: "acme/main", session: s.running(t, "acme/main", ""), destination: "tickets"}
	must(t, node.exit(t.Context(), at.session, 0))
	at.receipt = get(s.Stops.Pause(t.Context(), stopOf(api.ScopeSession, at.session)))(t).GetId()
	node.stop()
	s.log.await(t, logLine{Procedure: private.SyncServiceFollowProcedure, Caller: "acme"}, 1)

	expired := get(s.Tokens.CreateToken(t.Context(), &pb.CreateTokenRequest{Name: "expired", Role: api.RoleOperator, Ttl: durationpb.New(time.Nanosecond)}))(t).GetSecret()
	revoked := s.newToken(t, "revoked", api.RoleOperator)
	must(t, revokeToken(t, s.Client, "revoked"))
	plain := s.dialGRPC(t, &tls.Config{RootCAs: s.roots()})
	bearer := func(name, token string) visitor {
		return visitor{name: name, token: token, conn: plain, refusal: codes.PermissionDenied, stranger: strings.HasPrefix(name, "another")}
	}
	visitors := []visitor{
		{name: "no token", conn: plain, refusal: codes.Unauthenticated, says: "needs a token"},
		{name: "a wrong token", token: "bh_wrong", conn: plain, refusal: codes.Unauthenticated},
		{name: "an expired operator", token: expired, conn: plain, refusal: codes.Unauthenticated, says: "expired at"},
		{name: "a revoked operator", token: revoked, conn: plain, refusal: codes.Unauthenticated, says: "revoked"},
		{name: "a suspended operator", token: suspendedOperator, conn: plain, refusal: codes.PermissionDenied, says: "bulkhead token confirm operator"},
		{name: "a suspended auditor", token: suspendedAuditor, conn: plain, refusal: codes.PermissionDenied},
		{name: "a node", conn: s.dialGRPC(t, node.tls), refusal: codes.PermissionDenied},
		{name: "a gateway", conn: s.dialGRPC(t, s.enrolGateway(t, "out")), refusal: codes.PermissionDenied},
		bearer("an operator", s.token),
		bearer("on-call", s.newToken(t, "on-call", api.RoleOnCall)),
		bearer("a stopper", s.newToken(t, "stopper", api.RoleStopper)),
		bearer("an auditor", s.newToken(t, "auditor", api.RoleAuditor)),
		bearer("the tenant's admin", s.newToken(t, "acme/admin", api.RoleTenantAdmin)),
		bearer("the tenant's harness", s.newToken(t, "harness", api.RoleHarness, "acme/main")),
		bearer("the tenant's stopper", s.newToken(t, "acme/stopper", api.RoleStopper)),
		bearer("the tenant's auditor", s.newToken(t, "acme/auditor", api.RoleAuditor)),
		bearer("another tenant's admin", s.newToken(t, "globex/admin", api.RoleTenantAdmin)),
		bearer("the tenant's verifier", s.newToken(t, "acme/verifier", api.RoleVerifier)),
		bearer("another tenant's verifier", s.newToken(t, "globex/verifier", api.RoleVerifier)),
		bearer("another pool's harness", s.newToken(t, "other", api.RoleHarness, "acme/other")),
	}

	stated := slices.Clone(admittedToNone)
	for _, methods := range admitted {
		stated = append(stated, methods...)
	}
	var found []string
	for procedure := range methodsOf("bulkhead.v1", "bulkhead.wire.v1") {
		found = append(found, path.Base(procedure))
		request := at.request(t, path.Base(procedure))
		for _, v := range visitors {
			event := logLine{Message: "call", Procedure: procedure}
			before := len(s.log.find(event))
			v.judge(t, procedure, request, status.Convert(callGRPC(t.Context(), v.conn, v.token, procedure, request, &emptypb.Empty{})))
			s.log.await(t, event, before+1)
		}
	}
	equal(t, "the methods whose policy this test states", slices.Compact(slices.Sorted(slices.Values(stated))), slices.Sorted(slices.Values(found)))

	err := callGRPC(t.Context(), plain, s.token, "/bulkhead.v1.StopService/Unpause", &emptypb.Empty{}, &emptypb.Empty{})
	equal(t, "an unknown procedure", status.Code(err), codes.Unimplemented)
	err = callGRPC(t.Context(), plain, "", private.SyncServiceJoinProcedure, &pb.File{Content: make([]byte, 100<<10)}, &emptypb.Empty{})
	equal(t, "a large request from a stranger", status.Code(err), codes.ResourceExhausted)
	equal(t, "faults in the log", s.log.find(logLine{Level: "error"}), nil)
}

func (v visitor) judge(t *testing.T, procedure string, request proto.Message, got *status.Status) {
	t.Helper()
	method, want, says := path.Base(procedure), []codes.Code{v.refusal}, v.says
	_, unaimed := request.(*emptypb.Empty)
	switch {
	case slices.Contains(admitted[v.name], method) && method == "Admit":
		want, says = []codes.Code{codes.Unauthenticated}, "the server token is unknown"
	case slices.Contains(admitted[v.name], method):
		want, says = []codes.Code{codes.OK, codes.InvalidArgument, codes.FailedPrecondition, codes.AlreadyExists}, ""
		if unaimed || method == "RevokeToken" {
			want = append(want, codes.NotFound)
		}
	case v.name == "a node" && slices.Contains(driverMethods, method): // The target is no Nomad task's.
		want = append(want, codes.NotFound)
		if method == "WatchSessions" {
			want = []codes.Code{codes.OK}
		}
	case method == "ReadArtifact", method == "Beckon":
		want, says = append(want, codes.Unimplemented), ""
	case v.stranger && !unaimed:
		want = append(want, codes.NotFound)
	}
	if !slices.Contains(want, got.Code()) || !strings.Contains(got.Message(), says) {
		t.Errorf("%s by %s: got %v, want one of %v with %q", procedure, v.name, got, want, says)
	}
}
