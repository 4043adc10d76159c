package reconcile

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/bulkhead-fleet/bulkhead/internal/durable"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/datadir"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/record"
)

const runSuffix = datadir.RunSuffix

// records is what the node must remember across a restart.
type records struct{ dir string }

func (r records) runPath(session string) string { return filepath.Join(r.dir, session+runSuffix) }

func (r records) saveRun(run *wire.Run) error {
	return record.Save(r.runPath(run.GetAssignment().GetSession()), run)
}

func (r records) removeRun(session string) error { return durable.Remove(r.runPath(session)) }

func (r records) loadRuns() ([]*wire.Run, error) {
	if err := os.MkdirAll(r.dir, 0o700); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(r.dir)
	if err != nil {
		return nil, err
	}
	var runs []*wire.Run
	for _, entry := range entries {
		if session, ok := strings.CutSuffix(entry.Name(), runSuffix); ok && !strings.HasPrefix(session, ".") {
			run := &wire.Run{}
			if err := record.Load(r.runPath(session), run); err != nil {
				return nil, err
			}
			runs = append(runs, run)
		}
	}
	return runs, nil
}

// RunsByVM returns each record in dir that can be read. It changes nothing, so a Reconciler may be using dir.
func RunsByVM(dir string) map[string]*wire.Run {
	runs := map[string]*wire.Run{}
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		run := &wire.Run{}
		if strings.HasSuffix(entry.Name(), runSuffix) && record.Load(filepath.Join(dir, entry.Name()), run) == nil {
			runs[run.GetVm()] = run
		}
	}
	return runs
}

func (r records) spentDir() string     { return filepath.Join(r.dir, "spent.v1") }
func (r records) positionPath() string { return filepath.Join(r.dir, "position") }

func (r records) savePosition(position *wire.Position) error {
	return record.Save(r.positionPath(), &wire.Followed{Version: record.Version, Position: position})
}

func (r records) loadPosition() (*wire.Position, error) {
	followed := &wire.Followed{}
	if err := record.Load(r.positionPath(), followed); !errors.Is(err, fs.ErrNotExist) {
		return followed.GetPosition(), err
	}
	return nil, nil
}

func (r records) claimPath() string { return filepath.Join(r.dir, "claim") }

func (r records) saveClaim(tenant string) error {
	return record.Save(r.claimPath(), &wire.Claim{Version: record.Version, Tenant: tenant})
}

func (r records) loadClaim() (string, error) {
	claim := &wire.Claim{}
	if err := record.Load(r.claimPath(), claim); !errors.Is(err, fs.ErrNotExist) {
		return claim.GetTenant(), err
	}
	return "", nil
}

// FailAll gives every recorded session that has no outcome this one. No Reconciler may be using dir.
func FailAll(dir, reason string) error {
	r := records{dir}
	runs, err := r.loadRuns()
	for _, run := range runs {
		if run.GetOutcome() == nil {
			run.Outcome = &wire.Outcome{Failure: reason}
			err = errors.Join(err, r.saveRun(run))
		}
	}
	return err
}
