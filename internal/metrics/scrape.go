package metrics

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/bulkhead-fleet/bulkhead/internal/host"
	"github.com/bulkhead-fleet/bulkhead/internal/release"
)

// Collector reads a daemon's state at each scrape, so that nothing has to be kept up to date.
// What it does not know just now it leaves out.
type Collector func(Scrape)

// Describe promises nothing, since what is collected varies.
func (Collector) Describe(chan<- *prometheus.Desc) {}

// Collect implements prometheus.Collector.
func (c Collector) Collect(out chan<- prometheus.Metric) { c(Scrape{out}) }

// Scrape takes the values of one scrape. Names are given without Namespace.
type Scrape struct{ out chan<- prometheus.Metric }

func describe(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc(Namespace+"_"+name, help, labels, nil)
}

// Gauge adds a value.
func (s Scrape) Gauge(name, help string, value float64) {
	s.out <- prometheus.MustNewConstMetric(describe(name, help), prometheus.GaugeValue, value)
}

// Counter adds a total that only grows.
func (s Scrape) Counter(name, help string, value float64) {
	s.out <- prometheus.MustNewConstMetric(describe(name, help), prometheus.CounterValue, value)
}

// Counters adds a total for each word. The caller bounds the words.
func (s Scrape) Counters(name, help, label string, totals map[string]uint64) {
	desc := describe(name, help, label)
	for word, total := range totals {
		s.out <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, float64(total), word)
	}
}

// Flag adds 1 or 0.
func (s Scrape) Flag(name, help string, set bool) {
	var value float64
	if set {
		value = 1
	}
	s.Gauge(name, help, value)
}

// Time adds a moment as Unix time, unless it is zero.
func (s Scrape) Time(name, help string, at time.Time) {
	if !at.IsZero() {
		s.Gauge(name, help, float64(at.Unix()))
	}
}

// Times adds a moment for each word. The caller bounds the words.
func (s Scrape) Times(name, help, label string, moments map[string]time.Time) {
	desc := describe(name, help, label)
	for word, at := range moments {
		s.out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(at.Unix()), word)
	}
}

// Counts adds a value for each of words, zeroes too, and for nothing else. That bounds the series.
func (s Scrape) Counts(name, help, label string, words []string, counts map[string]int) {
	desc := describe(name, help, label)
	for _, word := range words {
		s.out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(counts[word]), word)
	}
}

// Disk adds the room on the file system of a data directory, if that exists yet.
func (s Scrape) Disk(dir string) {
	disk, err := host.ReadDisk(dir)
	if err != nil {
		return
	}
	s.Gauge("disk_free_bytes", "Space left on the data directory's file system, without what is kept for root.", float64(disk.FreeBytes))
	s.Gauge("disk_size_bytes", "Size of the data directory's file system.", float64(disk.Bytes))
}

func build(s Scrape) {
	version := release.Version()
	s.Counts("build_info", "The daemon's version.", "version", []string{version}, map[string]int{version: 1})
}
