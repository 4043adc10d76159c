package microvm

import (
	"math"
	"time"
)

// measureTSCkHz times the host's time stamp counter. The kernel does not publish its own figure,
// and the one in /proc/cpuinfo follows the CPU's clock speed.
func measureTSCkHz() int64 {
	const span = 20 * time.Millisecond
	startCount, start := sampleTSC()
	time.Sleep(span)
	endCount, end := sampleTSC()
	return int64(float64(endCount-startCount) / end.Sub(start).Seconds() / 1000)
}

// sampleTSC reads the counter and the clock together, keeping the attempt that was disturbed least.
func sampleTSC() (count uint64, at time.Time) {
	const attempts = 100
	shortest := uint64(math.MaxUint64)
	for range attempts {
		before, now, after := readTSC(), time.Now(), readTSC()
		if took := after - before; took < shortest {
			shortest, count, at = took, before+took/2, now
		}
	}
	return count, at
}
