package nodeagent

import (
	"cmp"
	"context"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/transport"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/artifact"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/doctor"
)

const expiryPeriod = time.Minute

func (a *agent) openArtifacts() (*artifact.Exporter, error) {
	limits := artifact.DefaultLimits
	limits.Bytes = cmp.Or(int64(a.ArtifactStoreMiB)<<20, limits.Bytes)
	store, err := artifact.Open(filepath.Join(a.layout.data, "artifacts"), limits)
	return &artifact.Exporter{Store: store, Scanner: artifact.NewScanner(artifact.ScannerPath()), Log: a.Log}, err
}

func (a *agent) expireArtifacts(ctx context.Context, store *artifact.Store) {
	transport.Every(ctx, expiryPeriod, func() {
		if err := store.Expire(time.Now()); err != nil {
			a.Log.Warn().Err(err).Msg("cannot remove expired artifacts")
		}
	})
}

// examineScanner only warns: without the scanner sessions still run, and nothing passes unscanned.
func examineScanner() doctor.Finding {
	finding := doctor.Finding{Check: "scanner", Status: doctor.OK, Seen: artifact.ScannerPath()}
	if _, err := exec.LookPath(finding.Seen); err != nil {
		finding.Status, finding.Fix = doctor.Warn, "run `make install`, which puts it beside bulkhead"
		finding.Seen += " is missing or cannot be run, so every artifact will be flagged"
	}
	return finding
}
