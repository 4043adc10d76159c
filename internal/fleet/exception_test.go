package fleet_test

import (
	"slices"
	"testing"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
)

func TestEachWeakeningOfADestinationIsOneException(t *testing.T) {
	for want, d := range map[string]*pb.Destination{
		"":               {Tools: []*pb.Tool{{Name: "get"}}},
		"private_ranges": {PrivateRanges: []string{"10.0.0.0/8", "192.168.0.0/16"}},
		"wildcard":       {Wildcard: true},
		"plain_http":     {PlainHttp: true},
		"uninspected":    {Uninspected: true},
		"private_ca":     {Ca: "PEM"},
		"websocket":      {Tools: []*pb.Tool{{Name: "a", Websocket: true}, {Name: "b", Websocket: true}}},
		"allow_in_path":  {Tools: []*pb.Tool{{Name: "a", AllowInPath: []string{"spaces"}}}},
	} {
		d.Tenant, d.Name, d.Owner, d.Purpose = "acme", "d", "team", "why"
		var got, wanted []string
		for _, e := range fleet.Exceptions(&pb.Fleet{Destinations: []*pb.Destination{d}}) {
			got = append(got, e.GetKind(), e.GetName(), e.GetOwner(), e.GetPurpose())
		}
		if want != "" {
			wanted = []string{want, "acme/d", "team", "why"}
		}
		if !slices.Equal(got, wanted) {
			t.Errorf("got %q, want %q", got, wanted)
		}
	}
}
