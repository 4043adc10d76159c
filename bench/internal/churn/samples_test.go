package churn

import (
	"testing"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
)

func TestALeakInOneDaemonIsMissedAndASawtoothIsNot(t *testing.T) {
	history := make([][]sample, 2)
	for i := range 240 {
		tooth := 100 + float64(i%20*5)
		history[0] = append(history[0], sample{tooth, tooth, tooth, tooth, tooth})
		history[1] = append(history[1], sample{tooth, tooth, tooth + float64(i)/8, tooth, tooth})
	}
	var b measure.Bench
	judge(&b, []daemon{{name: "sound"}, {name: "leaky"}}, history)
	if len(b.Findings.Ratios) != len(resources) {
		t.Fatalf("recorded %+v", b.Findings)
	}
	for _, ratio := range b.Findings.Ratios {
		if ratio.Met == (ratio.Key == "churn_goroutines") {
			t.Errorf("recorded %+v", ratio)
		}
	}
}
