package chaos

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/simnode"
)

const (
	workers        = 8
	attemptTimeout = time.Second
	maxThinkTime   = 120 * time.Millisecond

	// The search for a linearization doubles with each write whose outcome is unknown. So a pool
	// is soon replaced, and once it has maxDoubts of them its writes are repeated until answered.
	retireAfter = 20
	maxDoubts   = 5
	// maxPauses is under the servers' limit of holds on one scope, which the model leaves out.
	maxPauses = 12
	// lastNumber is kept for the revoke that retires a pool.
	lastNumber = 63
)

// lane is a succession of pools that are alike.
type lane struct {
	tenant, sensitivity string
	vcpus, warm         uint32
	parks               bool
}

// The lanes compete for too few cores. Two tenants want the one claimable node.
var (
	lanes = []lane{{"acme", "internal", 1, 2, true}, {"globex", "internal", 3, 0, false}, {"acme", "restricted", 2, 1, false}, {"globex", "restricted", 1, 1, true}}

	laneNodes = []nodeSpec{
		{"shared-smt", "internal", "shared", simnode.Topology{Cores: 4, ThreadsPerCore: 2}},
		{"acme-internal", "internal", "acme", simnode.Topology{Cores: 3, ThreadsPerCore: 1}},
		{"acme-smt4", "restricted", "acme", simnode.Topology{Cores: 2, ThreadsPerCore: 4}},
		{"globex-smt", "restricted", "globex", simnode.Topology{Cores: 2, ThreadsPerCore: 2}},
		{"claimable", "restricted", "claimable", simnode.Topology{Cores: 3, ThreadsPerCore: 2}},
	}
)

func sensitivityOf(pool string) string {
	_, name, _ := strings.Cut(pool, "/")
	sensitivity, _, _ := strings.Cut(name, "-")
	return sensitivity
}

// workload is clients that create, stop, pause, resume and read at random, and their history.
type workload struct {
	*fleet
	// strict leaves all retrying to the product's client, at its defaults, and allows no failure.
	strict  bool
	current []atomic.Pointer[pool]
	// writes counts those that were acknowledged.
	writes atomic.Int64
	finish func()

	mu      sync.Mutex
	pools   []*pool
	history []operation
}

// worker makes one call at a time.
type worker struct {
	*workload
	id     int
	random *rand.Rand
	// client is set if the workload is strict.
	client *api.Client
}

func (f *fleet) startWorkload(seed uint64, strict bool) *workload {
	w := &workload{fleet: f, strict: strict, current: make([]atomic.Pointer[pool], len(lanes))}
	var running sync.WaitGroup
	var finished atomic.Bool
	w.finish = func() {
		finished.Store(true)
		running.Wait()
	}
	repeat := func(k *worker, act func()) {
		running.Go(func() {
			for !finished.Load() && !f.t.Failed() {
				act()
				time.Sleep(time.Duration(k.random.Int64N(int64(maxThinkTime))))
			}
		})
	}
	for i := range lanes {
		k := w.newWorker(seed, workers+i)
		w.current[i].Store(k.openPool(lanes[i]))
		repeat(k, func() { k.retireIfUsed(i) })
	}
	for id := range workers {
		k := w.newWorker(seed, id)
		repeat(k, k.act)
	}
	f.t.Cleanup(w.judge)
	return w
}

func (w *workload) newWorker(seed uint64, id int) *worker {
	k := &worker{workload: w, id: id, random: rand.New(rand.NewPCG(seed, uint64(1+id)))}
	if w.strict {
		k.client = w.newClient(0, w.startingAt(w.servers[id%len(w.servers)])...)
	}
	return k
}

// awaitWrites waits until so many more writes have been acknowledged.
func (w *workload) awaitWrites(count int64) {
	w.t.Helper()
	goal := w.writes.Load() + count
	until(w.t, "writes are acknowledged", func() bool { return w.writes.Load() >= goal })
}

func (k *worker) openPool(l lane) *pool {
	k.mu.Lock()
	p := &pool{name: fmt.Sprintf("%s/%s-%d", l.tenant, l.sensitivity, len(k.pools)), ids: map[int]string{}}
	k.pools = append(k.pools, p)
	k.mu.Unlock()
	spec := newPool(p.name, l.sensitivity, l.vcpus)
	if spec.Warm = l.warm; l.parks {
		spec.ParkAfter = durationpb.New(time.Second)
	}
	k.send(call{attempt: func(ctx context.Context, client *api.Client, _ *operation) error {
		_, err := client.Fleet.Apply(ctx, applyRequest(spec))
		return err
	}}, true)
	return p
}

func (k *worker) retireIfUsed(lane int) {
	p := k.current[lane].Load()
	p.mu.Lock()
	used := p.numbered >= retireAfter
	p.mu.Unlock()
	if used {
		k.current[lane].Store(k.openPool(lanes[lane]))
		k.record(p.hold(revoke, lastNumber, attemptTimeout/4), true)
	}
}

func (k *worker) act() {
	p := k.current[k.random.IntN(len(lanes))].Load()
	p.mu.Lock()
	c := k.choose(p)
	mayDoubt := c.verb.writes() && p.doubts < maxDoubts && k.random.IntN(4) > 0
	if mayDoubt {
		p.doubts++
	}
	p.mu.Unlock()
	if op := k.record(c, c.verb.writes() && !mayDoubt); mayDoubt && op.outcome != unknown {
		p.mu.Lock()
		p.doubts--
		p.mu.Unlock()
	}
}

// choose is called under the pool's lock.
func (k *worker) choose(p *pool) call {
	switch roll := k.random.IntN(100); {
	case roll < 25 && p.numbered < lastNumber:
		p.numbered++
		return p.create(p.numbered-1, []string{"", "red", "blue"}[k.random.IntN(3)])
	case roll < 40 && len(p.ids) > 0:
		number := slices.Sorted(maps.Keys(p.ids))[k.random.IntN(len(p.ids))]
		return p.stop(number, p.ids[number])
	case roll >= 40 && roll < 47 && p.numbered < lastNumber && p.pauses < maxPauses:
		p.numbered, p.pauses = p.numbered+1, p.pauses+1
		return p.hold(pause, p.numbered-1, time.Duration(k.random.IntN(2))*attemptTimeout/4)
	case roll >= 47 && roll < 60:
		return p.resume()
	case roll < 80:
		return p.listHolds()
	}
	return p.listSessions()
}

// record leaves out only what cannot have had an effect: a read that failed, or a write that was never attempted.
func (k *worker) record(c call, insist bool) operation {
	op := k.send(c, insist)
	if op.outcome == "" || op.outcome == unknown && !op.verb.writes() {
		return op
	}
	if op.outcome == done && op.verb.writes() {
		k.writes.Add(1)
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.history = append(k.history, op)
	return op
}

// send asks a random server, and to insist goes on asking until one answers.
func (k *worker) send(c call, insist bool) operation {
	c.client, c.called, c.returned = k.id, host.Uptime(), never
	for {
		op := c.operation
		op.outcome = done
		err := k.attempt(c, &op)
		// An earlier attempt to create that is still on its way may land after this one's refusal.
		if err == nil && (op.verb != create || op.outcome != refused || c.outcome != unknown) {
			op.returned = host.Uptime()
			return op
		}
		if api.RefusalOf(err).GetReason() != api.RefusalNoLeader {
			c.outcome = unknown
		}
		if k.t.Context().Err() != nil || err == nil {
			return c.operation
		}
		if k.strict || !isOutage(err) {
			k.t.Errorf("a call failed: %s %v in pool %s: %v", c.verb, c.subject, c.pool, err)
			return c.operation
		}
		if !insist {
			return c.operation
		}
		time.Sleep(maxThinkTime / 2)
	}
}

func (k *worker) attempt(c call, op *operation) error {
	if k.client != nil {
		return c.attempt(k.t.Context(), k.client, op)
	}
	ctx, cancel := context.WithTimeout(k.t.Context(), attemptTimeout)
	defer cancel()
	return c.attempt(ctx, k.servers[k.random.IntN(len(k.servers))].direct, op)
}

// isOutage reports whether a fault is a fair excuse for err.
func isOutage(err error) bool {
	return connect.CodeOf(err) == connect.CodeUnavailable || connect.CodeOf(err) == connect.CodeDeadlineExceeded
}
