package monitor

import (
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/metrics"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

func (m *Monitor) collectUsage(s metrics.Scrape) {
	var ledger state.Ledger
	m.state.Read(func(st *state.State) { ledger = st.Ledger("") })
	records, bytes := ledger.Size()
	s.Gauge("fleet_usage_records", "Usage records that are kept.", float64(records))
	s.Gauge("fleet_usage_bytes", "What they count for against their limit.", float64(bytes))
	s.Gauge("fleet_usage_dropped_timestamp_seconds", "When the newest usage record that was dropped had been written, or 0.", float64(max(ledger.DroppedUntil().Unix(), 0)))
	s.Gauge("fleet_usage_clock_ahead_seconds", "How far the leader's clock is behind a time in the log. No time is billed until it has caught up.", max(time.Until(ledger.Time()), 0).Seconds())
}
