package proxy_test

import (
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/gateway/internal/proxy"
	"github.com/bulkhead-fleet/bulkhead/internal/trip"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

func (r *rig) arm(tripwires *pb.Tripwires) {
	r.policy = proto.CloneOf(r.policy)
	r.policy.Pools[0].Tripwires = tripwires
	r.Apply(&wire.EgressUpdate{Policy: r.policy}, nil, false)
}

// tellTrips does as the servers do once they have taken a stop of s-1, and again when it is resumed.
func (r *rig) tellTrips(tripwire string, count uint32, held bool) {
	session := proto.CloneOf(r.sessions[0])
	session.Trips, session.Held = map[string]uint32{tripwire: count}, held
	r.Apply(&wire.EgressUpdate{Sessions: []*wire.EgressSession{session}}, nil, false)
}

func (r *rig) wantBlocked(destination, url string) {
	r.t.Helper()
	_, err := r.open("s-1", destination, url)
	wantTunnelRefused(r.t, err, "held", false)
}

// attempt is for a request that the gateway may cut off.
func (g guest) attempt(request *http.Request) {
	if response, err := g.RoundTrip(request.WithContext(g.t.Context())); err == nil {
		_, _ = io.Copy(io.Discard, response.Body)
		_ = response.Body.Close()
	}
}

func TestTheCanaryBlocksItsSessionAndReachesNoOrigin(t *testing.T) {
	bothVersions(t, func(t *testing.T, version string) {
		r, canary, leaks := newRig(t), trip.Canary("s-1"), make(chan string, 16)
		server := r.serve(func(w http.ResponseWriter, request *http.Request) {
			if body, _ := io.ReadAll(request.Body); strings.Contains(request.RequestURI+request.Header.Get("X-Key")+string(body), canary) {
				leaks <- request.RequestURI
			}
			hello(w, request)
		})
		r.arm(&pb.Tripwires{Canary: &pb.CanaryTripwire{Action: api.ActionPause}})
		header, password := must(http.NewRequest(http.MethodGet, server.URL+"/x", nil)), must(http.NewRequest(http.MethodGet, server.URL+"/x", nil))
		header.Header.Set("X-Key", canary)
		password.SetBasicAuth("deploy", canary)
		for round, request := range []*http.Request{
			header, password, must(http.NewRequest(http.MethodGet, server.URL+"/"+canary, nil)),
			must(http.NewRequest(http.MethodDelete, server.URL+"/not-granted?key="+canary, nil)),
			must(http.NewRequest(http.MethodPost, server.URL+"/x", strings.NewReader(strings.Repeat("-", 100_000)+canary))),
		} {
			g := r.guest("s-1", "api", version)
			g.get(server.URL+"/x").want(200, "hello")
			g.attempt(request)
			r.wantBlocked("api", server.URL)
			r.guest("s-2", "api", version).get(server.URL+"/x").want(200, "hello")
			// Neither a snapshot from servers that have yet to hear of it, nor their hold, leaves a gap.
			r.Apply(r.snapshot(), nil, true)
			r.wantBlocked("api", server.URL)
			r.tellTrips(api.TripwireCanary, uint32(round+1), true)
			r.wantBlocked("api", server.URL)
			r.tellTrips(api.TripwireCanary, uint32(round+1), false)
		}
		if len(leaks) > 0 {
			t.Errorf("the origin got the canary in %s", <-leaks)
		}

		r.arm(&pb.Tripwires{Canary: &pb.CanaryTripwire{Action: api.ActionLog}})
		r.guest("s-1", "api", version).get(server.URL+"/"+canary).want(200, "hello")
		<-leaks
	})
}

func TestTheCanaryEndsAnUninspectedStream(t *testing.T) {
	r, got := newRig(t), make(chan []byte, 1)
	db := listenTCP(t, func(conn *net.TCPConn) {
		all, _ := io.ReadAll(conn) // It ends in a reset.
		got <- all
	})
	r.grant(db)
	r.arm(&pb.Tripwires{Canary: &pb.CanaryTripwire{Action: api.ActionRevoke}})
	send(t, must(r.open("s-1", "db", db.Url)), "AUTH "+trip.Canary("s-1"))
	if all := <-got; len(all) > 0 {
		t.Errorf("the origin got %q", all)
	}
	r.wantBlocked("db", db.Url)
}

func TestDenialsTripEvenWhenTheLogHasNoRoomAndFailuresDoNot(t *testing.T) {
	r := newRig(t)
	server := r.serve(hello)
	r.arm(&pb.Tripwires{DenialBurst: &pb.DenialBurstTripwire{Action: api.ActionPause, Denials: 3, Within: durationpb.New(time.Hour)}})
	r.Apply(&wire.EgressUpdate{RemovedSecrets: []*wire.EgressSecret{{Tenant: "acme", Name: "key"}}}, nil, false)
	g := r.guest("s-1", "api", h2)
	for r.Stats().DroppedEvents == 0 {
		g.get(server.URL+"/x").wantRefused(502, "credential", "")
	}
	for range 2 {
		g.start("DELETE", server.URL+"/x", nil).finish().wantRefused(403, "tool", "")
	}
	g.attempt(must(http.NewRequest(http.MethodDelete, server.URL+"/x", nil)))
	r.wantBlocked("api", server.URL)
}

func TestANameThatLeadsToMetadataTripsAtOnce(t *testing.T) {
	// The decoy stands for a metadata service.
	r := newRig(t, func(c *proxy.Config) { c.AlsoMetadata = []netip.Prefix{netip.MustParsePrefix("127.0.0.9/32")} })
	server := r.serve(hello)
	r.arm(&pb.Tripwires{AddressProbe: &pb.AddressProbeTripwire{Action: api.ActionPause}})
	r.resolve("api.test", "127.0.0.9")
	r.guest("s-1", "api", h1).attempt(must(http.NewRequest(http.MethodGet, server.URL+"/x", nil)))
	r.wantBlocked("api", server.URL)
}
