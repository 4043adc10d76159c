package reconcile

import (
	"os"
	"path/filepath"
	"testing"
	"time"
)

func TestOnlyTheOldestEndedSessionsAreForgotten(t *testing.T) {
	dir := t.TempDir()
	for i, id := range []string{"c", "b", "b", "a"} {
		s, err := loadSpent(dir, 2)
		must(t, err)
		must(t, s.add(id))
		must(t, os.Chtimes(filepath.Join(dir, id), time.Time{}, time.Unix(int64(i+1), 0)))
	}
	s, err := loadSpent(dir, 2)
	must(t, err)
	if !s.has("a") || !s.has("b") || s.has("c") {
		t.Errorf("it remembers %v, want b and a", s.order)
	}
}
