package main

import (
	"github.com/bulkhead-fleet/bulkhead/bench/internal/egress"
	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
)

// suites run in this order.
var suites = []measure.Suite{
	egress.Suite,
}
