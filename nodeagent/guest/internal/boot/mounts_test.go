package boot

import (
	"errors"
	"os"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

func TestAPreferredOptionIsUsedOnlyIfTheKernelKnowsIt(t *testing.T) {
	testkit.NeedRoot(t)
	runtime.LockOSThread() // The thread ends with the test, and its namespace with it.
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		t.Fatal(err)
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		t.Fatal(err)
	}
	for option, want := range map[string]os.FileMode{"mode=711": 0o711, "from_a_later_kernel": 0o750} {
		dir := t.TempDir()
		if err := mountPreferring(mount{"tmpfs", dir, "tmpfs", 0, "mode=750"}, option); err != nil {
			t.Fatalf("with %s: %v", option, err)
		}
		info, err := os.Stat(dir)
		if err := errors.Join(err, unix.Unmount(dir, 0)); err != nil {
			t.Fatal(err)
		}
		if got := info.Mode().Perm(); got != want {
			t.Errorf("with %s the mode is %v, want %v", option, got, want)
		}
	}
}
