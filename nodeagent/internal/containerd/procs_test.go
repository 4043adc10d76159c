package containerd

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// The test's own process stands in for the VMM.
func TestAVMMMayOnlyReadTheGuestImage(t *testing.T) {
	image := filepath.Join(t.TempDir(), "guest.img")
	hold := func(path string, flag int) {
		file, err := os.OpenFile(path, flag|os.O_CREATE, 0o600)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = file.Close() })
	}
	hold(image, os.O_RDONLY)
	hold(image+".log", os.O_RDWR)
	if err := checkReadOnly(os.Getpid(), image); err != nil {
		t.Errorf("with the image open for reading: %v", err)
	}
	hold(image, os.O_RDWR)
	if err := checkReadOnly(os.Getpid(), image); err == nil || !strings.Contains(err.Error(), "Kata 4.1") {
		t.Errorf("with the image open for writing: %v", err)
	}
}

func TestOneSearchServesTheVMsThatWereThereBeforeIt(t *testing.T) {
	var threads kernelThreads
	searched := func(watched time.Time) bool {
		before := threads.listed
		if _, err := threads.since(watched); err != nil {
			t.Fatal(err)
		}
		return !threads.listed.Equal(before)
	}
	adopted := time.Now().Add(-time.Second)
	if first, second, newer := searched(adopted), searched(adopted), searched(time.Now()); !first || second || !newer {
		t.Errorf("/proc was searched for the first VM: %v, the second: %v, a newer one: %v", first, second, newer)
	}
}
