package cli

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

func TestSampleOfAnAuditExport(t *testing.T) {
	const name = "trail.jsonl"
	s := newShell(t)
	testkit.Samples(t, "export", 1, func(_ *testing.T, dir string) {
		s.serveFrom("server")
		s.command("apply -f -").input(`{"tenants": [{"name": "acme"}]}`).exits(0)
		s.command("tenant pause acme --reason sampled").exits(0)
		s.command("audit export " + filepath.Join(dir, name)).exits(0)
	}, func(t *testing.T, dir string) {
		export, err := os.ReadFile(filepath.Join(dir, name))
		must(t, err)
		contains(t, string(export), `"reason":"sampled"`)
		manifest, lines, ok := splitExport(strings.NewReader(string(export)))
		equal(t, ok, true)
		found, err := verifyLines(manifest, lines, name)
		must(t, err)
		equal(t, found.Intact, true)
		equal(t, int(found.Records), strings.Count(string(export), "\n")-1)
	})
}
