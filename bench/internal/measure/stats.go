package measure

import (
	"math"
	"slices"
	"time"
)

// Median returns the middle sample, or the mean of the two in the middle. It is zero if there are none.
func Median[T ~int64 | ~float64](samples []T) T {
	if len(samples) == 0 {
		return 0
	}
	sorted := slices.Sorted(slices.Values(samples))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// Percentile returns the least sample that percent of them do not exceed. It is zero if there are none.
func Percentile[T ~int64 | ~float64](samples []T, percent float64) T {
	if len(samples) == 0 {
		return 0
	}
	rank := int(math.Ceil(percent * float64(len(samples)) / 100))
	return slices.Sorted(slices.Values(samples))[max(rank, 1)-1]
}

// Milliseconds keeps the fraction.
func Milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }

// MiB keeps the fraction.
func MiB(bytes int64) float64 { return float64(bytes) / (1 << 20) }
