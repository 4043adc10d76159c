package absence_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/absence"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/statetest"
)

const after = time.Minute

// leader has a node "n1" with one session, and "n2" with two. It has heard from neither for years.
type leader struct {
	*statetest.Fleet
	mu    sync.Mutex
	heard map[string]time.Time
	// stall is how long the next proposal takes.
	stall time.Duration
}

func lead(t *testing.T) *leader {
	l := &leader{Fleet: statetest.New(t), heard: map[string]time.Time{}}
	l.AddNode("n1", 1)
	l.AddNode("n2", 2)
	statetest.Run(t, func(ctx context.Context) {
		absence.Watch(ctx, absence.Config{State: l.State, Raft: l, After: after, Silence: func(node string) time.Duration {
			l.mu.Lock()
			defer l.mu.Unlock()
			return time.Since(l.heard[node])
		}})
	})
	return l
}

func (l *leader) Propose(ctx context.Context, command *wire.Command) (state.Result, error) {
	l.mu.Lock()
	stall := l.stall
	l.stall = 0
	l.mu.Unlock()
	time.Sleep(stall)
	return l.Fleet.Propose(ctx, command)
}

func (l *leader) hear(node string, stall time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.heard[node], l.stall = time.Now(), stall
}

func (l *leader) expectLost(t *testing.T, wait time.Duration, want int) {
	t.Helper()
	time.Sleep(wait)
	synctest.Wait()
	if got := l.Count(api.SessionLost); got != want {
		t.Fatalf("%d sessions are lost, want %d", got, want)
	}
}

func TestAbsenceCountsFromTheTermOrTheLastWord(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := lead(t)
		l.expectLost(t, after-time.Second, 0)
		l.hear("n2", 0)
		l.expectLost(t, time.Second, 1)
		l.expectLost(t, after-2*time.Second, 1)
		l.expectLost(t, time.Second, 3)

		before := l.Entries()
		if time.Sleep(2 * after); l.Entries() != before {
			t.Error("a node with nothing left to lose is still written to the log")
		}
	})
}

func TestALossThatCannotBeCommittedIsTriedAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := lead(t)
		l.Fail(errors.New("the disk is full"))
		l.expectLost(t, 2*after, 0)
		l.hear("n2", 0)
		l.Fail(nil)
		l.expectLost(t, time.Second, 1)
	})
}

func TestALeaderThatWasStalledCountsAfresh(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := lead(t)
		l.expectLost(t, after/2, 0)
		l.hear("n2", 10*after)
		l.expectLost(t, after/2+10*after, 1)
		l.expectLost(t, after, 1)
		l.expectLost(t, time.Second, 3)
	})
}

func TestLimit(t *testing.T) {
	for _, c := range []struct{ wanted, lease, want time.Duration }{
		{0, 10 * time.Second, 10 * time.Minute},
		{0, 10 * time.Minute, 30 * time.Minute},
		{3 * time.Second, time.Second, 3 * time.Second},
		{29 * time.Second, 10 * time.Second, 0},
		{-time.Hour, time.Second, 0},
	} {
		got, err := absence.Limit(c.wanted, c.lease)
		if got != c.want || c.want == 0 && (err == nil || !strings.Contains(err.Error(), "--lost-after")) {
			t.Errorf("%s with a lease of %s gave %s and %v, want %s", c.wanted, c.lease, got, err, c.want)
		}
	}
}
