package state_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

func revokeKeeping(over string) *wire.Command {
	command := revoke(over)
	command.GetAddHold().KeepEvidence = true
	return command
}

func TestWhatBecomesOfEvidence(t *testing.T) {
	ended := func(outcome *wire.Outcome) *wire.Command {
		return report("n1", &wire.SessionStatus{Session: "s1", Outcome: outcome})
	}
	keep, kept := revokeKeeping("pool a/x"), ended(&wire.Outcome{EvidenceKept: true})
	remove := removeNode("n1")
	remove.GetRemoveNode().Unreachable = true
	for name, test := range map[string]struct {
		commands []*wire.Command
		// want has the state, the evidence, whether the node is ordered to keep it, and how many captures a revoke's receipt counts.
		want, reason string
	}{
		"it is ordered":            {[]*wire.Command{keep}, "stopping capturing true 1", ""},
		"a plain revoke follows":   {[]*wire.Command{keep, revoke("tenant a")}, "stopping capturing true 1", ""},
		"a stop follows":           {[]*wire.Command{keep, stop("s1", 0)}, "stopping capturing true 1", ""},
		"a plain revoke was first": {[]*wire.Command{revoke("tenant a"), keep}, "stopping  false 0", ""},
		"it is kept":               {[]*wire.Command{keep, kept}, "revoked kept false 0", ""},
		"it was not asked for":     {[]*wire.Command{revoke("pool a/x"), kept}, "revoked  false 0", ""},
		"it fails":                 {[]*wire.Command{keep, ended(&wire.Outcome{EvidenceFailure: "no room"})}, "revoked failed false 0", "no evidence was kept: no room"},
		"the node says nothing":    {[]*wire.Command{keep, ended(&wire.Outcome{})}, "revoked failed false 0", "reported no capture"},
		"the node is removed":      {[]*wire.Command{keep, remove}, "revoked failed false 0", "reported no capture"},
	} {
		r := newFleet(t, roomy())
		r.run("s1", "a/x")
		r.must(test.commands...)
		restored(t, encode(t, r.store.Snapshot())).Read(func(s *state.State) {
			session, _ := s.Session("s1")
			counted := func(action, over string, at time.Time) uint32 {
				node := &pb.Party{Kind: api.PartyNode, Name: "n1", Confirmed: true}
				s.CountCaptures(&pb.Receipt{Action: action, Scope: scope(over), AcknowledgedAt: timestamppb.New(at), Parties: []*pb.Party{node}})
				return node.GetCapturing()
			}
			got := fmt.Sprintf("%s %s %t %d", s.StateOf(session), s.Describe(session).GetEvidence(), session.Termination.GetKeepEvidence(), counted(api.ActionRevoke, "tenant a", r.now))
			if got != test.want || !strings.Contains(session.Reason, test.reason) {
				t.Errorf("%s: got %q (%s), want %q (%s)", name, got, session.Reason, test.want, test.reason)
			}
			if counted(api.ActionPause, "tenant a", r.now)+counted(api.ActionRevoke, "tenant b", r.now)+counted(api.ActionRevoke, "tenant a", r.now.Add(-time.Hour)) > 0 {
				t.Errorf("%s: a pause, a revoke of another scope, or one from before the session counts the capture", name)
			}
		})
	}
}

func TestALostSessionIsStillCaptured(t *testing.T) {
	r := newFleet(t, roomy())
	r.run("s1", "a/x")
	lose := &wire.LoseNode{Name: "n1"}
	r.store.Read(func(s *state.State) { lose.KeyHash = s.Nodes()[0].KeyHash })
	r.must(revokeKeeping("session s1"), &wire.Command{Kind: &wire.Command_LoseNode{LoseNode: lose}})
	r.expect("s1:lost")
	r.store.Read(func(s *state.State) {
		if session, _ := s.Session("s1"); !session.Termination.GetKeepEvidence() {
			t.Errorf("its node is ordered %v", session.Termination)
		}
	})
}

func TestAPoolTakesNoSessionOnceItsExceptionsExpire(t *testing.T) {
	r := newFleet(t, roomy())
	change := setFleet(1, "a/x", "a/y", "b/x")
	pool := change.GetSetFleet().GetFleet().GetPools()[0]
	pool.WorkloadApi, pool.ExceptionExpires = true, timestamppb.New(r.now.Add(time.Hour))
	r.must(change)
	r.run("s1", "a/x")
	r.now = r.now.Add(time.Hour)
	r.refused(api.RefusalExceptionExpired, create("", "a/x", "s2"))
	r.must(create("", "a/y", "s3"))
	r.now = r.now.Add(-time.Second) // The clock was wrong.
	r.must(create("", "a/x", "s4"))
	r.expect("s1:running s3:pending s4:pending")
}
