package state_test

import (
	"bytes"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

func recoverFleet(operator string) *wire.Command {
	token := &wire.Token{Hash: []byte(operator), Name: operator, Role: api.RoleOperator}
	return &wire.Command{Kind: &wire.Command_Recover{Recover: &wire.Recover{Operator: token, Reason: "restored"}}}
}

func raiseEpoch(node string, epoch, index uint64) *wire.Command {
	return &wire.Command{Kind: &wire.Command_RaiseEpoch{RaiseEpoch: &wire.RaiseEpoch{Node: node, Seen: &wire.Position{Epoch: epoch, Index: index}}}}
}

func confirmNode(node, tenant string) *wire.Command {
	return &wire.Command{Kind: &wire.Command_ConfirmNode{ConfirmNode: &wire.ConfirmNode{Name: node, ClaimedBy: tenant}}}
}

func (r *rig) epoch() (epoch uint64) {
	r.store.Read(func(s *state.State) { epoch = s.Position().GetEpoch() })
	return epoch
}

func (r *rig) failsSaying(part string, command *wire.Command) {
	r.t.Helper()
	if err := r.do(command)[0].Err; err == nil || !strings.Contains(err.Error(), part) {
		r.t.Fatalf("%v: got %v, want an error that says %q", command, err, part)
	}
}

func TestRecoveryHoldsWhatRanAndLosesWhatHadNotStarted(t *testing.T) {
	r := newFleet(t, roomy())
	r.addNode("n2", "b")
	r.run("running", "a/x")
	r.must(create("", "a/x", "placed"), create("", "b/x", "doomed"))
	r.must(r.plan(), revoke("session doomed"), create("key", "a/y", "waiting"))
	r.expect("running:running placed:starting doomed:stopping waiting:pending")

	r.must(recoverFleet("new"))
	for _, pool := range []string{"a/x", "a/y", "b/x"} {
		if holds := r.refused(api.RefusalHeld, create("", pool, "later")).GetHolds(); len(holds) != 1 || holds[0].GetKind() != api.HoldRestore {
			t.Errorf("pool %s is held by %v", pool, holds)
		}
	}
	r.expect("running:paused placed:lost doomed:stopping waiting:lost")

	// Neither a resume, a client's retry nor a node's late report starts a lost session.
	r.must(resume("pool a/x"), resume("pool a/y"), create("key", "a/y", "again"), report("n1", started("placed")))
	r.must(r.plan(), report("n1", exited("placed")), report("n2", exited("doomed")))
	r.expect("running:running placed:lost doomed:revoked waiting:lost")
}

func TestRecoveryLeavesOneCredentialThatWorks(t *testing.T) {
	r := newFleet(t, roomy())
	expires := r.now.Add(time.Hour)
	r.must(grant("spare", "internal", "shared", expires),
		&wire.Command{Kind: &wire.Command_AddServerGrant{AddServerGrant: &wire.ServerGrant{TokenHash: []byte("server"), ExpiresUnixNano: expires.UnixNano()}}})
	r.failsSaying("a new operator's token", recoverFleet("operator"))

	r.must(recoverFleet("new"))
	r.failsSaying("the join token is", join("spare", "n2"))
	r.failsSaying("the server token is", &wire.Command{Kind: &wire.Command_UseServerGrant{UseServerGrant: &wire.UseServerGrant{TokenHash: []byte("server"), Id: "s.1"}}})
	r.store.Read(func(s *state.State) {
		if old, fresh := state.TokenState(s.Token([]byte("operator")), r.now), state.TokenState(s.Token([]byte("new")), r.now); old != api.TokenSuspended || fresh != api.TokenActive {
			t.Errorf("the old token is %s and the new one %s", old, fresh)
		}
	})
}

func TestEachRecoveryHasALaterEpoch(t *testing.T) {
	r := newFleet(t, roomy())
	backup := encode(t, r.store.Snapshot())
	r.must(recoverFleet("first"))
	first := r.epoch()

	r.store, r.now = restored(t, backup), r.now.Add(time.Second)
	r.must(recoverFleet("same backup"))
	second := r.epoch()

	r.now = r.now.AddDate(-10, 0, 0)
	r.must(recoverFleet("slow clock"))
	if first <= 1 || second <= first || r.epoch() <= second {
		t.Errorf("the epochs are 1, %d, %d and %d", first, second, r.epoch())
	}
}

func TestOnlyANodesFirstWordRaisesTheEpoch(t *testing.T) {
	r := newFleet(t, roomy())
	r.addNode("n2", "shared")
	r.addNode("n3", "shared")
	r.failsSaying("a later history", raiseEpoch("n1", 5, 1))
	r.must(recoverFleet("new"))
	epoch := r.epoch()

	r.must(raiseEpoch("n1", 1, math.MaxUint64))
	r.failsSaying("a later history", raiseEpoch("n1", epoch+1, 1))
	r.failsSaying("no fleet can have reached", raiseEpoch("n2", math.MaxUint64, 1))
	if r.epoch() != epoch {
		t.Fatalf("the epoch went from %d to %d", epoch, r.epoch())
	}

	var bystander follower
	catchUp := func(s *state.State) {
		node, _ := s.Node("n1")
		if bystander.catchUp(s, node); bystander.position.Compare(s.LeasePosition(node)) < 0 {
			t.Errorf("n1 was told of %v, and its lease needs %v", bystander.position, s.LeasePosition(node))
		}
	}
	r.store.Read(catchUp)
	woken := r.store.NodeChanged("n1")
	r.must(raiseEpoch("n2", epoch, math.MaxUint64))
	r.store.Read(catchUp)
	r.must(raiseEpoch("n3", epoch+7, 1))
	if r.epoch() != epoch+8 || !closed(woken) {
		t.Errorf("the epoch went from %d to %d, and n1 was woken: %v", epoch, r.epoch(), closed(woken))
	}
}

func TestTheGreatestLieLeavesNodesWithinReachOfALaterRestore(t *testing.T) {
	r := newFleet(t, roomy())
	backup := encode(t, r.store.Snapshot())
	r.must(recoverFleet("first"), raiseEpoch("n1", uint64(r.now.UnixNano())-1, 1))
	r.now = r.now.Add(time.Second)
	r.must(recoverFleet("second"))
	inflated := r.epoch()

	r.store, r.now = restored(t, backup), r.now.Add(time.Second)
	if r.must(recoverFleet("third"), raiseEpoch("n1", inflated, 1)); r.epoch() <= inflated {
		t.Errorf("the epoch is %d, and a node has seen %d", r.epoch(), inflated)
	}
}

func TestClaimableNodeTakesNothingUntilConfirmed(t *testing.T) {
	r := newRig(t)
	r.must(bootstrap(roomy()), setFleet(0, "a/x", "b/x"))
	r.addNode("n1", "claimable")
	r.failsSaying("not suspended", confirmNode("n1", "a"))
	r.must(recoverFleet("new"), resume("pool a/x"), resume("pool b/x"), create("", "b/x", "stranger"), raiseEpoch("n1", 1, 1))

	snapshot := encode(t, r.store.Snapshot())
	if r.store = restored(t, snapshot); !bytes.Equal(encode(t, r.store.Snapshot()), snapshot) {
		t.Fatal("the snapshot changed as it was restored")
	}
	r.must(r.plan())
	r.expect("stranger:pending")

	r.failsSaying("no tenant", confirmNode("n1", "c"))
	r.must(confirmNode("n1", "a"), confirmNode("n1", "a"), create("", "a/x", "own"))
	r.must(r.plan())
	r.expect("stranger:pending own:starting")

	r.must(recoverFleet("newer"), resume("pool a/x"), resume("pool b/x"))
	r.refused(api.RefusalInUse, confirmNode("n1", "b"))
	r.must(confirmNode("n1", ""), create("", "b/x", "stranger2"), create("", "a/x", "own2"))
	r.must(r.plan())
	r.expect("stranger:lost own:lost stranger2:pending own2:starting")
}
