package rpc

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func TestOnlyAnOperatorWeakensADestination(t *testing.T) {
	year := func(n int) *timestamppb.Timestamp { return timestamppb.New(time.Date(n, 1, 1, 0, 0, 0, 0, time.UTC)) }
	given := func() *pb.Fleet {
		return &pb.Fleet{Destinations: []*pb.Destination{
			{Url: "https://public.test", Expires: year(2030)},
			{Url: "https://private.test", Ca: "ours", Expires: year(2030)},
			{Url: "tcp://db.test:5432", Uninspected: true},
		}}
	}
	for _, test := range []struct {
		edit func(d []*pb.Destination)
		want string
	}{
		{func([]*pb.Destination) {}, ""},
		{func(d []*pb.Destination) { d[0].Url, d[0].Expires = "https://another.test", nil }, ""},
		{func(d []*pb.Destination) { d[1].Expires, d[2].Expires = year(2029), year(2040) }, ""},
		{func(d []*pb.Destination) { d[0].Url, d[0].Wildcard = "https://*.a.test", true }, "allow every host of https://*.a.test"},
		{func(d []*pb.Destination) { d[0].Url, d[0].PlainHttp = "http://a.test", true }, "allow plain HTTP to http://a.test"},
		{func(d []*pb.Destination) { d[2].Url = "tcp://db.test:22" }, "allow uninspected TCP to tcp://db.test:22"},
		{func(d []*pb.Destination) { d[0].Ca = "ours" }, "for https://public.test"},
		{func(d []*pb.Destination) { d[1].Ca = "theirs" }, "trust this private CA"},
		{func(d []*pb.Destination) { d[1].Expires = year(2031) }, "after 2030-01-01"},
		{func(d []*pb.Destination) { d[1].Expires = nil }, "after 2030-01-01"},
	} {
		next := given()
		test.edit(next.Destinations)
		if err := checkReach(given(), next); (err == nil) != (test.want == "") || !strings.Contains(fmt.Sprint(err), test.want) {
			t.Errorf("%v: got %v, want %q", next, err, test.want)
		}
	}
}
