package monitor

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/metrics"
)

// newTripCounter begins each series at zero, or an alert would miss the first trip.
func newTripCounter() *prometheus.CounterVec {
	trips := prometheus.NewCounterVec(prometheus.CounterOpts{
		Namespace: metrics.Namespace, Name: "trips_total", Help: "Trips that this server took while it led, other than those of drills.",
	}, []string{"tripwire", "action"})
	for _, name := range fleet.TripwireNames() {
		for _, action := range []string{api.ActionLog, api.ActionPause, api.ActionRevoke} {
			trips.WithLabelValues(name, action)
		}
	}
	trips.WithLabelValues(api.TripwirePool, api.ActionPause)
	return trips
}

// Tripped counts a trip.
func (m *Monitor) Tripped(trip *pb.Trip) {
	if !trip.GetDrill() {
		m.trips.WithLabelValues(trip.GetTripwire(), trip.GetAction()).Inc()
	}
}
