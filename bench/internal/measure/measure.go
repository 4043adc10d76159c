// Package measure is the frame of the benchmark: what a suite is, what it is handed, and how it records
// what it found. A suite fails if its work did not complete. A missed target is a result, not a failure.
package measure

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

// A Suite is a group of measurements. Each runs in a process of its own.
type Suite struct {
	Name string
	Run  func(context.Context, *Bench) error
	// Isolated gives the process mounts of its own, and no network but loopback. That takes root.
	Isolated bool
}

// Bench is what a suite is handed. Its methods are for one goroutine.
type Bench struct {
	// Dir is empty and on a disk. It is removed unless the suite fails.
	Dir string
	// Runs is how often to repeat each measurement.
	Runs int
	// Quick asks for tiny sizes, which prove the harness and measure nothing.
	Quick bool
	// Churn is how long the churn is measured for.
	Churn time.Duration
	// ProfileDir, if set, is where to leave Go profiles.
	ProfileDir string
	// BinDir is where Binary builds.
	BinDir string

	Findings Findings
}

// Size returns full, or tiny in a quick run.
func Size[T any](b *Bench, full, tiny T) T {
	if b.Quick {
		return tiny
	}
	return full
}

// Binary builds one of the programs in cmd from the checkout, and returns its path. All are in one directory.
func (b *Bench) Binary(name string) (path string, err error) {
	if err := os.MkdirAll(b.BinDir, 0o755); err != nil {
		return "", err
	}
	return testkit.BuildStatic(b.BinDir, name)
}

// TempDir makes a new directory in Dir.
func (b *Bench) TempDir(name string) (string, error) {
	return os.MkdirTemp(b.Dir, filepath.Base(name)+"-")
}

// Logf shows progress.
func (b *Bench) Logf(format string, args ...any) { fmt.Fprintf(os.Stderr, "  "+format+"\n", args...) }

// Ratio records a result that has a target: the median of over, divided by the median of under.
func (b *Bench) Ratio(key string, target Target, over, under Figure) {
	over, under = over.summed(), under.summed()
	value := over.Median / under.Median
	b.Findings.Ratios = append(b.Findings.Ratios, Ratio{Key: key, Value: value, Target: target, Met: target.metBy(value), Over: over, Under: under})
}

// Figure records a result that has no target.
func (b *Bench) Figure(figure Figure) {
	b.Findings.Figures = append(b.Findings.Figures, figure.summed())
}
