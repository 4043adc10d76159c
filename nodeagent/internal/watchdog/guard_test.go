package watchdog

import (
	"context"
	"errors"
	"io"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
)

// scripted groups misbehave in ways that a kernel cannot be asked to.
type scripted map[string]func(context.Context) error

func (s scripted) Freeze(ctx context.Context, id string) error { return s[id](ctx) }

func (s scripted) List() (ids []string, _ error) {
	for id := range s {
		ids = append(ids, id)
	}
	return ids, nil
}

// scriptedGuard is for a synctest bubble, in which sleeping only moves a fake clock.
func scriptedGuard(t *testing.T, log zerolog.Logger, groups scripted) *guard {
	journal := newJournal(log)
	t.Cleanup(journal.close)
	return newGuard(groups, journal)
}

func TestNeitherAStuckGroupNorAStuckLogDelaysOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stuckLog := zerolog.New(io.Discard).Hook(zerolog.HookFunc(func(*zerolog.Event, zerolog.Level, string) {
			<-t.Context().Done()
		}))
		var stuck, healthy atomic.Int64
		g := scriptedGuard(t, stuckLog, scripted{
			"stuck":   func(context.Context) error { stuck.Add(1); <-t.Context().Done(); return nil },
			"failing": func(context.Context) error { return errors.New("broken") },
			"healthy": func(context.Context) error { healthy.Add(1); return nil },
		})
		background(t, func(ctx context.Context) error {
			g.run(ctx)
			return g.stop()
		})

		const sweeps = 2 * maxPendingEntries
		time.Sleep(sweeps*sweepEvery - sweepEvery/2)
		if stuck.Load() != 1 || healthy.Load() != sweeps {
			t.Errorf("got %d freezes of the stuck group and %d of the healthy one, want 1 and %d", stuck.Load(), healthy.Load(), sweeps)
		}
	})
}

// Were extend to return first, the agent would thaw, and the late freeze would stop a VM that
// nothing thaws again.
func TestExtendWaitsForFreezesInFlight(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var landed atomic.Int64
		g := scriptedGuard(t, zerolog.Nop(), scripted{"slow": func(ctx context.Context) error {
			<-ctx.Done()
			time.Sleep(time.Second)
			landed.Add(1)
			return nil
		}})
		g.check()

		must(t, g.extend(host.Uptime()+maxExtension))
		atReturn := landed.Load()
		g.check()
		time.Sleep(time.Minute)
		if atReturn != 1 || landed.Load() != 1 {
			t.Errorf("%d freezes had landed when extend returned and %d later, want 1 and 1", atReturn, landed.Load())
		}
	})
}

func TestStopReportsAGroupThatWillNotFreeze(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := scriptedGuard(t, zerolog.Nop(), scripted{"stuck": func(ctx context.Context) error {
			<-ctx.Done()
			return ctx.Err()
		}})
		if err := g.stop(); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("got %v, want context.DeadlineExceeded", err)
		}
		wantError(t, g.extend(host.Uptime()+time.Minute), "shutting down")
	})
}
