package gateway

import (
	"errors"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/bulkhead-fleet/bulkhead/internal/metrics"
)

// monitor answers for a gateway from the start, which may be long before it has joined.
type monitor struct{ gateway atomic.Pointer[gateway] }

func (m *monitor) start(config Config) (stop func()) {
	return metrics.Start(metrics.Config{
		Listener: config.MetricsListener, Ready: m.ready, Log: config.Log, Collectors: []prometheus.Collector{metrics.Collector(m.collect)},
	})
}

func (m *monitor) ready() error {
	if g := m.gateway.Load(); g != nil {
		return g.ready()
	}
	return errors.New("the gateway is starting or joining; its log says how far it is")
}

func (m *monitor) collect(s metrics.Scrape) {
	s.Flag("gateway_ready", "Whether /readyz passes.", m.ready() == nil)
	g := m.gateway.Load()
	if g == nil {
		return
	}
	stats, leaf := g.proxy.Stats(), g.uplink.Certificate()
	s.Gauge("gateway_lease_remaining_seconds", "How long it may forward with no word from the servers.", g.leaseLeft().Seconds())
	s.Gauge("gateway_sessions", "Sessions whose pool has grants.", float64(stats.Sessions))
	s.Gauge("gateway_tunnels", "Guests' connections that are open.", float64(stats.Tunnels))
	s.Gauge("gateway_requests", "Requests that are open.", float64(stats.Requests))
	s.Gauge("gateway_origin_connections", "Connections to origins that are open.", float64(stats.Origins))
	s.Counter("gateway_forwarded_total", "Requests and uninspected connections that were passed on, and have ended.", float64(stats.Forwarded))
	s.Counters("gateway_refusals_total", "Tunnels and requests that were refused or cut.", "rule", stats.Refusals)
	s.Counter("gateway_scrubbed_total", "Replies from which a secret was removed.", float64(stats.Scrubbed))
	s.Counter("gateway_sent_bytes_total", "Bytes of bodies and streams that went to origins.", float64(stats.BytesSent))
	s.Counter("gateway_received_bytes_total", "Bytes of bodies and streams that came from origins.", float64(stats.BytesReceived))
	s.Counter("gateway_dropped_events_total", "Requests and refusals that were left out of the log.", float64(stats.DroppedEvents))
	g.trips.Collect(s, "gateway")
	g.trail.Collect(s)
	s.Time("gateway_certificate_start_timestamp_seconds", "When the gateway's certificate became valid.", leaf.NotBefore)
	s.Time("gateway_certificate_expiry_timestamp_seconds", "When the gateway's certificate expires.", leaf.NotAfter)
}
