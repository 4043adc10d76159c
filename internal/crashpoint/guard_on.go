//go:build crashpoints

package crashpoint

import (
	"os"
	"path/filepath"
)

// Removed reports whether the directory $BULKHEAD_REMOVED_GUARDS has a file that is named after this guard.
func Removed(guard string) bool {
	dir := os.Getenv("BULKHEAD_REMOVED_GUARDS")
	if dir == "" {
		return false
	}
	_, err := os.Stat(filepath.Join(dir, guard))
	return err == nil
}
