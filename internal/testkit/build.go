package testkit

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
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
	_, err := BuildStatic(dir, "bulkhead-guest")
	return err
}

// BuildStatic returns the path of a program that needs no C library: the one in BinDirEnv, or else one that it builds into dir.
func BuildStatic(dir, name string) (path string, err error) {
	if prebuilt := os.Getenv(BinDirEnv); prebuilt != "" {
		if path, err := exec.LookPath(filepath.Join(prebuilt, name)); err == nil {
			return path, nil
		}
	}
	return filepath.Join(dir, name), Build(dir, name, []string{"CGO_ENABLED=0"}, []string{"-ldflags=-s"})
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
