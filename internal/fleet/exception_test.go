package fleet_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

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

func TestALooserTripwireIsAnException(t *testing.T) {
	for _, test := range []struct {
		denials uint32
		within  time.Duration
		loose   bool
	}{{50, 10 * time.Second, false}, {5, time.Second, false}, {50, time.Minute, false}, {51, time.Hour, true}, {50, time.Second, true}} {
		wires := &pb.Tripwires{DenialBurst: &pb.DenialBurstTripwire{Denials: test.denials, Within: durationpb.New(test.within)}}
		found := fleet.Exceptions(&pb.Fleet{Pools: []*pb.Pool{{Tripwires: wires}}})
		if (len(found) > 0) != test.loose || test.loose && !strings.HasSuffix(found[0].GetDetail(), "to trip denial_burst") {
			t.Errorf("%d within %s: got %v", test.denials, test.within, found)
		}
	}
}

// A new setting fails this until someone has decided whether it weakens a default.
func TestEverySettingIsListedOrKnownToWeakenNothing(t *testing.T) {
	for message, fields := range map[proto.Message]struct{ listed, harmless string }{
		&pb.Destination{}: {"private_ranges wildcard plain_http uninspected ca", "name tenant url owner purpose credential tools expires expect preset repository path_prefix"},
		&pb.Tool{}:        {"websocket allow_in_path", "name method path users query max_request_bytes max_response_bytes read"},
		&pb.Pool{}: {"on_disconnect workload_api tripwires", "name tenant sensitivity image vcpus memory disk cpu_isolation overcommit ttl env tools " +
			"warm park_after artifacts require_drill exception_owner exception_purpose exception_expires"},
	} {
		decided, all := strings.Fields(fields.listed+" "+fields.harmless), message.ProtoReflect().Descriptor().Fields()
		for i := range all.Len() {
			if field := all.Get(i); !slices.Contains(decided, string(field.Name())) {
				t.Errorf("if %s can weaken a default, list it in exception.go and docs/exceptions.md; then name it here", field.FullName())
			}
		}
	}
}
