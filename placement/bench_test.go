package placement_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/placement"
)

// fleet is shared nodes of 32 cores, 64 threads and 256 GiB in two NUMA nodes, under sessions of 1
// to 16 vCPUs with 1 to 4 GiB each. One session in eight is in a group.
type fleet struct {
	*placement.Cluster
	random  *rand.Rand
	cores   int
	running []string
	created int
}

func newFleet(tb testing.TB, nodes int) *fleet {
	f := &fleet{Cluster: placement.NewCluster(), random: rand.New(rand.NewPCG(1, 2)), cores: nodes * 32}
	for i := range nodes {
		n := machine{cores: 32, smt: 2, caches: 4, numa: 2, mib: 256 << 10}.node(fmt.Sprint("node-", i))
		n.OverheadMiB = 64
		must(tb, f.SetNode(n))
	}
	return f
}

func (f *fleet) request() placement.Request {
	f.created++
	vcpus := []int{1, 1, 2, 2, 2, 4, 4, 8, 16}[f.random.IntN(9)]
	r := placement.Request{
		Session: fmt.Sprint("s", f.created), Tenant: "acme", Pool: "acme/a", Sensitivity: placement.Internal,
		VCPUs: vcpus, MemoryMiB: vcpus << (10 + f.random.IntN(3)), Overcommit: 2,
	}
	if f.random.IntN(8) == 0 {
		r.Group = fmt.Sprint("g", f.created/64)
	}
	return r
}

func (f *fleet) start(tb testing.TB) bool {
	r := f.request()
	p, ok := f.Place(r, nil)
	if ok {
		must(tb, f.Assign(r, p))
		f.running = append(f.running, r.Session)
	}
	return ok
}

func (f *fleet) stopAny() {
	i, last := f.random.IntN(len(f.running)), len(f.running)-1
	f.Release(f.running[i])
	f.running[i], f.running = f.running[last], f.running[:last]
}

func (f *fleet) percentFull() float64 { return 100 * float64(f.Usage("acme").Cores) / float64(f.cores) }

// fill brings the fleet to a share of its cores and ages it there, so that the gaps are scattered.
func (f *fleet) fill(tb testing.TB, percent float64) {
	for f.percentFull() < percent {
		if !f.start(tb) {
			tb.Fatalf("a session was refused at %.1f%% full", f.percentFull())
		}
	}
	for range len(f.running) {
		for f.stopAny(); f.percentFull() < percent; {
			if !f.start(tb) {
				tb.Fatalf("after churn, a session was refused at %.1f%% full", f.percentFull())
			}
		}
	}
}

func TestNothingIsRefusedBelow90PercentFull(t *testing.T) {
	f := newFleet(t, 200)
	f.fill(t, 90)
	for f.start(t) {
		continue
	}
	t.Logf("the first refusal came at %.1f%% of the cores", f.percentFull())
}

func BenchmarkFleet90PercentFull(b *testing.B) {
	for _, nodes := range []int{1000, 10000} {
		b.Run(fmt.Sprint("nodes=", nodes), func(b *testing.B) {
			f := newFleet(b, nodes)
			f.fill(b, 90)
			requests := make([]placement.Request, 1024)
			for i := range requests {
				requests[i] = f.request()
			}
			b.Run("place", func(b *testing.B) {
				for i := 0; b.Loop(); i++ {
					if _, ok := f.Place(requests[i%len(requests)], nil); !ok {
						b.Fatal("a session was refused")
					}
				}
			})
			b.Run("place+assign+release", func(b *testing.B) {
				for b.Loop() {
					f.start(b)
					for f.percentFull() > 90 {
						f.stopAny()
					}
				}
			})
			b.Run("explain", func(b *testing.B) {
				for i := 0; b.Loop(); i++ {
					f.Explain(requests[i%len(requests)], nil)
				}
			})
		})
	}
}
