package state_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/statetest"
)

func TestOnlyEntriesAppliedWhileWitnessedAreRecorded(t *testing.T) {
	f := statetest.New(t)
	f.AddNode("before", 1)
	var got []string
	stop := f.State.Witness(audit.RecorderFunc(func(e *pb.AuditEvent) {
		got = append(got, strings.Join([]string{e.GetKind(), e.GetAction(), e.GetSession(), e.GetPool(), e.GetNode()}, " "))
	}))
	f.AddNode("a", 1)
	pause := &wire.Command{Kind: &wire.Command_AddHold{AddHold: &wire.AddHold{
		Hold:   &pb.Hold{Scope: &pb.Scope{Kind: api.ScopeSession, Name: "a-0"}, Action: api.ActionPause, Kind: api.HoldOperator},
		Ticket: &wire.Ticket{Receipt: "first", Kind: api.HoldOperator},
	}}}
	f.Must(pause)
	f.Must(pause) // A repeat changes nothing, so it is no event.
	f.Must(&wire.Command{Kind: &wire.Command_ReportSessions{ReportSessions: &wire.ReportSessions{
		Node: "a", Sessions: []*wire.SessionStatus{{Session: "a-0", Outcome: &wire.Outcome{Failure: "its VM died"}}},
	}}})
	stop()
	f.AddNode("after", 1)

	want := []string{"session create a-0 acme/web ", "placement place a-0 acme/web a", "stop pause a-0 acme/web a", "session end a-0 acme/web a"}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
