package scheduler_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/scrape"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler"
)

func (n *simulatedNode) trip(t *testing.T, reports ...*wire.TripReport) error {
	return failure(n.sync.Report(t.Context(), &wire.ReportRequest{Trips: reports}))
}

func TestTrips(t *testing.T) {
	t.Parallel()
	// The webhook answers only once the test has read what it was sent.
	told := make(chan []byte)
	receiver := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body) // A short one does not parse.
		select {
		case told <- body:
		case <-r.Context().Done():
		}
	}))
	t.Cleanup(receiver.Close)
	nextTold := func(t *testing.T) *pb.Trip {
		trip := &pb.Trip{}
		must(t, protojson.Unmarshal(<-told, trip))
		return trip
	}
	s := startServer(t, scheduler.Config{MetricsListener: listen(t), Webhook: scheduler.Webhook{URL: receiver.URL, Secret: []byte("0123456789abcdef")}})
	own, other := s.tenant(t, "acme"), s.tenant(t, "globex")
	id := s.running(t, "acme/main", "")
	stop := &wire.TripReport{Id: "1", Session: id, Tripwire: api.TripwireCanary, Stopped: true, Reason: "one\nline"}

	t.Run("a node cannot trip another's session", func(t *testing.T) {
		must(t, other.trip(t, stop, &wire.TripReport{Session: id, Tripwire: api.TripwireDNSTunnel}))
		equal(t, "the session", s.session(t, id).GetState(), api.SessionRunning)
	})

	t.Run("what was only logged stops nothing", func(t *testing.T) {
		must(t, own.trip(t, &wire.TripReport{Session: id, Tripwire: api.TripwireDenialBurst}))
		trip := nextTold(t)
		equal(t, "the trip", []string{trip.GetTripwire(), trip.GetAction(), trip.GetSeenBy(), trip.GetReceipt()}, []string{"denial_burst", "log", "acme", ""})
		equal(t, "the session", s.session(t, id).GetState(), api.SessionRunning)
	})

	t.Run("a stop has a hold and a receipt, without waiting for the webhook", func(t *testing.T) {
		must(t, own.trip(t, stop, stop))
		must(t, own.trip(t, stop))
		holds := s.session(t, id).GetHolds()
		equal(t, "the holds", len(holds), 1)
		equal(t, "the hold", []string{holds[0].GetKind(), holds[0].GetWho(), holds[0].GetReason()}, []string{"tripwire", "tripwire canary", `one\u000aline`})
		receipt := get(s.Stops.GetReceipt(t.Context(), &pb.GetReceiptRequest{Id: nextTold(t).GetReceipt()}))(t)
		equal(t, "the receipt's hold", receipt.GetHold(), holds[0])
		equal(t, "its parties", partiesOf(receipt), map[string]bool{"node acme": true})
		s.awaitMetrics(t, scrape.Values{
			`bulkhead_trips_total{action="pause",tripwire="canary"}`: 1, `bulkhead_trips_total{action="log",tripwire="dns_tunnel"}`: 0,
			`bulkhead_fleet_holds{kind="tripwire"}`: 1, `bulkhead_webhook_trips_total{outcome="delivered"}`: 2,
		})
	})

	t.Run("no token of the tenant's lifts it, and on-call does", func(t *testing.T) {
		for _, client := range []*api.Client{s.as(t, "acme/bot", api.RoleHarness, "acme/main"), s.as(t, "acme/admin", api.RoleTenantAdmin)} {
			receipt := get(client.Stops.Resume(t.Context(), stopOf(api.ScopeSession, id)))(t)
			equal(t, "what remains", receipt.GetRemaining()[0].GetWho(), "tripwire canary")
			request := stopOf(api.ScopeSession, id)
			request.Kind = api.HoldTripwire
			wantCode(t, failure(client.Stops.Resume(t.Context(), request)), connect.CodePermissionDenied, "may not lift")
		}
		equal(t, "the session", s.session(t, id).GetState(), api.SessionPaused)
		get(s.as(t, "pager", api.RoleOnCall).Stops.Resume(t.Context(), stopOf(api.ScopeSession, id)))(t)
		equal(t, "the session", s.session(t, id).GetState(), api.SessionRunning)
	})

	t.Run("a node cannot fill the log with trips", func(t *testing.T) {
		wantCode(t, own.trip(t, make([]*wire.TripReport, 33)...), connect.CodeInvalidArgument, "at most 32")
		var err error
		for round := uint32(1); err == nil && round < 1000; round++ {
			var flood []*wire.TripReport
			for i := range 32 {
				flood = append(flood, &wire.TripReport{Id: fmt.Sprint(i), Session: id, Tripwire: api.TripwireCanary, Stopped: true, Round: round, Reason: strings.Repeat("x", 300)})
			}
			err = own.trip(t, flood...)
		}
		wantCode(t, err, connect.CodeResourceExhausted, "too many trips")
	})
}
