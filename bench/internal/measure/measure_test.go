package measure

import (
	"os"
	"testing"
)

func TestMedianAndPercentile(t *testing.T) {
	samples := []float64{4, 1, 3, 2}
	if median, p50, p99 := Median(samples), Percentile(samples, 50), Percentile(samples, 99); median != 2.5 || p50 != 2 || p99 != 4 {
		t.Errorf("the median is %v, p50 %v and p99 %v", median, p50, p99)
	}
}

func TestRatioIsOfMediansAndIsHeldToItsTarget(t *testing.T) {
	var b Bench
	over, under := Figure{Runs: []float64{100, 8, 7}}, Figure{Runs: []float64{2}}
	b.Ratio("high", AtLeast(5), over, under)
	b.Ratio("low", AtMost(5), over, under)
	if high, low := b.Findings.Ratios[0], b.Findings.Ratios[1]; high.Value != 4 || high.Met || !low.Met || b.Findings.Check() != nil {
		t.Errorf("recorded %+v", b.Findings)
	}
	b.Ratio("unmeasured", AtMost(5), Figure{}, under)
	if b.Findings.Check() == nil {
		t.Error("a ratio with no runs passes the check")
	}
}

func TestReadsAProcess(t *testing.T) {
	if used, err := CPU(os.Getpid()); err != nil || used <= 0 {
		t.Errorf("CPU = %v, %v", used, err)
	}
	if memory, err := MemoryOf(os.Getpid()); err != nil || memory.Anonymous <= 0 || memory.Resident < memory.Anonymous {
		t.Errorf("MemoryOf = %+v, %v", memory, err)
	}
}
