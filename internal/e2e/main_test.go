package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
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
	if prebuilt := os.Getenv("BULKHEAD_TEST_BIN"); prebuilt != "" {
		binDir = prebuilt
		return nil
	}
	if err := build("bulkhead", nil, daemonFlags()); err != nil {
		return err
	}
	return build("bulkhead-guest", []string{"CGO_ENABLED=0"}, []string{"-ldflags=-s"})
})

func daemonFlags() []string {
	flags := []string{"-tags=crashpoints"}
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		flags = append(flags, "-race")
	}
	return flags
}

func build(name string, env, flags []string) error {
	cmd := exec.Command("go", slices.Concat([]string{"build", "-buildvcs=false", "-o", binDir}, flags, []string{"github.com/bulkhead-fleet/bulkhead/cmd/" + name})...)
	cmd.Env = append(os.Environ(), env...)
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("cannot build %s: %w\n%s", name, err, output)
	}
	return nil
}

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
