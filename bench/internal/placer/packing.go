package placer

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

const (
	packedCores, packedMiB = 64, 1 << 20
	speedStep              = 1.25
	// maxSpeed has every pod arrive before any ends.
	maxSpeed = 1e9
)

func measurePacking(b *measure.Bench) error {
	pods, err := readTrace()
	if err != nil {
		return err
	}
	var ownPace, spedUp []wait
	for nodes := 1; ; nodes++ {
		w, err := replay(pods, nodes, 1)
		if err != nil {
			return err
		}
		if w.refused == nil {
			break
		}
		ownPace = append(ownPace, w)
	}
	if len(ownPace) == 0 {
		return errors.New("the trace does not fill one node")
	}
	for _, nodes := range measure.Size(b, []int{10, 25, 50, 100, 200}, []int{10}) {
		w, err := speedUp(pods, nodes)
		if err != nil {
			return err
		}
		spedUp = append(spedUp, w)
	}
	for _, w := range slices.Concat(ownPace, spedUp) {
		b.Logf("%d nodes, at %.0f times the pace: %.4f when %d vCPUs had to wait, and %d threads were not asked for",
			w.nodes, w.speed, w.packing(), w.refused.vcpus(), w.threads()-w.vcpus)
	}
	reportPacking(b, ownPace, spedUp)
	return nil
}

func reportPacking(b *measure.Bench, ownPace, spedUp []wait) {
	for _, waits := range [][]wait{ownPace, spedUp} {
		slices.SortFunc(waits, func(a, b wait) int { return cmp.Compare(a.packing(), b.packing()) })
	}
	figure := func(name, unit string, value float64) measure.Figure {
		return measure.Figure{Name: name, Unit: unit, Label: described, Runs: []float64{value}}
	}
	median := ownPace[(len(ownPace)-1)/2]
	b.Ratio("packing", measure.AtLeast(0.85),
		figure("requested at the first wait, in the median fleet", "vCPUs", float64(median.vcpus)),
		figure(fmt.Sprintf("its %d nodes", median.nodes), "threads", float64(median.threads())))
	const unit = "vCPUs a thread"
	b.Figure(figure("the same, with CPUs not rounded up", unit, float64(median.milliCPUs)/1000/float64(median.threads())))
	b.Figure(figure(fmt.Sprintf("the worst fleet, of %d nodes", ownPace[0].nodes), unit, ownPace[0].packing()))
	b.Figure(figure(fmt.Sprintf("the worst with arrivals sped up, of %d nodes", spedUp[0].nodes), unit, spedUp[0].packing()))
}

// A wait is how a fleet stood when it first refused a pod, if it did.
type wait struct {
	nodes   int
	speed   float64
	refused *pod
	// vcpus and milliCPUs are what the running pods asked for.
	vcpus, milliCPUs int
}

func (w wait) threads() int { return w.nodes * packedCores * threadsPerCore }

func (w wait) packing() float64 { return float64(w.vcpus) / float64(w.threads()) }

// speedUp finds the slowest pace at which the trace fills a fleet.
func speedUp(pods []pod, nodes int) (wait, error) {
	for speed := 1.0; speed < maxSpeed; speed *= speedStep {
		if w, err := replay(pods, nodes, speed); err != nil || w.refused != nil {
			return w, err
		}
	}
	return wait{}, fmt.Errorf("the trace does not fill %d nodes", nodes)
}

func replay(pods []pod, nodes int, speed float64) (wait, error) {
	fleet, w := placement.NewCluster(), wait{nodes: nodes, speed: speed}
	for i := range nodes {
		if err := fleet.SetNode(describeNode(i, packedCores, packedMiB)); err != nil {
			return w, err
		}
	}
	for _, e := range timeline(pods, speed) {
		if e.ends {
			fleet.Release(e.name)
			w.vcpus, w.milliCPUs = w.vcpus-e.vcpus(), w.milliCPUs-e.milliCPUs
			continue
		}
		r := placement.Request{Session: e.name, Tenant: tenantName(0), Sensitivity: placement.Internal, VCPUs: e.vcpus(), MemoryMiB: max(1, e.memoryMiB)}
		p, ok := fleet.Place(r, nil)
		if !ok {
			w.refused = e.pod
			break
		}
		if err := fleet.Assign(r, p); err != nil {
			return w, err
		}
		w.vcpus, w.milliCPUs = w.vcpus+e.vcpus(), w.milliCPUs+e.milliCPUs
	}
	return w, nil
}

type event struct {
	*pod
	at   float64
	ends bool
}

func timeline(pods []pod, speed float64) (events []event) {
	for i := range pods {
		p, arrives := &pods[i], float64(pods[i].created)/speed
		events = append(events, event{p, arrives, false}, event{p, arrives + float64(max(0, p.deleted-p.created)), true})
	}
	slices.SortStableFunc(events, func(a, b event) int { return cmp.Compare(a.at, b.at) })
	return events
}
