package host

import (
	"cmp"
	"os"
	"path/filepath"
)

// AssetDir is where `make setup` and `make install` put the guest's kernel and busybox:
// $BULKHEAD_ASSETS, or else ../lib/bulkhead from the executable.
func AssetDir() string {
	self, _ := os.Executable() // Without it, the caller reports a missing file.
	return cmp.Or(os.Getenv("BULKHEAD_ASSETS"), filepath.Join(filepath.Dir(self), "..", "lib", "bulkhead"))
}
