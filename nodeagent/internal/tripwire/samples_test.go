package tripwire

import (
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/record"
)

func TestSampleOfPendingTrips(t *testing.T) {
	want := &wire.TripReport{Id: "t-1", Session: "s-1", Tripwire: api.TripwireCanary, Stopped: true, Round: 1, Reason: "a sample"}
	testkit.Samples(t, "pending", record.Version, func(t *testing.T, dir string) {
		if err := pendingFileIn(dir).save(func() []*wire.TripReport { return []*wire.TripReport{want} }); err != nil {
			t.Fatal(err)
		}
	}, func(t *testing.T, dir string) {
		if got, err := pendingFileIn(dir).load(); len(got) != 1 || !proto.Equal(got[0], want) {
			t.Errorf("got %v and %v, want %v", got, err, want)
		}
	})
}
