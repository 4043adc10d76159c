package containerd

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/containerd/containerd/v2/pkg/identifiers"
	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/internal/durable"
)

const (
	entryFormat = 1

	liveSuffix = ".json"
	// reapedSuffix marks a VM of which only containerd's record is left.
	reapedSuffix = ".reaped"
)

// A ledger has a file for each VM that containerd may know of. It is written before anything is made
// and removed last, so reaping needs no configuration, and is not misled by one that has changed.
type ledger struct {
	dir string
	log zerolog.Logger
}

type entry struct {
	Format    int    `json:"format"`
	ID        string `json:"id"`
	Address   string `json:"address"`
	Namespace string `json:"namespace"` // also the node's cgroup tree
	PID       int    `json:"pid"`       // the VMM; 0 until Start has succeeded
}

func newLedger(stateDir string, log zerolog.Logger) ledger {
	return ledger{dir: filepath.Join(stateDir, "containerd"), log: log}
}

func (l ledger) path(id, suffix string) string { return filepath.Join(l.dir, id+suffix) }

func (l ledger) save(e entry) error {
	e.Format = entryFormat
	data, err := json.Marshal(e)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(l.dir, 0o700); err != nil {
		return err
	}
	return durable.WriteFile(l.path(e.ID, liveSuffix), data, 0o600)
}

func (l ledger) load(path string) (e entry, found bool, err error) {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return e, false, nil
	} else if err != nil {
		return e, false, err
	}
	err = json.Unmarshal(data, &e)
	if err == nil && e.Format != entryFormat {
		return e, false, fmt.Errorf("cannot read %s: it has format %d and this release reads %d; run the release that wrote it", path, e.Format, entryFormat)
	}
	// These name directories to delete.
	if err = errors.Join(err, identifiers.Validate(e.ID), identifiers.Validate(e.Namespace)); err != nil {
		return e, false, fmt.Errorf("cannot read %s: it is corrupt (%w); move it away to go on without it", path, err)
	}
	return e, true, nil
}
