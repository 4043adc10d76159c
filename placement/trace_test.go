package placement_test

import (
	"encoding/csv"
	"fmt"
	"os"
	"strconv"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

// The pods of a production trace arrive in order, and none ends, until one has to wait.
func TestPackingOfARealTrace(t *testing.T) {
	file, err := os.Open(testkit.RepoPath(t, "..", "shared", "data", "traces", "openb_pod_list_default.csv"))
	if err != nil {
		testkit.Missing(t, "cannot read the trace: %v", err)
	}
	defer file.Close()
	rows, err := csv.NewReader(file).ReadAll()
	must(t, err)

	const nodes, cores = 200, 64
	c := placement.NewCluster()
	for i := range nodes {
		must(t, c.SetNode(machine{cores: cores, smt: 2, caches: 8, numa: 2, mib: 1 << 20}.node(fmt.Sprint("n", i))))
	}
	for _, row := range rows[1:] {
		milliCPUs, err := strconv.Atoi(row[1])
		must(t, err)
		mib, err := strconv.Atoi(row[2])
		must(t, err)
		r := placement.Request{Session: row[0], Tenant: "acme", Sensitivity: placement.Internal, VCPUs: (milliCPUs + 999) / 1000, MemoryMiB: max(mib, 1)}
		p, ok := c.Place(r, nil)
		if !ok {
			packing := float64(c.Usage("acme").VCPUs) / (nodes * cores * 2)
			t.Logf("%.3f vCPUs per hardware thread when %d vCPUs had to wait", packing, r.VCPUs)
			if packing < 0.85 {
				t.Error("want at least 0.85")
			}
			return
		}
		must(t, c.Assign(r, p))
	}
	t.Fatal("the trace did not fill the fleet")
}
