package testkit

import (
	"fmt"
	"os"
	"os/exec"
	"runtime/debug"
	"slices"
)

// BinDirEnv names a directory of programs that are built already, as for a test that runs a copy of itself.
const BinDirEnv = "BULKHEAD_TEST_BIN"

// BuildBinaries builds bulkhead, with these flags, and bulkhead-guest into dir, unless BinDirEnv is set.
func BuildBinaries(dir string, flags []string) error {
	if os.Getenv(BinDirEnv) != "" {
		return nil
	}
	if err := Build(dir, "bulkhead", nil, flags); err != nil {
		return err
	}
	return Build(dir, "bulkhead-guest", []string{"CGO_ENABLED=0"}, []string{"-ldflags=-s"})
}

// RaceFlags gives a daemon the race detector if the tests have it.
func RaceFlags() []string {
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		return []string{"-race"}
	}
	return nil
}

// Build builds one of the programs in cmd into dir.
func Build(dir, name string, env, flags []string) error {
	cmd := exec.Command("go", slices.Concat([]string{"build", "-buildvcs=false", "-o", dir}, flags, []string{"github.com/bulkhead-fleet/bulkhead/cmd/" + name})...)
	cmd.Env = append(os.Environ(), env...)
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("cannot build %s: %w\n%s", name, err, output)
	}
	return nil
}
