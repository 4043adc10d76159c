package watchdog

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
)

const (
	// sweepEvery is the longest that a VM runs after it was started or thawed with no lease. The
	// clock is read at least this often during a lease too, as Go's timers sleep through a suspend.
	sweepEvery = 100 * time.Millisecond
	// freezeTimeout is how long a group may take to stop before that is reported.
	freezeTimeout = 5 * time.Second
)

// groups is what the guard needs of a cgroup tree.
type groups interface {
	List() ([]string, error)
	Freeze(ctx context.Context, id string) error
}

// guard holds the lease, and freezes the groups while there is none.
type guard struct {
	groups  groups
	journal *journal
	renewed chan struct{} // wakes run to look at a new deadline

	mu      sync.Mutex
	until   time.Duration
	spared  map[string]bool
	lapse   *lapse // nil unless a sweep has found the lease ended
	stopped bool
}

// A lapse is the freezing done between the end of one lease and the start of the next.
type lapse struct {
	ctx      context.Context
	cancel   context.CancelFunc
	freezes  sync.WaitGroup
	inFlight sync.Map // group ids, so that a stuck group gathers no more than one goroutine
}

func newGuard(groups groups, journal *journal) *guard {
	return &guard{groups: groups, journal: journal, renewed: make(chan struct{}, 1)}
}

func (g *guard) run(ctx context.Context) {
	for {
		select {
		case <-time.After(g.check()):
		case <-g.renewed:
		case <-ctx.Done():
			return
		}
	}
}

// check sweeps if the lease has ended, and returns how soon to check again.
func (g *guard) check() time.Duration {
	g.mu.Lock()
	defer g.mu.Unlock()
	if left := g.until - host.Uptime(); left > 0 {
		return min(left, sweepEvery)
	}
	if g.lapse == nil {
		g.lapse = new(lapse)
		g.lapse.ctx, g.lapse.cancel = context.WithCancel(context.Background())
		g.journal.note("the node holds no lease; its VMs are being frozen")
	}
	g.sweep(g.lapse)
	return sweepEvery
}

// sweep does not wait for the groups to stop, so that one that is stuck delays no other.
func (g *guard) sweep(l *lapse) {
	ids, err := g.groups.List()
	if err != nil {
		g.journal.fault(err)
	}
	for _, id := range ids {
		if g.spared[id] {
			continue
		}
		if _, busy := l.inFlight.LoadOrStore(id, nil); busy {
			continue
		}
		l.freezes.Go(func() {
			defer l.inFlight.Delete(id)
			if err := g.freeze(l.ctx, id); err != nil && l.ctx.Err() == nil {
				g.journal.fault(err)
			}
		})
	}
}

func (g *guard) freeze(ctx context.Context, id string) error {
	ctx, cancel := context.WithTimeout(ctx, freezeTimeout)
	defer cancel()
	// The agent may be making or destroying the group at this moment.
	if err := g.groups.Freeze(ctx, id); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// extend moves the end of the lease. If that lies ahead, it returns only when every freeze has
// ended, so that none can land after the agent's thaw.
func (g *guard) extend(until time.Duration, spare ...string) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	now := host.Uptime()
	switch {
	case g.stopped:
		return errors.New("it is shutting down; start it again with `bulkhead node watchdog`")
	case until > now+maxExtension:
		return fmt.Errorf("the deadline is %s ahead, and the limit is %s", (until - now).Round(time.Second), maxExtension)
	}
	g.until, g.spared = max(until, 0), make(map[string]bool, len(spare))
	for _, id := range spare {
		g.spared[id] = true
	}
	if until > now && g.endLapse() {
		g.journal.note("the node holds a lease")
	}
	select {
	case g.renewed <- struct{}{}:
	default:
	}
	return nil
}

func (g *guard) endLapse() (ended bool) {
	if g.lapse == nil {
		return false
	}
	g.lapse.cancel()
	g.lapse.freezes.Wait()
	g.lapse = nil
	return true
}

// stop ends the lease for good, and waits until every group has stopped. Call it after run returns.
func (g *guard) stop() error {
	g.mu.Lock()
	g.stopped = true
	g.endLapse()
	g.mu.Unlock()

	ids, err := g.groups.List()
	if err != nil {
		return err
	}
	failures := make([]error, len(ids))
	var freezes sync.WaitGroup
	for i, id := range ids {
		freezes.Go(func() { failures[i] = g.freeze(context.Background(), id) })
	}
	freezes.Wait()
	return errors.Join(failures...)
}
