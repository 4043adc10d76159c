package vm_test

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/vm"
)

func TestRemoveTreeDeletesNothingThroughAMount(t *testing.T) {
	testkit.NeedRoot(t)
	kept, doomed := t.TempDir(), filepath.Join(t.TempDir(), "a b")
	check(t, os.WriteFile(filepath.Join(kept, "file"), []byte("kept"), 0o600))
	check(t, os.MkdirAll(filepath.Join(doomed, "root"), 0o700))
	check(t, unix.Mount(kept, filepath.Join(doomed, "root"), "", unix.MS_BIND, ""))

	check(t, vm.RemoveTree(doomed))
	if _, err := os.Stat(doomed); err == nil || read(t, filepath.Join(kept, "file")) != "kept" {
		t.Error("the directory is still there, or the mounted file has changed")
	}
	check(t, vm.RemoveTree(doomed))
}
