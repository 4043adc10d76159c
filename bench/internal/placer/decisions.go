package placer

import (
	"context"
	"fmt"
	"math/rand/v2"
	"runtime"
	"time"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

const (
	fullPercent = 90
	tenants     = 20
)

func measureDecisions(ctx context.Context, b *measure.Bench) error {
	var deciding, recording, refused [2]measure.Figure
	for run := range b.Runs {
		for i, nodes := range measure.Size(b, [2]int{1000, 10_000}, [2]int{30, 300}) {
			f, err := newFleet(nodes, uint64(run))
			if err != nil {
				return err
			}
			runtime.GC()
			spent, err := f.turnOver(measure.Size(b, 50_000, 500))
			if err != nil {
				return err
			}
			note := func(figure *measure.Figure, name, unit string, total float64) {
				*figure = measure.Figure{Name: fmt.Sprintf("%s, %d nodes", name, nodes), Unit: unit, Label: described, Runs: append(figure.Runs, total/float64(spent.requests))}
			}
			note(&deciding[i], "one decision", "µs", float64(spent.deciding)/float64(time.Microsecond))
			note(&recording[i], "checking and recording it", "µs", float64(spent.recording)/float64(time.Microsecond))
			note(&refused[i], "requests refused", "%", 100*float64(spent.refused))
			b.Logf("%d nodes, %d sessions: %.2f µs to decide and %.2f µs to record", nodes, len(f.running), deciding[i].Runs[run], recording[i].Runs[run])
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
		}
	}
	b.Ratio("decision_growth", measure.AtMost(2), deciding[1], deciding[0])
	for _, figure := range append(recording[:], refused[:]...) {
		b.Figure(figure)
	}
	return nil
}

// fleet is kept at fullPercent of its cores.
type fleet struct {
	*placement.Cluster
	random       *rand.Rand
	cores, taken int
	running      []running
	created      int
}

type running struct{ session, node string }

// effort is what some requests took.
type effort struct {
	requests, refused   int
	deciding, recording time.Duration
}

func tenantName(i int) string { return fmt.Sprint("tenant-", i%tenants) }

// newFleet returns one that is full and aged.
func newFleet(nodes int, seed uint64) (*fleet, error) {
	f := &fleet{Cluster: placement.NewCluster(), random: rand.New(rand.NewPCG(seed, 0))}
	for i := range nodes {
		cores := []int{32, 48, 64}[i%3]
		n := describeNode(i, cores, cores*8<<10)
		if err := f.SetNode(n); err != nil {
			return nil, err
		}
		f.cores += f.freeCores(n.Name)
	}
	quota := placement.NoQuota
	quota.Cores = f.cores / 4
	for i := range tenants {
		f.SetQuota(tenantName(i), quota)
	}
	var filling effort
	for !f.full() {
		if err := f.start(&filling); err != nil {
			return nil, err
		}
		if filling.refused > f.cores {
			return nil, fmt.Errorf("the fleet takes no more at %d%% full", 100*f.taken/f.cores)
		}
	}
	_, err := f.turnOver(len(f.running))
	return f, err
}

func (f *fleet) full() bool { return 100*f.taken >= fullPercent*f.cores }

func (f *fleet) freeCores(node string) int {
	capacity, _ := f.Capacity(node)
	return capacity.FreeCores
}

func (f *fleet) turnOver(requests int) (spent effort, err error) {
	for err == nil && spent.requests < requests {
		for f.full() {
			f.endAny()
		}
		err = f.start(&spent)
	}
	return spent, err
}

func (f *fleet) request() placement.Request {
	f.created++
	tenant, vcpus := tenantName(f.random.IntN(tenants)), []int{1, 1, 2, 2, 2, 4, 4, 8, 16}[f.random.IntN(9)]
	r := placement.Request{
		Session: fmt.Sprint("session-", f.created), Tenant: tenant, Pool: tenant + "/agents", Sensitivity: placement.Internal,
		VCPUs: vcpus, MemoryMiB: vcpus << (10 + f.random.IntN(3)), Overcommit: 2,
	}
	switch kind := f.random.IntN(64); {
	case kind < 8:
		r.Group = fmt.Sprint("group-", f.created/1024)
	case kind < 12:
		r.Parks = true
	case kind < 13:
		r.Isolation = placement.IsolateCache
	}
	return r
}

func (f *fleet) start(spent *effort) error {
	r := f.request()
	began := time.Now()
	p, ok := f.Place(r, nil)
	spent.deciding += time.Since(began)
	if spent.requests++; !ok {
		spent.refused++
		return nil
	}
	free := f.freeCores(p.Node)
	began = time.Now()
	err := f.Assign(r, p)
	spent.recording += time.Since(began)
	f.taken, f.running = f.taken+free-f.freeCores(p.Node), append(f.running, running{r.Session, p.Node})
	return err
}

func (f *fleet) endAny() {
	i, last := f.random.IntN(len(f.running)), len(f.running)-1
	ending := f.running[i]
	f.taken += f.freeCores(ending.node)
	f.Release(ending.session)
	f.taken -= f.freeCores(ending.node)
	f.running[i], f.running = f.running[last], f.running[:last]
}
