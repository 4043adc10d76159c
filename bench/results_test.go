package main

import (
	"maps"
	"path/filepath"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
)

func TestResultsKeepOtherSuitesAndReplaceTheirOwn(t *testing.T) {
	dir := t.TempDir()
	for _, run := range []struct {
		suite, key string
		value      float64
	}{{"a", "dropped", 1}, {"b", "kept", 2}, {"a", "new", 3}} {
		if err := save(dir, outcome{Suite: run.suite, Findings: measure.Findings{Ratios: []measure.Ratio{{Key: run.key, Value: run.value}}}}); err != nil {
			t.Fatal(err)
		}
	}
	var results map[string]float64
	if err := readJSON(filepath.Join(dir, "results.json"), &results); err != nil || !maps.Equal(results, map[string]float64{"kept": 2, "new": 3}) {
		t.Errorf("results.json has %v, %v", results, err)
	}
}
