package durable_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/durable"
)

func TestOnlyALayoutThatIsKnownIsAccepted(t *testing.T) {
	dir := t.TempDir()
	must(t, durable.CheckLayout(dir, 1))
	for content, want := range map[string]string{"1\n": "<nil>", "2": "<nil>", "3\n": "has version 3", "": "not hold a version", "0": "not hold a version"} {
		must(t, os.WriteFile(filepath.Join(dir, "layout"), []byte(content), 0o600))
		if got := fmt.Sprint(durable.CheckLayout(dir, 2)); !strings.Contains(got, want) {
			t.Errorf("%q gave %s, want %s", content, got, want)
		}
	}
}
