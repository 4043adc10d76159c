package reconcile

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/bulkhead-fleet/bulkhead/internal/durable"
)

// maxSpent is how many ended sessions a node remembers.
const maxSpent = 1 << 15

// spent remembers the latest sessions that have ended on this node, after the servers have dropped
// them: a restore can bring one back as yet to start. Each is an empty file, named by its id.
type spent struct {
	dir   string
	limit int

	mu sync.Mutex
	// saved has every id, and whether it is on disk. Order has them oldest first.
	saved map[string]bool
	order []string
}

func loadSpent(dir string, limit int) (*spent, error) {
	s := &spent{dir: dir, limit: limit, saved: map[string]bool{}}
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, err
	}
	ended := map[string]time.Time{}
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), ".") {
			continue
		}
		info, err := entry.Info()
		if err != nil {
			return nil, err
		}
		s.saved[entry.Name()], ended[entry.Name()], s.order = true, info.ModTime(), append(s.order, entry.Name())
	}
	slices.SortStableFunc(s.order, func(a, b string) int { return ended[a].Compare(ended[b]) })
	return s, nil
}

func (s *spent) has(session string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, known := s.saved[session]
	return known
}

// add remembers a session in this process even if it fails, and may then be called again.
func (s *spent) add(session string) error {
	saved, dropped := s.enter(session)
	for _, old := range dropped {
		_ = os.Remove(filepath.Join(s.dir, old)) // The next process drops one that is left.
	}
	if saved {
		return nil
	}
	if err := os.MkdirAll(s.dir, 0o700); err != nil {
		return err
	}
	if err := durable.WriteFile(filepath.Join(s.dir, session), nil, 0o600); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, known := s.saved[session]; known {
		s.saved[session] = true
	}
	return nil
}

func (s *spent) enter(session string) (saved bool, dropped []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	saved, known := s.saved[session]
	if !known {
		s.saved[session], s.order = false, append(s.order, session)
	}
	excess := max(0, len(s.order)-s.limit)
	dropped, s.order = s.order[:excess], s.order[excess:]
	for _, old := range dropped {
		delete(s.saved, old)
	}
	return saved, dropped
}
