package tripwire

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/record"
)

// pendingFile tells the next agent of a session's stops. It may list some that the servers have taken
// since, which their counts then show.
type pendingFile struct {
	mu   sync.Mutex
	path string
}

func pendingFileIn(dir string) *pendingFile { return &pendingFile{path: filepath.Join(dir, "trips")} }

func (f *pendingFile) load() ([]*wire.TripReport, error) {
	pending := &wire.PendingTrips{}
	if err := record.Load(f.path, pending); !errors.Is(err, fs.ErrNotExist) {
		return pending.GetTrips(), err
	}
	return nil, nil
}

// save does not sync, and so waits for no disk: no VM outlasts the host's boot.
func (f *pendingFile) save(pending func() []*wire.TripReport) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	content, err := proto.Marshal(&wire.PendingTrips{Version: record.Version, Trips: pending()})
	if err != nil {
		return err
	}
	if err := os.WriteFile(f.path+".new", content, 0o600); err != nil {
		return err
	}
	return os.Rename(f.path+".new", f.path)
}
