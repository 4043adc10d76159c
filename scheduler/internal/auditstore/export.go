package auditstore

import (
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/bulkhead-fleet/bulkhead/internal/audit/chain"
)

// Export passes every chain to send, exactly as its files have it. It first calls begin, at a moment
// since which retention has taken none of that, however long the sending lasts.
func (s *Store) Export(begin func(), send func(lines []byte) error) error {
	if err := os.MkdirAll(filepath.Join(s.dir, exportsDir), 0o700); err != nil {
		return err
	}
	dir, err := os.MkdirTemp(filepath.Join(s.dir, exportsDir), "")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir) //nolint:errcheck // the next start removes what is left
	pinned, err := s.pin(dir, begin)
	if err != nil {
		return err
	}
	for _, segment := range pinned {
		lines, err := segment.Read(0)
		if err != nil {
			return err
		}
		if len(lines) > 0 && lines[len(lines)-1] != '\n' { // Damage stays within its own chain.
			lines = append(lines, '\n')
		}
		if err := errors.Join(send(lines), os.Remove(segment.Path)); err != nil {
			return err
		}
	}
	return nil
}

// pin links each segment into dir.
func (s *Store) pin(dir string, begin func()) (pinned []chain.Segment, err error) {
	s.sweeping.Lock()
	defer s.sweeping.Unlock()
	begin()
	for _, producer := range slices.Sorted(maps.Keys(s.Heads())) {
		s.with(producer, func(h *held) {
			for _, segment := range h.log.Segments() {
				link := filepath.Join(dir, strconv.Itoa(len(pinned)))
				info, failure := os.Stat(segment.Path)
				if failure == nil {
					failure = os.Link(segment.Path, link)
				}
				if failure == nil {
					pinned = append(pinned, chain.Segment{Path: link, Size: info.Size()})
				} else if !errors.Is(failure, fs.ErrNotExist) { // That is for verification to find.
					err = failure
				}
			}
		})
	}
	return pinned, err
}
