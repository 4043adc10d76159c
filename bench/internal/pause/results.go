package pause

import (
	"fmt"
	"time"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/outage"
)

// results has one of each for each run.
type results struct {
	few, many []samples
	peak      []float64
	loaded    []loaded
	failovers []failover
}

type failover struct {
	outage.Recovery
	lapsed         int
	ready, loading time.Duration
}

func figure[T any](name, unit string, runs []T, value func(T) float64) measure.Figure {
	figure := measure.Figure{Name: name, Unit: unit, Label: measure.Simulated}
	for _, run := range runs {
		figure.Runs = append(figure.Runs, value(run))
	}
	return figure
}

func timing[T any](name string, runs []T, value func(T) time.Duration) measure.Figure {
	return figure(name, "ms", runs, func(run T) float64 { return measure.Milliseconds(value(run)) })
}

func (s samples) median() time.Duration { return measure.Median(s.pauses) }

func (s samples) p99() time.Duration { return measure.Percentile(s.pauses, 99) }

func (r results) record(b *measure.Bench, nodes int) {
	small, large := fmt.Sprintf("a pause of %d sessions", few*nodes), fmt.Sprintf("a pause of %d sessions", many*nodes)
	b.Ratio("pause_growth", measure.AtMost(2), timing(large+", p50", r.many, samples.median), timing(small+", p50", r.few, samples.median))
	b.Ratio("pause_under_load", measure.AtMost(3), timing(large+" under load, p99", r.loaded, loaded.p99), timing(large+", p99", r.many, samples.p99))
	for _, figure := range []measure.Figure{
		timing(large+" under load, p50", r.loaded, loaded.median),
		timing("their resume, p50", r.many, func(s samples) time.Duration { return measure.Median(s.resumes) }),
		timing("the leader's CPU for "+small+" and its resume", r.few, func(s samples) time.Duration { return s.leaderCPU }),
		timing("the leader's CPU for "+large+" and its resume", r.many, func(s samples) time.Duration { return s.leaderCPU }),
		timing("the nodes' CPU for the same", r.many, func(s samples) time.Duration { return s.ownCPU }),
		figure("the peak", "creates a second", r.peak, func(rate float64) float64 { return rate }),
		figure("the load", "creates a second", r.loaded, func(l loaded) float64 { return l.accepted }),
		timing("a snapshot under load kept entries from being applied", r.loaded, func(l loaded) time.Duration { return l.snapshotCopy }),
		timing("it was then written in", r.loaded, func(l loaded) time.Duration { return l.snapshotWrite }),
		timing("from killing the leader to an acknowledged pause", r.failovers, func(f failover) time.Duration { return f.Acknowledged }),
		timing("to a new lease on every node", r.failovers, func(f failover) time.Duration { return f.Renewed }),
		figure("leases lost meanwhile", "nodes", r.failovers, func(f failover) float64 { return float64(f.lapsed) }),
		timing("started again, that server was ready in", r.failovers, func(f failover) time.Duration { return f.ready }),
		timing("of which loading its snapshot", r.failovers, func(f failover) time.Duration { return f.loading }),
	} {
		b.Figure(figure)
	}
}
