package state_test

import (
	"bytes"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

// A failure prints its seed; -rapid.seed repeats it, and -rapid.checks searches for longer.

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func TestRandomHistoriesKeepThePromises(t *testing.T) {
	t.Parallel()
	seen := map[string]int{}
	rapid.Check(t, func(t *rapid.T) {
		m := newModel(t, seen)
		followers, wakeUps := map[string]*follower{}, map[string]<-chan struct{}{}
		// The twin is spared every command that was refused, so the two differ if one left a trace.
		twin := state.NewStore()
		r := play(t, 35, func(r *rig, batch *wire.Batch, results []state.Result) {
			accepted := &wire.Batch{Version: batch.Version, UnixNano: batch.UnixNano}
			skip := rapid.Bool().Draw(t, "streams lag")
			r.store.Read(func(s *state.State) {
				for i, result := range results {
					if result.Err != nil {
						seen[api.RefusalOf(result.Err).GetReason()]++
						continue
					}
					m.accept(batch.Commands[i], result, s)
					accepted.Commands = append(accepted.Commands, batch.Commands[i])
				}
				m.compare(s)
				for _, node := range s.Nodes() {
					if followers[node.Name] == nil {
						followers[node.Name] = &follower{}
						followers[node.Name].catchUp(s, node)
					}
					m.checkStream(s, node, followers[node.Name], closed(wakeUps[node.Name]), skip)
				}
			})
			for _, name := range nodeNames {
				if !skip || wakeUps[name] == nil {
					wakeUps[name] = r.store.NodeChanged(name)
				}
			}
			apply(t, twin, len(r.log)-1, accepted)
			if len(accepted.Commands) < len(results) && !bytes.Equal(encode(t, twin.Snapshot()), encode(t, r.store.Snapshot())) {
				t.Fatalf("a refused command changed the state: %v gave %v", batch, results)
			}
		})
		restored(t, encode(t, r.store.Snapshot())).Read(m.compare)
	})
	t.Log(seen)
	for _, event := range append([]string{
		"placed", "placement refused", "core shared", "node claimed", "capacity refused", "create repeated", "pruned", "stream behind",
		api.SessionExited, api.SessionFailed, api.SessionRevoked,
		api.RefusalHeld, api.RefusalQueueFull, api.RefusalOverQuota, api.RefusalKeyReused, api.RefusalInUse, api.RefusalNodeRevoked,
		"drain cancelled", "stale expiry", "stopped by a drain", "spared by a drain", "stopped on resume", "node erased",
		api.SessionLost, "stop repeated", "receipt dropped", "party confirmed", "party removed", "hold not lifted", "ramp advanced", "ramp done", "stale step",
		"supervised", "supervision lifted", "supervision kept",
		"recovered", "lost in a recovery", "first word",
		api.RefusalNodeDraining, api.RefusalNotDrained, api.RefusalNodeReleasing,
	}, idleEvents...) {
		if seen[event] == 0 && !t.Failed() {
			t.Errorf("no history reached %q, so the generator has become too tame", event)
		}
	}
}

// transcript renders all that callers learn from a batch's results.
func transcript(results []state.Result) string {
	var text []byte
	for _, result := range results {
		text = fmt.Appendln(text, result.Err, result.Sessions, result.Accepted)
		if receipt := result.Receipt; receipt != nil {
			text = fmt.Appendln(text, receipt.Sequence, receipt.Head.Deadline.AsTime(), len(receipt.Parties))
		}
		if stop := result.Stop; stop != nil {
			text = fmt.Appendln(text, stop.Position.Index, stop.Nodes, stop.Sessions, stop.Freed, stop.Hold.GetId(), holdIDs(stop.Lifted), holdIDs(stop.Remaining))
		}
	}
	return string(text)
}

// history is a log, what each entry gave, and the state before and after each.
type history struct {
	log         []*wire.Batch
	transcripts []string
	// snapshots are not encoded until the log has moved on, as in Raft.
	snapshots []*state.Snapshot
}

func record(t *rapid.T, batches int) history {
	h := history{snapshots: []*state.Snapshot{state.NewStore().Snapshot()}}
	h.log = play(t, batches, func(r *rig, _ *wire.Batch, results []state.Result) {
		h.snapshots, h.transcripts = append(h.snapshots, r.store.Snapshot()), append(h.transcripts, transcript(results))
	}).log
	return h
}

func longHistory(seed int) history {
	return rapid.Custom(func(t *rapid.T) history { return record(t, 60) }).Example(seed)
}

// replayFrom restores the snapshot at a cut, and checks that the rest of the log comes out as it did.
func (h history) replayFrom(t tester, cut int) {
	store := restored(t, encode(t, h.snapshots[cut]))
	for i := cut; i < len(h.log); i++ {
		if got := transcript(apply(t, store, i, h.log[i])); got != h.transcripts[i] {
			t.Fatalf("after a restore at %d, entry %d gave\n%swant\n%s", cut, i+1, got, h.transcripts[i])
		}
	}
	if !bytes.Equal(encode(t, store.Snapshot()), encode(t, h.snapshots[len(h.log)])) {
		t.Fatalf("a restore at %d and the tail differ from a full replay", cut)
	}
}

// Trying every cut costs the square of a history's length, so most histories are short.
func TestSnapshotPlusTailEqualsReplayAtEveryCut(t *testing.T) {
	t.Parallel()
	everyCut := func(t tester, h history) {
		for cut := range h.snapshots {
			h.replayFrom(t, cut)
		}
	}
	rapid.Check(t, func(t *rapid.T) { everyCut(t, record(t, 8)) })
	for seed := range 4 {
		everyCut(t, longHistory(seed))
	}
}

func TestReplaysAtOtherTimesAreEqual(t *testing.T) {
	for seed := range 5 {
		h := longHistory(seed)
		// The bubble's clock starts in 2000, so replays run both long before and long after the log's times.
		synctest.Test(t, func(t *testing.T) {
			for range 3 {
				h.replayFrom(t, 0)
				time.Sleep(50 * 365 * 24 * time.Hour)
			}
		})
	}
}
