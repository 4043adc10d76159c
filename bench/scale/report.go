package main

import (
	"fmt"
	"io"
	"os"
	"strings"
	"time"
)

// report prints each figure as soon as it is known.
type report struct{ io.Writer }

func (r report) heading(title string) {
	load, _ := os.ReadFile("/proc/loadavg")
	lastMinute, _, _ := strings.Cut(string(load), " ")
	fmt.Fprintf(r, "\n%s (load average %s)\n", title, lastMinute)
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

func mib(bytes int64) string { return fmt.Sprintf("%.1f MiB", float64(bytes)/(1<<20)) }
