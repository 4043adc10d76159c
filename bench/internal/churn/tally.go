package churn

import (
	"fmt"
	"sync/atomic"
	"time"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
)

const (
	exits = iota
	wakes
	steers
	poolPauses
	commands
	kindsOfWork
)

var workNames = [kindsOfWork]string{
	exits: "sessions that exited", wakes: "wakes", steers: "sessions paused, resumed and stopped",
	poolPauses: "pools paused and resumed", commands: "commands run on the real node",
}

// tally counts the work that has been done.
type tally [kindsOfWork]atomic.Int64

func (t *tally) read() (counts [kindsOfWork]int64) {
	for kind := range t {
		counts[kind] = t[kind].Load()
	}
	return counts
}

// record fails if any kind of work has stalled: a fleet that does nothing is flat too.
func (t *tally) record(b *measure.Bench, before [kindsOfWork]int64, took time.Duration) error {
	b.Figure(measure.Figure{Name: "measured for", Unit: "minutes", Runs: []float64{took.Minutes()}})
	for kind, count := range t.read() {
		if count -= before[kind]; count == 0 && (kind != exits || took > 2*lifetime) {
			return fmt.Errorf("there were no %s", workNames[kind])
		}
		b.Figure(measure.Figure{Name: workNames[kind], Unit: "a second", Runs: []float64{float64(count) / took.Seconds()}})
	}
	return nil
}
