package wire_test

import (
	"bytes"
	"testing"

	"google.golang.org/protobuf/proto"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

func TestARunOfAssignmentsCarriesItsPoolOnce(t *testing.T) {
	first, second := &pb.Pool{Name: "first"}, &pb.Pool{Name: "second"}
	sent := &wire.FollowResponse{}
	for _, pool := range []*pb.Pool{first, first, first, second, first, first} {
		sent.Assignments = append(sent.Assignments, &wire.Assignment{Pool: pool})
	}
	want := proto.CloneOf(sent)

	sent.OmitRepeatedPools()
	encoded, err := proto.Marshal(sent)
	if copies := bytes.Count(encoded, []byte("first")); err != nil || copies != 2 {
		t.Errorf("the first pool is sent %d times for its two runs (%v)", copies, err)
	}
	got := &wire.FollowResponse{}
	err = proto.Unmarshal(encoded, got)
	if got.RestorePools(); err != nil || !proto.Equal(got, want) {
		t.Errorf("got %v, %v; want %v", got, err, want)
	}
}
