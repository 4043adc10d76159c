package spool_test

import (
	"testing"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/spool"
)

func TestSampleOfALog(t *testing.T) {
	testkit.Samples(t, "logs", 1, func(t *testing.T, dir string) {
		w := open(t, dir, roomy).append(session, "out")
		must(t, w.Write(t.Context(), spool.Chunk{Offset: w.Offset(), Stderr: true, Data: []byte("err")}))
		must(t, w.Finish())
	}, func(t *testing.T, dir string) {
		open(t, dir, roomy).wantLog(0, "0:out", "3!err")
	})
}
