package drain_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/drain"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

const year = 365 * 24 * time.Hour

// leader is a log of one member. The bubble's clock is its monotonic one, and its wall clock can step.
type leader struct {
	t     *testing.T
	store *state.Store
	step  atomic.Int64
	down  atomic.Bool

	mu    sync.Mutex
	index uint64
}

func newLeader(t *testing.T) *leader {
	l := &leader{t: t, store: state.NewStore()}
	l.must(&wire.Command{Kind: &wire.Command_Bootstrap{Bootstrap: &wire.Bootstrap{Cluster: &wire.Cluster{}, Operator: &wire.Token{Hash: []byte("operator")}}}})
	for _, name := range []string{"a", "b"} {
		l.must(&wire.Command{Kind: &wire.Command_AddJoinGrant{AddJoinGrant: &wire.JoinGrant{ExpiresUnixNano: time.Now().Add(time.Hour).UnixNano()}}})
		l.must(&wire.Command{Kind: &wire.Command_JoinNode{JoinNode: &wire.JoinNode{Name: name}}})
	}
	return l
}

func (l *leader) wallClock() time.Time { return time.Now().Round(0).Add(time.Duration(l.step.Load())) }

func (l *leader) Propose(_ context.Context, command *wire.Command) (state.Result, error) {
	if l.down.Load() {
		return state.Result{}, errors.New("the disk is full")
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.index++
	results, err := l.store.Apply(l.index, &wire.Batch{Version: state.LogVersion, UnixNano: l.wallClock().UnixNano(), Commands: []*wire.Command{command}})
	if err != nil {
		return state.Result{}, err
	}
	return results[0], results[0].Err
}

func (l *leader) must(command *wire.Command) {
	l.t.Helper()
	if _, err := l.Propose(l.t.Context(), command); err != nil {
		l.t.Fatal(err)
	}
}

func (l *leader) drain(node string, deadline time.Duration) {
	l.must(&wire.Command{Kind: &wire.Command_DrainNode{DrainNode: &wire.DrainNode{Name: node, Deadline: durationpb.New(deadline)}}})
}

func (l *leader) lead() {
	go drain.Expire(l.t.Context(), drain.Config{State: l.store, Raft: l, WallClock: l.wallClock})
	synctest.Wait()
}

func (l *leader) expired(name string) (expired bool) {
	synctest.Wait()
	l.store.Read(func(s *state.State) {
		node, _ := s.Node(name)
		expired = s.DrainOf(node).GetExpired()
	})
	return expired
}

func (l *leader) expiresIn(node string, want time.Duration) {
	l.t.Helper()
	if want > 0 {
		if time.Sleep(want - time.Nanosecond); l.expired(node) {
			l.t.Fatalf("the drain of %s expired before %s had passed", node, want)
		}
		time.Sleep(time.Nanosecond)
	}
	if !l.expired(node) {
		l.t.Fatalf("the drain of %s has not expired after %s", node, want)
	}
}

func TestAStepOfTheWallClockMovesNoDeadline(t *testing.T) {
	for _, step := range []time.Duration{year, -year} {
		synctest.Test(t, func(t *testing.T) {
			l := newLeader(t)
			l.lead()
			l.drain("a", time.Hour)
			time.Sleep(10 * time.Minute)
			l.step.Store(int64(step))
			l.drain("b", time.Minute) // This also has the loop look at the other drain again.
			l.expiresIn("b", time.Minute)
			l.expiresIn("a", 49*time.Minute)
		})
	}
}

func TestANewLeaderContinuesFromTheRecordedTime(t *testing.T) {
	for name, test := range map[string]struct{ away, step, left time.Duration }{
		"back in time":      {away: 20 * time.Minute, left: 40 * time.Minute},
		"back too late":     {away: 2 * time.Hour, left: 0},
		"clock set back":    {away: 20 * time.Minute, step: -year, left: time.Hour},
		"clock set forward": {away: 20 * time.Minute, step: year, left: 0},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				l := newLeader(t)
				l.drain("a", time.Hour)
				time.Sleep(test.away)
				l.step.Store(int64(test.step))
				l.lead()
				l.expiresIn("a", test.left)
			})
		})
	}
}

func TestDrainingAgainReplacesTheDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLeader(t)
		l.lead()
		l.drain("a", time.Minute)
		time.Sleep(time.Second)
		l.drain("a", time.Hour)
		l.expiresIn("a", time.Hour)
		l.drain("a", 0)
		l.expiresIn("a", 0)

		l.drain("a", time.Minute)
		l.must(&wire.Command{Kind: &wire.Command_DrainNode{DrainNode: &wire.DrainNode{Name: "a"}}})
		entries := l.index
		if time.Sleep(year); l.expired("a") || l.index != entries {
			t.Error("a drain without a deadline was timed")
		}
	})
}

func TestAnExpiryThatCannotBeCommittedIsProposedAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLeader(t)
		l.lead()
		l.drain("a", time.Minute)
		l.down.Store(true)
		time.Sleep(time.Minute)
		synctest.Wait()
		l.down.Store(false)
		l.expiresIn("a", time.Second)
	})
}
