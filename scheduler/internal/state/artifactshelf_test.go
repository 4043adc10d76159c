package state

import (
	"strings"
	"testing"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

func TestABusyTenantPushesOutOnlyItsOwnArtifacts(t *testing.T) {
	shelf := newArtifactShelf()
	shelf.perTenant, shelf.perFleet = 3, 5
	var sequence uint64
	for _, step := range [][2]string{
		{"q1 b1 b2 b3 b4", "q1 b2 b3 b4"},
		{"c1 c2", "q1 b3 b4 c1 c2"},
	} {
		for id := range strings.FieldsSeq(step[0]) {
			sequence++
			shelf.add(&wire.ArtifactRecord{Sequence: sequence, Artifact: &pb.Artifact{Id: id, Pool: id[:1] + "/x"}})
		}
		var kept []string
		for _, record := range shelf.records {
			kept = append(kept, record.GetArtifact().GetId())
		}
		if got := strings.Join(kept, " "); got != step[1] || len(shelf.byID) != len(kept) {
			t.Fatalf("after %s it keeps %q, and %d by id; want %q", step[0], got, len(shelf.byID), step[1])
		}
	}
}
