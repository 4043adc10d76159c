// Package monitor is a server's metrics and readiness. It counts calls and times Raft as they
// happen, and reads everything else from the server when it is asked.
package monitor

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/internal/metrics"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/authz"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/cluster"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/raftstore"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

var buckets = []float64{0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10}

// Monitor answers for a server from its start, which may be long before it has joined or loaded its state.
type Monitor struct {
	state   *state.Store
	cluster atomic.Pointer[cluster.Cluster]
	term    atomic.Pointer[Term]

	calls, trips             *prometheus.CounterVec
	callSeconds, stepSeconds *prometheus.HistogramVec
}

// New returns a monitor that serves nothing until Start.
func New(store *state.Store) *Monitor {
	histogram := func(name, help, label string) *prometheus.HistogramVec {
		return prometheus.NewHistogramVec(prometheus.HistogramOpts{Namespace: metrics.Namespace, Name: name, Help: help, Buckets: buckets}, []string{label})
	}
	return &Monitor{
		state: store, trips: newTripCounter(),
		calls: prometheus.NewCounterVec(prometheus.CounterOpts{
			Namespace: metrics.Namespace, Name: "calls_total", Help: "Calls that this server has answered or refused itself.",
		}, []string{"procedure", "code"}),
		callSeconds: histogram("call_duration_seconds", "How long calls took, or streams lasted.", "procedure"),
		stepSeconds: histogram("raft_duration_seconds", "How long commits, entries and snapshots took.", "step"),
	}
}

// Start serves on listener, if that is not nil, until stop is called. The server is not ready once ctx has ended.
func (m *Monitor) Start(ctx context.Context, listener net.Listener, dataDir string, log zerolog.Logger, more ...prometheus.Collector) (stop func()) {
	ready := func() error { return m.ready(ctx) }
	collect := func(s metrics.Scrape) {
		s.Flag("server_ready", "Whether /readyz passes.", ready() == nil)
		s.Disk(dataDir)
	}
	return metrics.Start(metrics.Config{Listener: listener, Ready: ready, Log: log, Collectors: append(more,
		m.calls, m.trips, m.callSeconds, m.stepSeconds, metrics.Collector(collect), metrics.Collector(m.collectRaft), metrics.Collector(m.collectFleet),
	)})
}

// Opened tells the monitor of the server's cluster.
func (m *Monitor) Opened(c *cluster.Cluster) { m.cluster.Store(c) }

// Counting returns an emitter that counts each event, and passes it on.
func (m *Monitor) Counting(next func(authz.Event)) func(authz.Event) {
	return func(e authz.Event) {
		procedure, code := e.Labels()
		m.calls.WithLabelValues(procedure, code).Inc()
		if e.Took > 0 { // Otherwise it never reached its handler.
			m.callSeconds.WithLabelValues(procedure).Observe(e.Took.Seconds())
		}
		next(e)
	}
}

// Time is a raftstore.Timer.
func (m *Monitor) Time(step raftstore.Step, took time.Duration) {
	m.stepSeconds.WithLabelValues(string(step)).Observe(took.Seconds())
}

// ready asks the leader, since a server that has just started cannot tell by itself how far behind it is.
func (m *Monitor) ready(ctx context.Context) error {
	c := m.cluster.Load()
	switch {
	case ctx.Err() != nil:
		return errors.New("the server is stopping")
	case c == nil:
		return errors.New("the server is joining, or loading its state")
	case c.Raft.Status().Leader == "":
		return errors.New("the server knows no leader")
	case c.CatchUp(ctx) != nil:
		return errors.New("the server has not caught up with a leader that has a quorum")
	}
	return nil
}

func (m *Monitor) collectRaft(s metrics.Scrape) {
	c := m.cluster.Load()
	if c == nil {
		return
	}
	status, members := c.Raft.Status(), map[string]int{}
	for _, member := range c.Raft.Members() {
		if member.Voter {
			members["voter"]++
		} else {
			members["nonvoter"]++
		}
	}
	s.Flag("raft_is_leader", "Whether this server leads.", status.Role == "leader")
	s.Flag("raft_has_leader", "Whether this server knows a leader.", status.Leader != "")
	s.Gauge("raft_spare_voters", "How many more voters this server reaches than a quorum needs.", float64(c.Spare()))
	s.Counts("raft_members", "The servers of the fleet.", "suffrage", []string{"voter", "nonvoter"}, members)
	s.Gauge("raft_term", "The current term.", float64(status.Term))
	s.Gauge("raft_last_index", "The last entry in this server's log.", float64(status.LastIndex))
	s.Gauge("raft_commit_index", "The last entry that this server knows to be committed.", float64(status.CommitIndex))
	s.Gauge("raft_applied_index", "The last entry that this server has taken to apply.", float64(status.AppliedIndex))
}
