package ramp_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/ramp"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/statetest"
)

const sessions = 100

var pool = &pb.Scope{Kind: api.ScopePool, Name: statetest.Pool}

func pausedFleet(t *testing.T) *statetest.Fleet {
	f := statetest.New(t)
	f.AddNode("n1", sessions)
	f.Must(&wire.Command{Kind: &wire.Command_AddHold{AddHold: &wire.AddHold{Hold: &pb.Hold{Scope: pool, Action: api.ActionPause, Kind: api.HoldOperator}}}})
	return f
}

func lead(t *testing.T, f *statetest.Fleet) (stop func()) {
	return statetest.Run(t, func(ctx context.Context) { ramp.Run(ctx, ramp.Config{State: f.State, Raft: f}) })
}

func resume(f *statetest.Fleet, rate uint32) {
	f.Must(&wire.Command{Kind: &wire.Command_LiftHolds{LiftHolds: &wire.LiftHolds{
		Scope: pool, Kinds: []string{api.HoldOperator}, Rate: rate, Ticket: &wire.Ticket{Kind: api.HoldOperator},
	}}})
}

func expectFreed(t *testing.T, f *statetest.Fleet, after time.Duration, want int) {
	t.Helper()
	time.Sleep(after)
	synctest.Wait()
	if got := sessions - f.Count(api.SessionPaused); got != want {
		t.Fatalf("%d sessions run, want %d", got, want)
	}
}

func TestARampKeepsToItsRateInFewEntries(t *testing.T) {
	for rate, afterTwoSeconds := range map[uint32]int{1: 2, 4: 8, 15: 30, 40: 80, 1 << 31: sessions} {
		synctest.Test(t, func(t *testing.T) {
			f := pausedFleet(t)
			lead(t, f)
			resume(f, rate)
			before := f.Entries()
			expectFreed(t, f, 0, 0)
			expectFreed(t, f, 2*time.Second, afterTwoSeconds)
			if entries := f.Entries() - before; entries > 20 {
				t.Errorf("two seconds at %d a second took %d entries", rate, entries)
			}
			expectFreed(t, f, sessions*time.Second, sessions)
			before = f.Entries()
			if time.Sleep(time.Minute); f.Entries() != before {
				t.Error("a ramp that is over is still being advanced")
			}
		})
	}
}

func TestNeitherAFailoverNorAnOutageEndsInABurst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := pausedFleet(t)
		stop := lead(t, f)
		resume(f, 2)
		expectFreed(t, f, time.Second, 2)
		stop()
		expectFreed(t, f, time.Minute, 2)
		lead(t, f)
		expectFreed(t, f, time.Second, 4)

		f.Fail(errors.New("the disk is full"))
		expectFreed(t, f, time.Minute, 4)
		f.Fail(nil)
		expectFreed(t, f, time.Second, 6)
	})
}

func TestResumingAgainChangesTheRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := pausedFleet(t)
		lead(t, f)
		resume(f, 1)
		expectFreed(t, f, 3*time.Second, 3)
		resume(f, 10)
		expectFreed(t, f, 0, 3)
		expectFreed(t, f, 2*time.Second, 23)
		resume(f, 0)
		expectFreed(t, f, 0, sessions)
	})
}
