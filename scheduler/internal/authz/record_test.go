package authz

import (
	"errors"
	"strings"
	"testing"

	"connectrpc.com/connect"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1/bulkheadv1connect"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/wire/wireconnect"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/statetest"
)

// recorded returns what the trail gets for a call in a fleet that runs session a-0 on node a, or nil.
func recorded(t *testing.T, call Event) (event *pb.AuditEvent) {
	t.Helper()
	fleet := statetest.New(t)
	fleet.AddNode("a", 1)
	RecordTo(audit.RecorderFunc(func(e *pb.AuditEvent) { audit.Clean(e); event = e }), fleet.State, func(Event) {})(call)
	return event
}

func TestACallIsFiledOnlyUnderWhatItsCallerOwns(t *testing.T) {
	for name, test := range map[string]struct {
		caller          Caller
		session, tenant string
	}{
		"an operator":          {Caller{Role: Operator}, "a-0", "acme"},
		"its tenant's harness": {Caller{Role: Harness, Tenant: "acme", Pools: []string{statetest.Pool}}, "a-0", "acme"},
		"its node":             {Caller{Role: Node, Name: "a"}, "a-0", "acme"},
		"another tenant":       {Caller{Role: TenantAdmin, Tenant: "globex"}, "", "globex"},
		"another node":         {Caller{Role: Node, Name: "b"}, "", ""},
		"a stranger":           {Caller{Role: Anonymous}, "", ""},
	} {
		event := recorded(t, Event{
			Procedure: bulkheadv1connect.IdentityServiceIssueJWTSVIDProcedure, Caller: test.caller, request: &pb.IssueJWTSVIDRequest{Session: "a-0"},
		})
		if event.GetKind() != audit.KindIdentity || event.GetSession() != test.session || event.GetTenant() != test.tenant {
			t.Errorf("%s: got %v, want an identity of session %q and tenant %q", name, event, test.session, test.tenant)
		}
	}
}

func TestAnExecIsRecordedWithoutItsArgumentsOrItsError(t *testing.T) {
	event := recorded(t, Event{
		Procedure: bulkheadv1connect.GuestServiceStartProcessProcedure, Caller: Caller{Role: Operator},
		request: &pb.StartProcessRequest{Session: "a-0", Command: []string{"curl", "-u", "me:hunter2"}, Env: map[string]string{"KEY": "hunter2"}},
		Err:     connect.NewError(connect.CodeInvalidArgument, errors.New("cannot use hunter2")),
	})
	if event.GetSubject() != "curl" || event.GetOutcome() != audit.Failed || strings.Contains(event.String(), "hunter2") {
		t.Errorf("got %v, want a failed exec of curl, and no password", event)
	}
}

func TestReadsAndUpkeepAreRecordedOnlyIfDenied(t *testing.T) {
	for _, call := range []Event{
		{Procedure: bulkheadv1connect.SessionServiceListSessionsProcedure, Caller: Caller{Role: Auditor}, Routine: true},
		{Procedure: wireconnect.SyncServiceRegisterProcedure, Caller: Caller{Role: Node, Name: "a"}},
	} {
		if event := recorded(t, call); event != nil {
			t.Errorf("%s was recorded: %v", call.Procedure, event)
		}
		call.Err = connect.NewError(connect.CodePermissionDenied, errors.New("no"))
		if event := recorded(t, call); event.GetOutcome() != audit.Denied {
			t.Errorf("%s was denied, but recorded as %v", call.Procedure, event)
		}
	}
}
