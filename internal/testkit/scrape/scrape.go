// Package scrape reads a daemon's --metrics-listen address, for tests and benchmarks.
package scrape

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
)

// Values holds each series under its text, such as `bulkhead_fleet_nodes{state="ready"}`.
type Values map[string]float64

// Metrics scrapes HOST:PORT once.
func Metrics(ctx context.Context, address string) (Values, error) {
	text, err := get(ctx, address, "/metrics")
	if err != nil {
		return nil, err
	}
	values := Values{}
	for line := range strings.Lines(text) {
		if at := strings.LastIndexByte(line, ' '); at > 0 && line[0] != '#' {
			if values[line[:at]], err = strconv.ParseFloat(strings.TrimSpace(line[at:]), 64); err != nil {
				return nil, err
			}
		}
	}
	return values, nil
}

// Sum adds up the series of a metric whose labels contain each of the given texts.
func (v Values) Sum(name string, labels ...string) (sum float64) {
next:
	for series, value := range v {
		if NameOf(series) != name {
			continue
		}
		for _, label := range labels {
			if !strings.Contains(series, label) {
				continue next
			}
		}
		sum += value
	}
	return sum
}

// Match says where the values differ from those that are wanted. An absent series is not zero.
func (v Values) Match(want Values) error {
	for series, value := range want {
		if got, exported := v[series]; !exported {
			return fmt.Errorf("%s is not exported", series)
		} else if got != value {
			return fmt.Errorf("%s is %v, not %v", series, got, value)
		}
	}
	return nil
}

// NameOf returns a series without its labels.
func NameOf(series string) string {
	name, _, _ := strings.Cut(series, "{")
	return name
}

// Ready returns nil if /readyz passes, and otherwise what it says.
func Ready(ctx context.Context, address string) error {
	_, err := get(ctx, address, "/readyz")
	return err
}

// direct ignores proxy settings.
var direct = &http.Client{Transport: &http.Transport{}}

func get(ctx context.Context, address, path string) (string, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address+path, nil)
	if err != nil {
		return "", err
	}
	response, err := direct.Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s: %s", path, response.Status, strings.TrimSpace(string(body)))
	}
	return string(body), err
}
