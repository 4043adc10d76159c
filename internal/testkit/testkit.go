// Package testkit holds what the tests of several packages share: prerequisites, and waiting.
package testkit

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"
)

// patience only ends a test that would otherwise hang; no test depends on its value.
func patience() time.Duration {
	if os.Getenv("BULKHEAD_LAB") != "" {
		return 8 * time.Minute
	}
	return 3 * time.Minute
}

// Long reports whether tests are to make the runs that take too many minutes for CI.
func Long() bool { return os.Getenv("BULKHEAD_LONG") != "" }

// Missing skips a test that lacks a prerequisite. In CI it fails the test instead.
func Missing(t testing.TB, format string, args ...any) {
	t.Helper()
	message := "missing prerequisite: " + fmt.Sprintf(format, args...)
	if os.Getenv("CI") != "" {
		t.Fatal(message)
	}
	t.Skip(message)
}

// NeedRoot is for tests that make cgroups, namespaces or VMs.
func NeedRoot(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		Missing(t, "root; run `make test`, which uses sudo")
	}
}

// NeedCommand returns the path of a program that the test runs.
func NeedCommand(t testing.TB, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		Missing(t, "%s; run `make test`, which installs it", name)
	}
	return path
}

// RepoPath joins elements to the root of the checkout.
func RepoPath(t testing.TB, elements ...string) string {
	t.Helper()
	dir, err := os.Getwd()
	if err != nil {
		t.Fatal(err)
	}
	for ; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return filepath.Join(append([]string{dir}, elements...)...)
		}
	}
	t.Fatal("cannot find go.mod above the test's directory")
	return ""
}

// Eventually polls check until it returns nil, and fails the test with its last error if it never does.
func Eventually(t testing.TB, check func() error) {
	t.Helper()
	giveUp := time.Now().Add(patience())
	for pause := time.Millisecond; ; pause = min(2*pause, 200*time.Millisecond) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(giveUp) {
			t.Fatalf("gave up waiting: %v", err)
		}
		time.Sleep(pause)
	}
}
