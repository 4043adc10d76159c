package containerd

import (
	"testing"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

func TestSampleOfALedger(t *testing.T) {
	want := entry{Format: entryFormat, ID: "vm-1", Address: "containerd.sock", Namespace: "bulkhead-sample", PID: 41}
	testkit.Samples(t, "ledger", entryFormat, func(t *testing.T, dir string) {
		if err := newLedger(dir, zerolog.Nop()).save(want); err != nil {
			t.Fatal(err)
		}
	}, func(t *testing.T, dir string) {
		l := newLedger(dir, zerolog.Nop())
		if got, _, err := l.load(l.path(want.ID, liveSuffix)); got != want {
			t.Errorf("got %+v and %v, want %+v", got, err, want)
		}
	})
}
