// Package place compares how fast Bulkhead and Nomad place work, and how much memory they spend on it.
//
// # Method
//
// Each side has one real server with default settings, its data on the same disk, and 1,000 SIMULATED nodes of 32
// cores. The load runs on the same machine. In each run the sides take turns, and each starts two fresh servers:
//
//   - On the first, 100 creates are made one at a time, 20 ms apart. Each is timed from before its request until the
//     client has been told that it is placed. Then 32 clients, each with its own open connection, make 2,000 creates
//     between them, timed from the first request until the server says that nothing waits.
//   - On the second, one request creates 10,000, timed in the same way. The memory is how far the server's resident
//     set grew over that, divided by 10,000. The server collects its garbage just before, and again after the
//     resident set has been read, which gives the growth of its live heap as well.
//
// A create is a session or a batch job of one task, with the same command. Placed means that the choice of a node is
// in the Raft log, which both sides fsync. After each timing the full count is checked. Each ratio is against
// whichever of Nomad 1.6.3 and 1.11.3 has the better median for it.
//
// # What differs
//
// Nomad has no TLS or ACLs, and its nodes only register: they send no heartbeats, and never fetch their work.
// Bulkhead has TLS, checks an operator's token, and writes its audit trail. Its nodes each keep an mTLS connection and
// a lease, are sent their sessions and report them started, all on the same CPUs during the timing. Its CPU time
// and memory are read only once every such report is committed. Since the nodes' renewals alone make its resident
// set grow for a while, it rests for 15 s before the large create.
//
// Nomad does more for each placement: it keeps a job, an evaluation and an allocation, and signs an identity.
// Bulkhead signs one only when it is first used. Nomad's job of 10,000 has one task and a count, and Bulkhead's
// request has 10,000 specs, each of which it answers with a session.
//
// With -profile, only Bulkhead's lone server runs.
package place

import (
	"context"
	"fmt"
	"runtime/debug"
	"slices"
	"time"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/rig"
)

// loadGCPercent keeps this process's collector, which a thousand nodes make slow, off the servers' CPUs.
const loadGCPercent = 400

// renewalsRest is how long the garbage of renewals takes to fill a server's heap up to its first collection at rest.
const renewalsRest = 15 * time.Second

// Suite is isolated, for Nomad's sake.
var Suite = measure.Suite{Name: "place", Run: run, Isolated: true}

func run(ctx context.Context, b *measure.Bench) error {
	debug.SetGCPercent(loadGCPercent)
	size := measure.Size(b, sizes{nodes: 1000, samples: 100, clients: 32, singles: 2000, bulk: 10_000}, sizes{nodes: 40, samples: 5, clients: 4, singles: 20, bulk: 1000})
	ours := &side{name: "Bulkhead", with: bulkhead(1, b.ProfileDir), rest: measure.Size(b, renewalsRest, 0)}
	replicated := &side{name: "Bulkhead on three servers", with: bulkhead(3, "")}
	var peers []*side
	for _, build := range rig.NomadBuilds {
		peers = append(peers, &side{name: "Nomad " + build.Version, with: nomadOf(build)})
	}
	sides := slices.Concat([]*side{ours}, peers, []*side{replicated})
	if b.ProfileDir != "" {
		sides = sides[:1]
	}
	for run := range b.Runs {
		for _, s := range sides {
			if err := s.measure(ctx, b, size); err != nil {
				return fmt.Errorf("%s: %w", s.name, err)
			}
			b.Logf("run %d, %s: %s", run+1, s.name, s.runs[run])
		}
	}
	for _, s := range sides {
		for _, q := range quantities {
			b.Figure(s.figure(q))
		}
	}
	if b.ProfileDir != "" {
		return nil
	}
	for _, q := range quantities {
		if q.key != "" {
			b.Ratio(q.key, q.target, ours.figure(q), best(peers, q))
		}
	}
	return measureBareRaft(ctx, b, size)
}

// A quantity is part of a result. One with a key is compared with Nomad's.
type quantity struct {
	name, unit string
	of         func(result) float64
	key        string
	target     measure.Target
}

var quantities = []quantity{
	{"separate creates", "placements/s", func(r result) float64 { return r.single.rate }, "place_single_vs_nomad", measure.AtLeast(10)},
	{"one large create", "placements/s", func(r result) float64 { return r.bulk.rate }, "place_bulk_vs_nomad", measure.AtLeast(5)},
	{"create to placed, p50", "ms", func(r result) float64 { return measure.Milliseconds(r.p50) }, "place_latency_vs_nomad", measure.AtMost(0.25)},
	{"memory for each placement", "KiB", func(r result) float64 { return r.bulk.bytesEach / 1024 }, "memory_vs_nomad", measure.AtMost(0.1)},
	{name: "create to placed, p99", unit: "ms", of: func(r result) float64 { return measure.Milliseconds(r.p99) }},
	{name: "server CPU for the separate creates", unit: "s", of: func(r result) float64 { return r.single.cpu.Seconds() }},
	{name: "server CPU for the large create", unit: "s", of: func(r result) float64 { return r.bulk.cpu.Seconds() }},
	{name: "live heap for each placement", unit: "KiB", of: func(r result) float64 { return r.liveBytesEach / 1024 }},
	{name: "server memory before the large create", unit: "MiB", of: func(r result) float64 { return measure.MiB(r.bulk.residentBefore) }},
}

func (s *side) figure(q quantity) measure.Figure {
	figure := measure.Figure{Name: s.name + ": " + q.name, Unit: q.unit, Label: measure.Simulated}
	for _, run := range s.runs {
		figure.Runs = append(figure.Runs, q.of(run))
	}
	return figure
}

// best returns the figure that makes the target hardest to meet.
func best(peers []*side, q quantity) measure.Figure {
	hardest := peers[0].figure(q)
	for _, peer := range peers[1:] {
		if figure := peer.figure(q); measure.Median(figure.Runs) < measure.Median(hardest.Runs) == q.target.Upper {
			hardest = figure
		}
	}
	return hardest
}
