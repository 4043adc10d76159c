package receipt

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const lease = 10 * time.Second

func at(index uint64) *wire.Position { return &wire.Position{Epoch: 2, Index: index} }

func progress(frozen, destroyed, thawed uint64) *wire.Progress {
	return &wire.Progress{Frozen: at(frozen), Destroyed: at(destroyed), Thawed: at(thawed)}
}

// open starts the receipt of a stop at index 5.
func open(b *Book, id, action string, nodes ...string) {
	stop := &state.Stop{Position: at(5), Nodes: map[string]int{}, Sessions: len(nodes)}
	for _, node := range nodes {
		stop.Nodes[node] = 1
	}
	b.Open(id, action, &pb.Scope{Kind: api.ScopeFleet}, stop, lease)
}

func peek(b *Book, id string) *pb.Receipt {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return b.Await(ctx, id)
}

// expect compares a receipt with a line like "open n1:2s n2:?", which gives each party's time to confirm.
func expect(t *testing.T, receipt *pb.Receipt, want string) {
	t.Helper()
	words := []string{"open"}
	if receipt == nil {
		words[0] = "gone"
	} else if receipt.GetConfirmed() {
		words[0] = "confirmed"
	}
	for _, party := range receipt.GetParties() {
		after := "?"
		if party.GetConfirmed() {
			after = party.GetConfirmedAfter().AsDuration().String()
		}
		words = append(words, party.GetName()+":"+after)
	}
	if got := strings.Join(words, " "); got != want {
		t.Fatalf("the receipt is %q, want %q", got, want)
	}
}

func TestEachActionIsConfirmedByItsOwnProgress(t *testing.T) {
	for action, test := range map[string]struct{ others, own *wire.Progress }{
		api.ActionPause:  {progress(4, 9, 9), progress(5, 0, 0)},
		api.ActionRevoke: {progress(9, 4, 9), progress(0, 5, 0)},
		api.ActionResume: {progress(9, 9, 4), progress(0, 0, 5)},
	} {
		t.Run(action, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				b := NewBook()
				open(b, "r", action, "n2", "n1")
				earlierEpoch := &wire.Position{Epoch: 1, Index: 99}
				b.Advance("n1", test.others)
				b.Advance("n2", &wire.Progress{Frozen: earlierEpoch, Destroyed: earlierEpoch, Thawed: earlierEpoch})
				b.Advance("stranger", test.own)
				expect(t, peek(b, "r"), "open n1:? n2:?")

				time.Sleep(time.Second)
				b.Advance("n1", test.own)
				b.Advance("n1", test.own) // A repeat does not count for the other node.
				expect(t, peek(b, "r"), "open n1:1s n2:?")

				began := time.Now()
				time.AfterFunc(2*time.Second, func() { b.Advance("n2", test.own) })
				expect(t, b.Await(t.Context(), "r"), "confirmed n1:1s n2:3s")
				if waited := time.Since(began); waited != 2*time.Second {
					t.Errorf("Await returned after %s, not at the last confirmation", waited)
				}
			})
		})
	}
}

func TestNodeThatReportsBeforeOpenCounts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := NewBook()
		b.Advance("n1", progress(5, 5, 5))
		b.Advance("n1", progress(4, 4, 4)) // Overtaken on the way.
		b.Advance("n1", nil)
		open(b, "r", api.ActionPause, "n1")
		expect(t, peek(b, "r"), "confirmed n1:0s")
	})
}

func TestStopThatReachesNoNodeIsConfirmed(t *testing.T) {
	b := NewBook()
	open(b, "r", api.ActionRevoke)
	expect(t, peek(b, "r"), "confirmed")
}

func TestDeadlineNeverMoves(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, deadline := NewBook(), time.Now().Add(lease+Margin)
		open(b, "r", api.ActionPause, "cut-off", "n1")
		time.Sleep(lease / 2)
		b.Advance("n1", progress(5, 0, 0))
		b.Advance("cut-off", progress(4, 0, 0))
		open(b, "again", api.ActionPause, "cut-off")

		var first *pb.Receipt
		for range 2 {
			first = b.Await(t.Context(), "r")
			expect(t, first, "open cut-off:? n1:5s")
			if !time.Now().Equal(deadline) {
				t.Fatalf("Await returned at %s, want %s", time.Now(), deadline)
			}
		}

		// A late confirmation is recorded as late, and changes no receipt that was handed out.
		time.Sleep(time.Minute)
		b.Advance("cut-off", progress(5, 0, 0))
		expect(t, peek(b, "r"), "confirmed cut-off:1m12s n1:5s")
		expect(t, first, "open cut-off:? n1:5s")
		if got := peek(b, "r").GetDeadline().AsTime(); !got.Equal(deadline) {
			t.Errorf("the deadline is %s, want %s", got, deadline)
		}
	})
}

func TestSuccessorOfARemovedNodeConfirmsNothingForIt(t *testing.T) {
	b := NewBook()
	b.Advance("n1", progress(9, 0, 0))
	open(b, "before", api.ActionRevoke, "n1")
	b.Forget("n1")
	b.Advance("n1", progress(0, 9, 0))
	expect(t, peek(b, "before"), "open n1:?")

	// Nor does it inherit what its namesake had done.
	open(b, "after", api.ActionPause, "n1")
	expect(t, peek(b, "after"), "open n1:?")
}

func TestBookIsBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := NewBook()
		open(b, "awaited", api.ActionPause, "slow")
		for i := range 2 * kept {
			open(b, fmt.Sprint("done", i), api.ActionPause)
		}
		expect(t, peek(b, "done0"), "gone")
		expect(t, peek(b, "awaited"), "open slow:?")

		// With nothing else left to drop, the oldest goes.
		for i := range 2 * kept {
			open(b, fmt.Sprint("owed", i), api.ActionPause, "slow")
		}
		expect(t, peek(b, "awaited"), "gone")
		expect(t, peek(b, fmt.Sprint("owed", kept)), "open slow:?")
		if len(b.entries) != kept || len(b.order) != kept || len(b.owed["slow"]) != kept {
			t.Errorf("the book holds %d receipts, %d ids and %d debts, want %d", len(b.entries), len(b.order), len(b.owed["slow"]), kept)
		}
	})
}
