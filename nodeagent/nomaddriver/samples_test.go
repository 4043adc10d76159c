package nomaddriver

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

func TestSampleOfProgress(t *testing.T) {
	want := progress{Version: progressVersion, Finished: true, Offset: 1<<32 + 41}
	open := func(t *testing.T, dir string) *os.File {
		file, err := os.OpenFile(filepath.Join(dir, "s-1"), os.O_RDWR|os.O_CREATE, 0o600)
		check(t, err)
		t.Cleanup(func() { check(t, file.Close()) })
		return file
	}
	testkit.Samples(t, "progress", progressVersion, func(t *testing.T, dir string) {
		check(t, want.save(open(t, dir)))
	}, func(t *testing.T, dir string) {
		if got, err := loadProgress(open(t, dir)); got != want {
			t.Errorf("got %+v and %v, want %+v", got, err, want)
		}
	})
}
