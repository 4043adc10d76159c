package main

import (
	"fmt"
	"io"
	"time"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
)

// report prints each figure as soon as it is known.
type report struct{ io.Writer }

func (r report) heading(title string) {
	fmt.Fprintf(r, "\n%s (load average %.2f)\n", title, measure.LoadAverage())
}

func (r report) figure(name, format string, args ...any) {
	fmt.Fprintf(r, "  %-42s %s\n", name, fmt.Sprintf(format, args...))
}

func (r report) since(name string, began time.Time) { r.figure(name, "%s", round(time.Since(began))) }

func round(d time.Duration) time.Duration {
	if d > time.Second {
		return d.Round(10 * time.Millisecond)
	}
	return d.Round(100 * time.Microsecond)
}

func mib(bytes int64) string { return fmt.Sprintf("%.1f MiB", measure.MiB(bytes)) }
