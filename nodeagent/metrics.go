package nodeagent

import (
	"errors"
	"fmt"
	"net"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/bulkhead-fleet/bulkhead/internal/metrics"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/reconcile"
)

// monitor answers for an agent from the start, which is long before it has joined and can be asked.
type monitor struct {
	// agent is set once it manages its VMs.
	agent atomic.Pointer[agent]
	// refusal is why the servers did not accept the latest offer, as a string.
	refusal atomic.Value
}

func (m *monitor) start(config Config) (stop func()) {
	disk := func(s metrics.Scrape) { s.Disk(config.DataDir) }
	return metrics.Start(metrics.Config{
		Listener: config.MetricsListener, Ready: m.ready, Log: config.Log,
		Collectors: []prometheus.Collector{metrics.Collector(m.collect), metrics.Collector(disk)},
	})
}

// condition is the reconciler's status, with what only the agent knows.
type condition struct {
	reconcile.Status
	guarded bool
}

func (m *monitor) condition(a *agent) condition {
	c := condition{Status: a.reconciler.Status()}
	if refusal, _ := m.refusal.Load().(string); refusal != "" {
		c.Problem = errors.Join(c.Problem, fmt.Errorf("the servers did not accept its capacity: %s", refusal))
	}
	// A watchdog that hangs still passes. The lease then runs out, since it is renewed there first.
	if conn, err := net.DialTimeout("unix", a.layout.watchdogSocket(), time.Second); err == nil {
		c.guarded = conn.Close() == nil
	}
	return c
}

func (m *monitor) ready() error {
	a := m.agent.Load()
	if a == nil {
		return errors.New("the node is starting or joining; its log says how far it is")
	}
	switch c := m.condition(a); {
	case !c.guarded:
		return errors.New("the node has no watchdog; start `bulkhead node watchdog`")
	case c.Lease == 0:
		return errors.New("the node holds no lease; its log says why")
	case c.Problem != nil:
		return errors.New("the node is unfit; `bulkhead node list` and its log say why")
	}
	return nil
}

func (m *monitor) collect(s metrics.Scrape) {
	s.Flag("node_ready", "Whether /readyz passes.", m.ready() == nil)
	a := m.agent.Load()
	if a == nil {
		return
	}
	c := m.condition(a)
	s.Gauge("node_lease_remaining_seconds", "How long the VMs may run on with no word from the servers.", c.Lease.Seconds())
	s.Flag("node_watchdog_present", "Whether a watchdog is listening.", c.guarded)
	s.Flag("node_problem", "Whether the node knows of a reason to take no new sessions.", c.Problem != nil)
	s.Gauge("node_sessions", "Sessions on this node that have not ended.", float64(c.Sessions))
	s.Gauge("node_frozen_sessions", "Sessions whose VMs are frozen, by a hold or for want of a lease.", float64(c.Frozen))
	s.Gauge("node_parked_sessions", "Sessions that have given their cores back.", float64(c.Parked))
	s.Gauge("node_warm_vms", "VMs that are ready to be claimed.", float64(c.Warm))
	out := a.egress.Stats()
	s.Gauge("node_gateways", "Gateways that the servers last named to this node.", float64(out.Gateways))
	s.Gauge("node_egress_connections", "Connections that sessions have open to their destinations.", float64(out.Connections))
	s.Counter("node_egress_refusals_total", "What sessions tried to reach and could not, recorded or not.", float64(out.Refusals))
	a.tripwires.Reporter.Collect(s, "node")
	a.trail.Collect(s)
	leaf := a.uplink.Certificate()
	s.Time("node_certificate_start_timestamp_seconds", "When the node's certificate became valid.", leaf.NotBefore)
	s.Time("node_certificate_expiry_timestamp_seconds", "When the node's certificate expires.", leaf.NotAfter)
}
