package approval

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/encoding/prototext"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/preview"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/statetest"
)

const secret = "hunter2"

func all(*pb.Approval) bool { return true }

// newDesk has a supervised pool with the sessions n-0, n-1 and so on. It must be called in a synctest bubble.
func newDesk(term context.Context, t *testing.T, sessions uint32, trail *[]*pb.AuditEvent) *Desk {
	f := statetest.New(t)
	f.AddNode("n", sessions)
	f.Must(&wire.Command{Kind: &wire.Command_Supervise{Supervise: &wire.AddHold{Hold: &pb.Hold{Scope: &pb.Scope{Kind: api.ScopePool, Name: statetest.Pool}}}}})
	record := audit.RecorderFunc(func(event *pb.AuditEvent) {
		audit.Clean(event)
		*trail = append(*trail, event)
	})
	return NewDesk(term, Config{State: f.State, Timeout: DefaultTimeout, Audit: record})
}

// ask returns once the request waits, or has been refused.
func ask(t *testing.T, d *Desk, asked *pb.Approval) <-chan string {
	outcome := make(chan string, 1)
	go func() {
		if answer, err := d.Ask(t.Context(), &wire.AskRequest{Approval: asked}); err != nil {
			outcome <- err.Error()
		} else {
			outcome <- answer.GetState()
		}
	}()
	synctest.Wait()
	return outcome
}

func exec(session string) *pb.Approval {
	return &pb.Approval{Session: session, AskedBy: "ci", Request: &pb.Approval_Exec{Exec: &pb.ExecRequest{Command: []string{"login", secret}, Env: []string{"KEY=" + secret}}}}
}

func TestEveryRequestIsAuditedToItsEndWithoutItsContent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var trail []*pb.AuditEvent
		term, depose := context.WithCancel(t.Context())
		defer depose()
		d, payload := newDesk(term, t, 1, &trail), preview.Payload([]byte(secret))
		decide := func(outcome string) func() {
			return func() {
				waiting, _ := d.Pending(all)
				if _, err := d.Decide(waiting[0].GetId(), all, outcome, Decider{"ana", "on-call"}, ""); err != nil {
					t.Fatal(err)
				}
			}
		}
		call := &pb.ToolCall{Method: "POST", Host: "api.test", Path: "/close", Query: secret, Headers: []string{"Cookie: " + secret}, Body: payload}
		for _, c := range []struct {
			asked *pb.Approval
			end   func()
			want  string
		}{
			{exec("n-0"), decide(api.ApprovalApproved), "approved"},
			{&pb.Approval{Session: "n-0", Request: &pb.Approval_Call{Call: call}}, decide(api.ApprovalDenied), "denied"},
			{&pb.Approval{Session: "n-0", AskedBy: "ci", Request: &pb.Approval_Input{Input: &pb.InputRequest{Process: "main", Data: payload}}}, func() { time.Sleep(DefaultTimeout) }, "expired"},
			{exec("n-0"), depose, errTermOver.Error()},
		} {
			outcome := ask(t, d, c.asked)
			if c.end(); <-outcome != c.want {
				t.Errorf("%v did not end as %s", c.asked, c.want)
			}
		}

		var got []string
		for _, e := range trail {
			got = append(got, fmt.Sprintf("%s %s by %q: %s", e.GetAction(), e.GetSubject(), e.GetWho(), e.GetOutcome()))
			if text := prototext.Format(e); strings.Contains(text, secret) || strings.Contains(text, payload.GetSha256()) {
				t.Errorf("the trail gives away the content: %s", text)
			}
			if e.GetKind() != audit.KindApproval || e.GetSession() != "n-0" || e.GetTenant() != "acme" || e.GetDetails()["approval"] == "" {
				t.Errorf("%v is not filed under its session and request", e)
			}
		}
		want := []string{
			`ask login by "ci": ok`, `approve login by "ana": ok`,
			`ask POST api.test/close by "": ok`, `deny POST api.test/close by "ana": denied`,
			`ask main by "ci": ok`, `expire main by "": denied`,
			`ask login by "ci": ok`, `withdraw login by "": failed`,
		}
		if !slices.Equal(got, want) {
			t.Errorf("the trail is\n%s\nwant\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
		}
	})
}

func TestADeskIsBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const sessions = maxPerTenant/maxPerSession + 1
		d := newDesk(t.Context(), t, sessions, new([]*pb.AuditEvent))
		wantFull := func(session, whose string) {
			t.Helper()
			if got := <-ask(t, d, exec(session)); !strings.Contains(got, whose+" has as many") {
				t.Errorf("got %q, want %s to be full", got, whose)
			}
		}
		last := fmt.Sprint("n-", sessions-1)
		for range keptSettled/maxPerTenant + 1 {
			for i := range maxPerTenant {
				ask(t, d, exec(fmt.Sprint("n-", i/maxPerSession)))
			}
			wantFull("n-0", "session n-0")
			wantFull(last, "tenant acme")
			time.Sleep(DefaultTimeout)
			synctest.Wait()
		}
		if len(d.pending) != 0 || len(d.settled) != keptSettled {
			t.Errorf("%d requests wait and %d are remembered", len(d.pending), len(d.settled))
		}

		for i := range maxInAll {
			d.pending = append(d.pending, &request{approval: &pb.Approval{Pool: fmt.Sprint("tenant", i, "/pool")}})
		}
		wantFull(last, "the fleet")
	})
}
