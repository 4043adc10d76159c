package main

import (
	"github.com/bulkhead-fleet/bulkhead/bench/internal/churn"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/egress"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/pause"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/place"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/placer"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/vms"
)

// suites run in this order.
var suites = []measure.Suite{
	place.Suite,
	placer.Decisions,
	placer.Packing,
	pause.Suite,
	vms.Freeze,
	vms.Start,
	egress.Suite,
	churn.Suite,
}
