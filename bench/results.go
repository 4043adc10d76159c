package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/measure"
)

const detailsVersion = 1

// details is details.json.
type details struct {
	Version int                `json:"version"`
	Suites  map[string]outcome `json:"suites"`
}

// outcome is a suite's findings, and their circumstances.
type outcome struct {
	Suite      string    `json:"-"`
	Began      time.Time `json:"began"`
	Seconds    float64   `json:"seconds"`
	Runs       int       `json:"runs"`
	Commit     string    `json:"commit"`
	Machine    machine   `json:"machine"`
	LoadBefore float64   `json:"load_average_before"`
	LoadAfter  float64   `json:"load_average_after"`
	measure.Findings
}

// save replaces what dir has for one suite.
func save(dir string, latest outcome) error {
	path := filepath.Join(dir, "details.json")
	all := details{Version: detailsVersion, Suites: map[string]outcome{}}
	if err := readJSON(path, &all); err != nil && !errors.Is(err, fs.ErrNotExist) || all.Version != detailsVersion || all.Suites == nil {
		return errors.Join(fmt.Errorf("cannot add to %s; remove it", path), err)
	}
	all.Suites[latest.Suite] = latest
	ratios, charted := map[string]float64{}, []measure.Ratio(nil)
	for _, outcome := range all.Suites {
		for _, ratio := range outcome.Ratios {
			ratios[ratio.Key], charted = ratio.Value, append(charted, ratio)
		}
	}
	slices.SortFunc(charted, func(a, b measure.Ratio) int { return strings.Compare(a.Key, b.Key) })
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	return errors.Join(writeJSON(path, all), writeJSON(filepath.Join(dir, "results.json"), ratios),
		os.WriteFile(filepath.Join(dir, "ratios.svg"), []byte(chart(charted)), 0o644))
}

func readJSON(path string, value any) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return json.Unmarshal(text, value)
}

func writeJSON(path string, value any) error {
	text, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return err
	}
	return os.WriteFile(path, append(text, '\n'), 0o644)
}
