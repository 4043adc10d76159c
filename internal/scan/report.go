//go:build !race

package scan

import (
	"strings"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

const (
	// After maxSecrets the search gives up: the artifact is flagged, and more would tell nobody anything.
	maxSecrets    = 1000
	maxLabelBytes = 160
	redacted      = "[redacted]"
)

// kinds has the gravest first.
var kinds = []string{api.FindingSecret, api.FindingUnscanned, api.FindingEscape, api.FindingExecutable}

// report keeps the first findings of each kind, and counts them all.
type report struct {
	byKind             map[string][]*pb.ArtifactFinding
	count, secretCount int
	// values are kept only to be struck from the findings' paths.
	values []string
}

func newReport() *report { return &report{byKind: map[string][]*pb.ArtifactFinding{}} }

func (r *report) add(kind, rule, label string, line int) {
	if r.count++; len(r.byKind[kind]) < fleet.MaxFindings {
		r.byKind[kind] = append(r.byKind[kind], &pb.ArtifactFinding{Kind: kind, Rule: rule, Path: label, Line: uint32(line)})
	}
}

// addSecret reports whether there is any use in more.
func (r *report) addSecret(found secret, label string) bool {
	if r.secretCount++; r.secretCount <= maxSecrets {
		r.add(api.FindingSecret, found.rule, label, found.line)
		r.values = append(r.values, found.value)
	}
	return r.secretCount < maxSecrets
}

// result lets the kinds take turns, so that many of one cannot hide another from the reviewer.
func (r *report) result() *wire.ScanResult {
	result := &wire.ScanResult{Version: wire.ScanVersion, FindingCount: uint32(r.count)}
	for i := range fleet.MaxFindings {
		for _, kind := range kinds {
			if i < len(r.byKind[kind]) && len(result.Findings) < fleet.MaxFindings {
				finding := r.byKind[kind][i]
				finding.Path = audit.Printable(r.redact(finding.Path), maxLabelBytes)
				result.Findings = append(result.Findings, finding)
			}
		}
	}
	return result
}

func (r *report) redact(label string) string {
	for _, value := range r.values {
		if value != "" && strings.Contains(label, value) {
			return redacted
		}
	}
	return label
}
