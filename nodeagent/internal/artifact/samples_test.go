package artifact

import (
	"crypto/sha256"
	"fmt"
	"io"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/record"
)

func TestSampleOfAStore(t *testing.T) {
	const patch = "+fix\n"
	testkit.Samples(t, "artifacts", record.Version, func(t *testing.T, dir string) {
		openExporter(t, dir, DefaultLimits).Copy(t.Context(), assign("s-1", "acme", "/patch"), holding(patch))
	}, func(t *testing.T, dir string) {
		e := openExporter(t, dir, DefaultLimits)
		file, err := e.open("s-1", fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(patch))))
		must(t, err)
		defer file.Close()
		content, err := io.ReadAll(file)
		must(t, err)
		if label := e.bundles["s-1"].label; string(content) != patch || label.GetTenant() != "acme" || label.GetExpiresUnixNano() <= label.GetCreatedUnixNano() {
			t.Errorf("got %q with label %v", content, label)
		}
	})
}
