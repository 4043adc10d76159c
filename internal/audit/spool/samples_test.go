package spool

import (
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/audit/chain"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

func TestSampleOfASpool(t *testing.T) {
	in := func(t *testing.T, dir string) rig {
		return rig{t, &fakeServers{chains: map[string][]chain.Record{}}, dir}
	}
	testkit.Samples(t, "spool", labelVersion, func(t *testing.T, dir string) {
		in(t, dir).lookUp("a.test b.test")
	}, func(t *testing.T, dir string) {
		r := in(t, dir)
		r.lookUp("c.test")
		r.want(1, "a.test b.test c.test")
	})
}
