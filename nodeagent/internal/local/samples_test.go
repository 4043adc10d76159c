package local

import (
	"testing"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/record"
)

func TestSampleOfAHold(t *testing.T) {
	scope := fleet.Scope{Kind: api.ScopePool, Name: "acme/main"}
	testkit.Samples(t, "holds", record.Version, func(t *testing.T, dir string) {
		_, err := Store{DataDir: dir, RunDir: t.TempDir(), Name: "n1"}.Place(t.Context(), scope, "root", "a sample", func() {})
		must(t, err)
	}, func(t *testing.T, dir string) {
		holds := Store{DataDir: dir, RunDir: t.TempDir(), Name: "n1"}.List()
		if len(holds) != 1 || fleet.ScopeOf(holds[0].GetScope()) != scope || holds[0].GetReason() != "a sample" || !holds[0].Durable {
			t.Errorf("got %v", holds)
		}
	})
}
