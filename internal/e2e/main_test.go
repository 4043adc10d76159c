package e2e

import (
	"cmp"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/containerdtest"
)

var binDir string

func TestMain(m *testing.M) {
	containerdtest.Isolate()
	var err error
	if binDir, err = os.MkdirTemp("", "bulkhead-e2e-"); err != nil {
		panic(err)
	}
	defer os.RemoveAll(binDir) //nolint:errcheck // the tests are over
	m.Run()
}

// buildBinaries gives the daemons the race detector if the tests have it.
var buildBinaries = sync.OnceValue(func() error {
	binDir = cmp.Or(os.Getenv(testkit.BinDirEnv), binDir)
	return testkit.BuildBinaries(binDir, daemonFlags())
})

func daemonFlags() []string { return append(testkit.RaceFlags(), "-tags=crashpoints") }

func bulkheadBinary(t *testing.T) string {
	t.Helper()
	testkit.NeedRoot(t)
	check(t, buildBinaries())
	return filepath.Join(binDir, "bulkhead")
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %#v, want %#v", what, got, want)
	}
}
