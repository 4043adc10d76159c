package nodeagent

import (
	"path/filepath"
	"time"

	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/capture"
)

const evidenceDir = "evidence"

// EvidenceLimits bound what a node keeps of sessions that were revoked with keep_evidence. A zero is given its default.
type EvidenceLimits struct {
	// Bytes is the most that all kept captures may take together. None is deleted to make room.
	Bytes int
	// Retention is how long each is kept.
	Retention time.Duration
	// Patience is how long a revoked VM stays after its capture has first failed, for more attempts.
	Patience time.Duration
}

// DefaultEvidenceLimits returns those defaults.
func DefaultEvidenceLimits() EvidenceLimits { return EvidenceLimits(capture.DefaultLimits) }

func (a *agent) openEvidence() (*capture.Store, error) {
	return capture.Open(capture.Config{Dir: filepath.Join(a.layout.data, evidenceDir), Limits: capture.Limits(a.Evidence), Audit: a.audit, Log: a.Log})
}
