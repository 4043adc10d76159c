package receipt

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/statetest"
)

const allowance = statetest.Lease + Margin

// leader is a book on a real state, whose wall clock can be stepped.
type leader struct {
	*Book
	*statetest.Fleet
	t    *testing.T
	step time.Duration
	stop func()
}

// inTerm runs a test in a bubble, on a fleet with one session on each of these nodes.
func inTerm(t *testing.T, nodes []string, test func(*testing.T, *leader)) {
	synctest.Test(t, func(t *testing.T) {
		l := &leader{Fleet: statetest.New(t), t: t}
		for _, node := range nodes {
			l.AddNode(node, 1)
		}
		l.elect()
		test(t, l)
	})
}

// elect starts a term, with nothing in memory.
func (l *leader) elect() {
	l.Book = NewBook(Config{State: l.State, Raft: l.Fleet, WallClock: func() time.Time { return time.Now().Add(l.step) }})
	l.stop = statetest.Run(l.t, l.Run)
}

func (l *leader) open(id, action string) *wire.ReceiptRecord {
	ticket, all := &wire.Ticket{Receipt: id, Kind: api.HoldOperator, Margin: durationpb.New(Margin)}, &pb.Scope{Kind: api.ScopeFleet}
	if action == api.ActionResume {
		return l.Must(&wire.Command{Kind: &wire.Command_LiftHolds{LiftHolds: &wire.LiftHolds{Scope: all, Ticket: ticket}}}).Receipt
	}
	return l.Must(&wire.Command{Kind: &wire.Command_AddHold{AddHold: &wire.AddHold{Hold: &pb.Hold{Scope: all, Action: action}, Ticket: ticket}}}).Receipt
}

func all(position *wire.Position) *wire.Progress {
	return &wire.Progress{Frozen: position, Destroyed: position, Thawed: position}
}

func (l *leader) peek(record *wire.ReceiptRecord) *pb.Receipt {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	receipt, _ := l.Await(ctx, record)
	return receipt
}

func (l *leader) wait(record *wire.ReceiptRecord, want time.Duration) *pb.Receipt {
	l.t.Helper()
	began := time.Now()
	receipt, err := l.Await(l.t.Context(), record)
	if waited := time.Since(began); err != nil || waited != want {
		l.t.Fatalf("Await returned %v after %s, want a receipt after %s", err, waited, want)
	}
	return receipt
}

// expect compares a receipt with a line like "open n1:2s n2:?", which gives each party's time to confirm.
func expect(t *testing.T, receipt *pb.Receipt, want string) {
	t.Helper()
	words := []string{"open"}
	if receipt.GetConfirmed() {
		words[0] = "confirmed"
	}
	for _, party := range receipt.GetParties() {
		after := "?"
		if party.GetConfirmed() {
			after = party.GetConfirmedAfter().AsDuration().String()
		} else if party.GetRemoved() {
			after = "removed"
		}
		words = append(words, party.GetName()+":"+after)
	}
	if got := strings.Join(words, " "); got != want {
		t.Fatalf("the receipt is %q, want %q", got, want)
	}
}

func TestEachActionIsConfirmedByItsOwnProgress(t *testing.T) {
	for action, own := range map[string]func(*wire.Progress) **wire.Position{
		api.ActionPause:  func(p *wire.Progress) **wire.Position { return &p.Frozen },
		api.ActionRevoke: func(p *wire.Progress) **wire.Position { return &p.Destroyed },
		api.ActionResume: func(p *wire.Progress) **wire.Position { return &p.Thawed },
	} {
		t.Run(action, func(t *testing.T) {
			inTerm(t, []string{"n2", "n1"}, func(t *testing.T, l *leader) {
				r := l.open("r", action)
				others, done := all(r.GetPosition()), &wire.Progress{}
				*own(others), *own(done) = &wire.Position{Epoch: 1, Index: r.GetPosition().GetIndex() - 1}, r.GetPosition()
				l.Advance("n1", others)
				l.Advance("n2", all(&wire.Position{Epoch: 0, Index: 99}))
				l.Advance("stranger", done)
				expect(t, l.peek(r), "open n1:? n2:?")

				time.Sleep(time.Second)
				l.Advance("n1", done)
				l.Advance("n1", done) // A repeat does not count for the other node.
				l.Advance("n1", nil)
				expect(t, l.peek(r), "open n1:1s n2:?")

				time.AfterFunc(2*time.Second, func() { l.Advance("n2", done) })
				expect(t, l.wait(r, 2*time.Second), "confirmed n1:1s n2:3s")
			})
		})
	}
}

func TestStopThatReachesNoNodeIsConfirmed(t *testing.T) {
	inTerm(t, nil, func(t *testing.T, l *leader) { expect(t, l.wait(l.open("r", api.ActionRevoke), 0), "confirmed") })
}

func TestDeadlineNeverMoves(t *testing.T) {
	inTerm(t, []string{"cut-off", "n1"}, func(t *testing.T, l *leader) {
		deadline, r := time.Now().Add(allowance), l.open("r", api.ActionPause)
		time.Sleep(5 * time.Second)
		l.Advance("n1", all(r.GetPosition()))
		l.open("again", api.ActionPause)
		synctest.Wait()
		l.stop()
		l.elect()
		first := l.wait(r, allowance-5*time.Second)
		expect(t, first, "open cut-off:? n1:5s")
		l.wait(r, 0)

		// A late confirmation is recorded as late, and changes no receipt that was handed out.
		time.Sleep(time.Minute)
		l.Advance("cut-off", all(r.GetPosition()))
		expect(t, l.peek(r), "confirmed cut-off:1m12s n1:5s")
		expect(t, first, "open cut-off:? n1:5s")
		if got := l.peek(r).GetDeadline().AsTime(); !got.Equal(deadline) {
			t.Errorf("the deadline is %s, want %s", got, deadline)
		}
	})
}

func TestAStepOfTheClockMovesNoWait(t *testing.T) {
	for _, step := range []time.Duration{time.Hour, -time.Hour} {
		inTerm(t, []string{"cut-off"}, func(_ *testing.T, l *leader) {
			inherited := l.open("inherited", api.ActionPause)
			time.Sleep(time.Second)
			l.stop()
			l.elect()
			own := l.open("own", api.ActionPause)
			l.peek(own)
			l.step = step
			l.wait(inherited, allowance-time.Second)
			l.wait(own, time.Second)
		})
	}
}

func TestALeaderWhoseClockIsBehindWaitsNoLongerThanTheAllowance(t *testing.T) {
	inTerm(t, []string{"cut-off"}, func(_ *testing.T, l *leader) {
		r := l.open("r", api.ActionPause)
		l.stop()
		l.step = -time.Hour
		l.elect()
		l.wait(r, allowance)
	})
}

func TestAWaitThatIsCutShortSaysSo(t *testing.T) {
	inTerm(t, []string{"cut-off"}, func(t *testing.T, l *leader) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		receipt, err := l.Await(ctx, l.open("r", api.ActionPause))
		if expect(t, receipt, "open cut-off:?"); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("got %v, want the context's error", err)
		}
	})
}

func TestConfirmationsAreAnsweredAtOnceAndCommittedLater(t *testing.T) {
	inTerm(t, []string{"n1", "n2"}, func(t *testing.T, l *leader) {
		r := l.open("r", api.ActionPause)
		l.Fail(errors.New("the disk is full"))
		l.Advance("n1", all(r.GetPosition()))
		expect(t, l.peek(r), "open n1:0s n2:?")
		time.Sleep(3 * retryPeriod / 2)
		l.Fail(nil)
		time.Sleep(retryPeriod)

		// This one the leader takes to its grave, and the next hears again.
		l.Fail(errors.New("leadership is lost"))
		l.Advance("n2", all(r.GetPosition()))
		expect(t, l.peek(r), "confirmed n1:0s n2:2.5s")
		l.stop()
		l.Fail(nil)
		l.elect()
		expect(t, l.peek(r), "open n1:0s n2:?")
		l.Advance("n2", all(r.GetPosition()))
		synctest.Wait()

		l.stop()
		var snapshot bytes.Buffer
		if err := errors.Join(l.State.Snapshot().Encode(&snapshot), l.State.Restore(&snapshot)); err != nil {
			t.Fatal(err)
		}
		l.elect()
		expect(t, l.wait(r, 0), "confirmed n1:0s n2:2.5s")
	})
}

func TestAFleetsConfirmationsShareAFewEntries(t *testing.T) {
	nodes := make([]string, 200)
	for i := range nodes {
		nodes[i] = fmt.Sprint("n", i)
	}
	inTerm(t, nodes, func(t *testing.T, l *leader) {
		// More confirmations than one command may hold.
		var last *wire.ReceiptRecord
		for i := range maxSaved/len(nodes) + 5 {
			last = l.open(fmt.Sprint("r", i), api.ActionPause)
		}
		before := l.Entries()
		var reports sync.WaitGroup
		for _, node := range nodes {
			reports.Go(func() { l.Advance(node, all(last.GetPosition())) })
		}
		reports.Wait()
		time.Sleep(time.Second)
		if entries := l.Entries() - before; entries < 2 || entries > 3 {
			t.Errorf("the confirmations took %d entries, want 2 or 3", entries)
		}
		l.State.Read(func(s *state.State) {
			for _, node := range nodes {
				for record := range s.Owed(node) {
					t.Fatalf("the log lacks %s's confirmation of %s", node, record.GetHead().GetId())
				}
			}
		})
		if l.stop(); len(l.entries)+len(l.unsaved) > 0 {
			t.Errorf("the book still holds %d receipts", len(l.entries))
		}
	})
}

func TestSuccessorOfARemovedNodeConfirmsNothingForIt(t *testing.T) {
	inTerm(t, []string{"n1"}, func(t *testing.T, l *leader) {
		r := l.open("r", api.ActionRevoke)
		l.peek(r)
		l.Must(&wire.Command{Kind: &wire.Command_RemoveNode{RemoveNode: &wire.RemoveNode{Name: "n1", Unreachable: true}}})
		l.AddNode("n1", 0)
		l.Advance("n1", all(r.GetPosition()))
		expect(t, l.peek(r), "open n1:removed")
	})
}

func TestTheBookForgetsWhatTheStateHasDropped(t *testing.T) {
	inTerm(t, []string{"cut-off"}, func(t *testing.T, l *leader) {
		first := l.open("first", api.ActionPause)
		for i := range 2 * statetest.Receipts {
			l.peek(l.open(fmt.Sprint("r", i), api.ActionPause))
		}
		expect(t, l.wait(first, allowance), "open cut-off:?")
		time.Sleep(sweepPeriod)
		if l.stop(); len(l.entries) != statetest.Receipts {
			t.Errorf("the book holds %d receipts, want %d", len(l.entries), statetest.Receipts)
		}
	})
}
