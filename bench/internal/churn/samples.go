package churn

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"syscall"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/scrape"
)

const (
	floorPercentile = 10
	flat            = 1.1
)

type daemon struct {
	name, label  string
	pid          int
	metrics, dir string
}

var resources = [...]struct{ name, unit string }{
	{"heap", "MiB"}, {"memory", "MiB"}, {"goroutines", "goroutines"}, {"descriptors", "descriptors"}, {"disk", "MiB"},
}

// A sample has an amount of each of the resources.
type sample [len(resources)]float64

func (s sample) String() string {
	return fmt.Sprintf("a heap goal of %.1f MiB, %.1f MiB resident, %.0f goroutines, %.0f descriptors, %.1f MiB of disk", s[0], s[1], s[2], s[3], s[4])
}

func (d daemon) sample(ctx context.Context) (sample, error) {
	values, scrapeErr := scrape.Metrics(ctx, d.metrics)
	memory, memoryErr := measure.MemoryOf(d.pid)
	disk, diskErr := diskOf(d.dir)
	return sample{
		measure.MiB(int64(values["go_memstats_next_gc_bytes"])), measure.MiB(memory.Anonymous),
		values["go_goroutines"], values["process_open_fds"], measure.MiB(disk),
	}, errors.Join(scrapeErr, memoryErr, diskErr)
}

// diskOf passes over files that go while it looks.
func diskOf(dir string) (bytes int64, _ error) {
	const blockBytes = 512
	err := filepath.WalkDir(dir, func(path string, _ fs.DirEntry, err error) error {
		var stat syscall.Stat_t
		if err == nil {
			err = syscall.Lstat(path, &stat)
		}
		if bytes += stat.Blocks * blockBytes; errors.Is(err, fs.ErrNotExist) && path != dir {
			return nil
		}
		return err
	})
	return bytes, err
}

// judge records, for each resource, the daemon in which it has grown most.
func judge(b *measure.Bench, daemons []daemon, history [][]sample) {
	for r, resource := range resources {
		var first, last measure.Figure
		most := -1.0
		for d, daemon := range daemons {
			floor := func(when string, samples []sample) measure.Figure {
				var amounts []float64
				for _, s := range samples {
					amounts = append(amounts, s[r])
				}
				return measure.Figure{
					Name: fmt.Sprintf("%s of %s, in the %s third", resource.name, daemon.name, when), Unit: resource.unit, Label: daemon.label,
					Runs: []float64{measure.Percentile(amounts, floorPercentile)},
				}
			}
			samples, third := history[d], len(history[d])/3
			early, late := floor("first", samples[:third]), floor("last", samples[len(samples)-third:])
			if growth := late.Runs[0] / early.Runs[0]; growth > most {
				first, last, most = early, late, growth
			}
		}
		b.Ratio("churn_"+resource.name, measure.AtMost(flat), last, first)
	}
}
