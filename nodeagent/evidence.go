package nodeagent

import (
	"path/filepath"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/capture"
)

const evidenceDir = "evidence"

// EvidenceLimits bound what a node keeps of sessions that were revoked with keep_evidence.
type EvidenceLimits = capture.Limits

// DefaultEvidenceLimits returns what a zero in EvidenceLimits stands for.
func DefaultEvidenceLimits() EvidenceLimits { return capture.DefaultLimits }

func (a *agent) openEvidence() (*capture.Store, error) {
	return capture.Open(capture.Config{Dir: filepath.Join(a.layout.data, evidenceDir), Limits: a.Evidence, Audit: a.audit, Log: a.Log})
}
