package state_test

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const margin = 2 * time.Second

// ticketed makes a stop a caller's, and asks for a receipt. The action and the scope are its digest.
func ticketed(command *wire.Command, receipt, kind, who string) *wire.Command {
	ticket := &wire.Ticket{Receipt: receipt, Kind: kind, Who: who, Margin: durationpb.New(margin)}
	if add := command.GetAddHold(); add != nil {
		add.Ticket, add.Hold.Kind, add.Hold.Who, ticket.Digest = ticket, kind, who, []byte(add.Hold.Action+scopeText(add.Hold.Scope))
	} else {
		command.GetLiftHolds().Ticket, ticket.Digest = ticket, []byte(scopeText(command.GetLiftHolds().Scope))
	}
	return command
}

func byAna(command *wire.Command, receipt string) *wire.Command {
	return ticketed(command, receipt, api.HoldOperator, "ana")
}

func gradually(command *wire.Command, kind string) *wire.Command {
	command.GetLiftHolds().Rate, command.GetLiftHolds().Ramp = 1, "ramp"
	return ticketed(command, "", kind, "ana")
}

// steps returns what the leader would propose for each ramp.
func (r *rig) steps(sessions uint32) (steps []*wire.Command) {
	r.store.Read(func(s *state.State) {
		for _, record := range slices.SortedFunc(s.Ramps(), func(a, b *wire.HoldRecord) int { return cmp.Compare(a.Sequence, b.Sequence) }) {
			step := &wire.AdvanceRamp{Scope: record.Hold.Scope, Sequence: record.Sequence, Watermark: record.Ramp.Watermark, Sessions: sessions}
			steps = append(steps, &wire.Command{Kind: &wire.Command_AdvanceRamp{AdvanceRamp: step}})
		}
	})
	return steps
}

func lose(node, key string) *wire.Command {
	return &wire.Command{Kind: &wire.Command_LoseNode{LoseNode: &wire.LoseNode{Name: node, KeyHash: []byte(key), After: durationpb.New(10 * time.Minute)}}}
}

func removeUnreachable(node string) *wire.Command {
	return &wire.Command{Kind: &wire.Command_RemoveNode{RemoveNode: &wire.RemoveNode{Name: node, Unreachable: true}}}
}

func (r *rig) reload() { r.store = restored(r.t, encode(r.t, r.store.Snapshot())) }

func (r *rig) told() (f follower) {
	r.store.Read(func(s *state.State) { f.catchUp(s, s.Nodes()[0]) })
	return f
}

func (r *rig) receipts() (ids []string) {
	r.store.Read(func(s *state.State) {
		for record := range s.Receipts() {
			ids = append(ids, record.Head.Id)
		}
	})
	slices.Sort(ids)
	return ids
}

// roomyNode gives n1 room for six sessions, and runs one in each of these pools: s1, s2 and so on.
func roomyNode(t *testing.T, pools ...string) *rig {
	r := newFleet(t, roomy())
	r.must(register("n1", machine(6, 2, 1, 4096)))
	for i, pool := range pools {
		r.run(fmt.Sprint("s", i+1), pool)
	}
	return r
}

func TestARepeatedResumeLiftsNoLaterPause(t *testing.T) {
	r := roomyNode(t, "a/x")
	first := r.must(byAna(pause("pool a/x"), "r1"), byAna(resume("pool a/x"), "r2")).Receipt
	if want := r.now.Add(10*time.Second + margin); !first.Head.Deadline.AsTime().Equal(want) {
		t.Errorf("the deadline is %s, want %s", first.Head.Deadline.AsTime(), want)
	}
	r.must(byAna(pause("pool a/x"), "r3"), setLease(time.Minute))
	r.now = r.now.Add(time.Hour)
	r.reload()
	if again := r.must(byAna(resume("pool a/x"), "r2")).Receipt; !proto.Equal(again, first) {
		t.Errorf("the repeat gave %v, want %v", again, first)
	}
	r.refused(api.RefusalKeyReused, byAna(resume("pool a/x"), "r1"))
	r.expect("s1:paused")

	// Nor does a repeated pause undo a later resume.
	r.must(byAna(resume("pool a/x"), "r4"), byAna(pause("pool a/x"), "r3"))
	r.expect("s1:running")
}

func TestReceiptsPushOutOnlyThoseOfWhoeverHasMostOnTheirShelf(t *testing.T) {
	limits := roomy()
	limits.Receipts = 3
	r := newFleet(t, limits)
	r.run("s1", "a/x")
	r.run("s2", "b/x")
	r.must(byAna(pause("fleet"), "fleet"), byAna(pause("session s1"), "session"), ticketed(pause("session s2"), "tenant-b", api.HoldHarness, "ci"))
	for i := range 8 {
		r.must(ticketed(pause("session s1"), fmt.Sprint("harness", i), api.HoldHarness, fmt.Sprint("ci", i)))
		r.must(ticketed(pause("pool a/x"), fmt.Sprint("stopper", i), api.HoldOperator, "alarm"))
		r.reload()
	}
	expectList(t, "kept", r.receipts(), "fleet", "harness6", "harness7", "session", "stopper6", "stopper7", "tenant-b")
}

func TestAShelfIsBoundedInPartiesAndStillTakesItsNewest(t *testing.T) {
	for lines, want := range map[uint32][]string{2: {"r1", "r2"}, 0: {"r2"}} {
		limits := roomy()
		limits.ReceiptLines = lines
		r := newFleet(t, limits)
		r.run("s1", "a/x")
		r.must(byAna(pause("fleet"), "r0"), byAna(pause("fleet"), "r1"), byAna(pause("fleet"), "r2"))
		expectList(t, "kept", r.receipts(), want...)
	}
}

func TestAReceiptCountsTheSessionsThatKeepRunning(t *testing.T) {
	r := roomyNode(t, "a/x", "a/x", "a/y", "b/x")
	spare := setFleet(1, "a/x", "a/y", "b/x")
	spare.GetSetFleet().Fleet.Pools[0].OnDisconnect = api.OnDisconnectKeepRunning
	// A node that is cut off may have heard of the first change and not of the second.
	r.must(spare, setFleet(2, "a/x", "a/y", "b/x"))
	for over, want := range map[string]uint32{"fleet": 2, "tenant a": 2, "node n1": 2, "pool a/y": 0, "session s1": 1, "session s4": 0} {
		if got := r.must(byAna(pause(over), over)).Receipt.Parties[0].KeepRunning; got != want {
			t.Errorf("a pause of %s leaves %d running, want %d", over, got, want)
		}
	}
}

func TestALesserRoleNeitherLiftsNorCrowdsOutAnOperatorsHold(t *testing.T) {
	r := roomyNode(t, "a/x")
	for i := range 10 {
		for _, kind := range []string{api.HoldHarness, api.HoldOperator} {
			command := ticketed(pause("pool a/x"), "", kind, "alarm")
			command.GetAddHold().Hold.Reason = fmt.Sprint(i)
			r.must(command)
		}
	}
	if got := r.must(pause("pool a/x")).Stop.Hold; got.Who != "ana" {
		t.Fatalf("the operator's hold was recorded as %v", got)
	}
	resumed := r.must(lift("pool a/x", api.HoldHarness)).Stop
	if len(resumed.Lifted) != 4 || len(resumed.Remaining) != 5 || resumed.Freed != 0 {
		t.Errorf("the harness's resume gave %+v, want 4 holds lifted, 5 left and nothing freed", resumed)
	}
	r.must(lift("pool a/x"))
	r.expect("s1:paused")
}

func TestTheWidestHoldsAreListedWhenTooManyRemain(t *testing.T) {
	limits := roomy()
	limits.Pending, limits.PendingPerTenant = 1000, 1000
	r := newFleet(t, limits)
	for i := range state.MaxRemainingHolds + 1 {
		r.must(create("", "a/x", fmt.Sprint(i)), pause(fmt.Sprint("session ", i)))
	}
	if got := r.must(pause("fleet"), resume("pool a/x")).Stop.Remaining; len(got) != state.MaxRemainingHolds || got[0].Id != "ana/fleet" {
		t.Errorf("%d holds are listed, starting with %v", len(got), got[0])
	}
}

func TestAPreviewChangesNothingAndCountsLocalHolds(t *testing.T) {
	r := roomyNode(t, "a/x", "a/x", "a/x", "a/y", "b/x")
	r.must(create("", "a/x", "waiting"), pause("tenant a"), pause("session s1"), stop("s2", time.Minute))
	command := gradually(resume("tenant a"), api.HoldOperator)
	command.GetLiftHolds().LocalHolds = []*pb.Hold{{Id: "local", Scope: scope("pool a/y"), Kind: api.HoldLocal, Node: "n1"}}
	before := encode(t, r.store.Snapshot())
	preview, err := state.Query(r.store, func(s *state.State) (*state.Stop, error) { return s.PreviewLift(command.GetLiftHolds()) })
	if err != nil || !bytes.Equal(before, encode(t, r.store.Snapshot())) {
		t.Fatalf("the preview failed or changed the state: %v", err)
	}
	for _, got := range []*state.Stop{preview, r.must(command).Stop} {
		expectList(t, "lifted", holdIDs(got.Lifted), "ana/tenant a")
		expectList(t, "remaining", holdIDs(got.Remaining), "ana/session s1", "local")
		if got.Sessions != 5 || got.Freed != 2 || got.Rate != 1 {
			t.Errorf("got %+v, want 2 of 5 sessions freed at 1 a second", got)
		}
	}
}

func TestARampLetsTheOldestGoAndNoneThatIsHeld(t *testing.T) {
	r := roomyNode(t, "a/x", "a/x", "b/x", "a/y", "a/x")
	r.must(pause("session s2"), pause("tenant a"), gradually(resume("tenant a"), api.HoldOperator))
	r.run("new", "a/x")
	r.expect("s1:paused s2:paused s3:running s4:paused s5:paused new:running")

	first := r.steps(1)
	r.must(first...)
	r.must(first...) // The leader did not hear that it had been applied.
	r.reload()
	r.expect("s1:running s2:paused s3:running s4:paused s5:paused new:running")
	expectList(t, "told to the node", r.told().held, "session s2", "session s4", "session s5")

	// A pause overrides the ramp, and lifting that does not hurry it.
	r.must(ticketed(pause("tenant a"), "", api.HoldTenant, "bo"))
	r.must(r.steps(1)...)
	r.expect("s1:paused s2:paused s3:running s4:paused s5:paused new:paused")
	expectList(t, "remaining", holdIDs(r.must(lift("tenant a", api.HoldTenant, api.HoldRamp)).Stop.Remaining), "ana/session s2", "ramp")
	r.expect("s1:running s2:paused s3:running s4:running s5:paused new:running")

	r.must(r.steps(1)...)
	r.expect("s1:running s2:paused s3:running s4:running s5:running new:running")
	if steps := r.steps(1); len(steps) > 0 {
		t.Errorf("the ramp has outlived its last session: %v", steps)
	}
}

func TestALostSessionKeepsItsCoresUntilItsNodeConfirms(t *testing.T) {
	r := newFleet(t, roomy())
	r.run("s1", "a/x")
	r.must(create("", "a/x", "booting", "next"))
	r.must(r.plan(), pause("session s1"), lose("n1", "another key"))
	r.expect("s1:paused booting:starting next:pending")

	r.must(lose("n1", "n1"))
	r.reload()
	r.must(r.plan(), report("n1", started("booting")), stop("s1", 0), revoke("session s1"))
	r.expect("s1:lost booting:lost next:pending")
	r.refused(api.RefusalNotRunning, resume("session s1"))
	for id, assignment := range r.told().assignments {
		if !proto.Equal(assignment.Termination, &wire.Termination{Revoke: true, Lost: true}) || len(assignment.Spec.Env) > 0 {
			t.Errorf("of %s the node is told %v", id, assignment)
		}
	}
	r.store.Read(func(s *state.State) {
		session, _ := s.Session("s1")
		if err := s.CheckLive(session, "issue an identity for"); err == nil || !strings.Contains(err.Error(), "it is lost: node n1 was not heard from for 10m") {
			t.Errorf("a lost session's identity gave %v", err)
		}
	})

	r.must(report("n1", exited("s1")))
	r.must(r.plan())
	r.expect("s1:lost booting:lost next:starting")
}

func TestRemovingAnUnreachableNodeLosesItsSessions(t *testing.T) {
	r := roomyNode(t, "a/x", "a/x")
	r.must(revoke("session s2"), removeUnreachable("n1"))
	r.expect("s1:lost s2:revoked")

	r.addNode("n1", "shared")
	r.run("s3", "a/x")
	r.must(lose("n1", "n1"))
	r.refused(api.RefusalInUse, setFleet(1, "b/x"))
	r.must(removeNode("n1"), setFleet(1, "b/x"))
	r.expect("s1:lost s2:revoked s3:lost")
}
