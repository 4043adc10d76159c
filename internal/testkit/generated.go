package testkit

import (
	"os"
	"testing"

	"github.com/google/go-cmp/cmp"
)

// Generated checks that a committed file is what a test has just generated. Under `make generate` it writes the file instead.
func Generated(t testing.TB, path, fresh string) {
	t.Helper()
	if os.Getenv("BULKHEAD_GENERATE") != "" {
		if err := os.WriteFile(path, []byte(fresh), 0o644); err != nil {
			t.Fatal(err)
		}
		return
	}
	committed, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(string(committed), fresh); diff != "" {
		t.Errorf("%s is out of date; run `make generate` (-committed +fresh):\n%s", path, diff)
	}
}
