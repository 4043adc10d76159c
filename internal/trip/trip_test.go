package trip

import (
	"context"
	"encoding/base32"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rs/zerolog"
	"pgregory.net/rapid"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

var epoch = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)

// armed has every tripwire at its default threshold.
func armed(action string) *pb.Tripwires {
	return &pb.Tripwires{
		DnsTunnel: &pb.DNSTunnelTripwire{Action: action}, AddressProbe: &pb.AddressProbeTripwire{Action: action},
		DenialBurst: &pb.DenialBurstTripwire{Action: action}, OutboundVolume: &pb.OutboundVolumeTripwire{Action: action},
		Canary: &pb.CanaryTripwire{Action: action},
	}
}

// rig is one watch, and all that it has caused, in order.
type rig struct {
	*Watch
	t        *testing.T
	happened []string
	events   []*pb.AuditEvent
}

func newRig(t *testing.T, settings *pb.Tripwires, pending ...*wire.TripReport) *rig {
	r := &rig{t: t}
	reporter := NewReporter(audit.RecorderFunc(func(e *pb.AuditEvent) {
		r.events, r.happened = append(r.events, e), append(r.happened, e.GetAction()+" "+e.GetRule())
	}), zerolog.Nop())
	r.Watch = reporter.Watch(Subject{Session: "s-1", Pool: "acme/agents"}, pending, func() { r.happened = append(r.happened, "stop") })
	r.Follow(settings, nil, true)
	return r
}

func (r *rig) want(happened ...string) {
	r.t.Helper()
	if !slices.Equal(r.happened, happened) {
		r.t.Fatalf("got %q, want %q", r.happened, happened)
	}
	r.happened = nil
}

func TestEachTripwireTripsAtItsThresholdAndNotAtASlowerPace(t *testing.T) {
	for name, c := range map[string]struct {
		steps  int
		within time.Duration
		step   func(w *Watch, now time.Time, i int)
	}{
		api.TripwireDNSTunnel: {16, time.Minute, func(w *Watch, now time.Time, i int) { w.LookedUp(now, fmt.Sprintf("%016x.%016x.evil.test.", i, i)) }},
		api.TripwireAddressProbe: {5, time.Minute, func(w *Watch, now time.Time, i int) {
			w.Probed(now, netip.AddrPortFrom(netip.MustParseAddr("192.0.2.9"), uint16(i)))
		}},
		api.TripwireDenialBurst:    {50, 10 * time.Second, func(w *Watch, now time.Time, _ int) { w.Denied(now, 1) }},
		api.TripwireOutboundVolume: {512, 10 * time.Minute, func(w *Watch, now time.Time, _ int) { w.Sent(now, 1<<20) }},
	} {
		t.Run(name, func(t *testing.T) {
			r, pause := newRig(t, armed(api.ActionPause)), c.within/time.Duration(c.steps)
			for i := range c.steps {
				r.want()
				c.step(r.Watch, epoch.Add(time.Duration(i)*pause), i)
			}
			r.want("stop", "pause "+name)

			slow := newRig(t, armed(api.ActionPause))
			for i := range 20 * c.steps {
				c.step(slow.Watch, epoch.Add(time.Duration(i)*pause*3/2), i)
			}
			slow.want()
		})
	}
}

func TestOrdinaryLookupsAndRetriesTripNothing(t *testing.T) {
	r := newRig(t, armed(api.ActionPause))
	for range 1000 {
		for _, name := range []string{"files.packages.test", "REGISTRY.npm.test.", "my-bucket-0123456789.s3.eu-central-1.cloud.test", "9.2.0.192.in-addr.arpa", "localhost", "."} {
			r.LookedUp(epoch, name)
		}
		r.Probed(epoch, netip.MustParseAddrPort("192.0.2.9:443"))
	}
	r.want()
}

func TestATunnelIsFoundWhereverInTheNameItsDataIs(t *testing.T) {
	for _, format := range []string{"%032x", "%032x.test", "%032x.evil.test", "x.%032x.evil.test", "%032x.d%[1]d.test"} {
		r := newRig(t, armed(api.ActionRevoke))
		for i := range 16 {
			r.LookedUp(epoch, fmt.Sprintf(format, i))
		}
		r.want("stop", "revoke dns_tunnel")
	}
}

func TestATallyIsBoundedAndNeverCountsMoreThanItsWindowHeld(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var counted tally
		var times []time.Time
		now := epoch
		within := func(window time.Duration) (n uint64) {
			for _, at := range times {
				if now.Sub(at) < window {
					n++
				}
			}
			return n
		}
		longest := rapid.Int64Range(1, int64(5*time.Second)).Draw(t, "longest pause")
		for i := range 2 * maxKeys {
			now = now.Add(time.Duration(rapid.Int64Range(0, longest).Draw(t, "pause")))
			times = append(times, now)
			total := counted.add(now, time.Minute, fmt.Sprint(i), 1)
			if i%64 == 0 && (total > within(time.Minute) || total < within(time.Minute-time.Minute/slots)) {
				t.Fatalf("counted %d, and the window held %d", total, within(time.Minute))
			}
			if len(counted.slots) > slots+1 || len(counted.seen) > maxKeys {
				t.Fatalf("it keeps %d slots and %d keys", len(counted.slots), len(counted.seen))
			}
		}
	})
}

func TestTheCanaryIsFoundInAnySpellingHoweverItIsCutUp(t *testing.T) {
	rapid.Check(t, func(rt *rapid.T) {
		encode := rapid.SampledFrom([]func([]byte) string{
			func(b []byte) string { return string(b) }, hex.EncodeToString,
			base64.StdEncoding.EncodeToString, base64.RawURLEncoding.EncodeToString, base32.StdEncoding.EncodeToString,
		}).Draw(rt, "encoding")
		before, after, size := rapid.String().Draw(rt, "before"), rapid.String().Draw(rt, "after"), rapid.IntRange(1, 100).Draw(rt, "piece")
		for session, want := range map[string]bool{"s-1": true, "s-2": false} {
			scan, found := newRig(t, armed(api.ActionPause)).Scanner("a test"), false
			for piece := range slices.Chunk([]byte(encode([]byte(before+Canary(session)+after))), size) {
				found = found || scan(epoch, piece)
			}
			if found != want {
				rt.Fatalf("the canary of %s in what s-1 sent: found is %v", session, found)
			}
		}
	})
}

func TestTheCanaryIsFoundAcrossTheLabelsOfAName(t *testing.T) {
	r, digits := newRig(t, armed(api.ActionPause)), strings.ToUpper(hex.EncodeToString([]byte(Canary("s-1"))))
	r.LookedUp(epoch, digits[:40]+"."+digits[40:]+".evil.test.")
	r.want("stop", "pause canary")
}

func TestAStopHoldsUntilTheServersTakeItAndIsRearmedByAResume(t *testing.T) {
	settings, taken := armed(api.ActionPause), map[string]uint32{api.TripwireAddressProbe: 1}
	r := newRig(t, settings)
	r.Denied(epoch, 49)
	r.ProbedMetadata(epoch, "192.0.2.77")
	r.want("stop", "pause address_probe")
	r.Follow(nil, map[string]uint32{api.TripwireCanary: 1}, false)
	if !r.Holds(map[string]uint32{api.TripwireCanary: 1}) || r.Holds(taken) {
		t.Fatal("only the servers' count of this tripwire must end the hold")
	}
	if next := newRig(t, settings, r.Pending()...); !next.Holds(nil) || len(next.reporter.stops) != 1 {
		t.Fatal("the next process must hold the session, and report it")
	}

	r.Follow(settings, taken, false)
	r.ProbedMetadata(epoch, "192.0.2.77") // It was in flight.
	r.want()
	r.Follow(settings, taken, true)
	r.Denied(epoch, 49) // The other counts begin anew too.
	r.ProbedMetadata(epoch, "192.0.2.77")
	r.want("stop", "pause address_probe")
	if !r.Holds(taken) {
		t.Fatal("the first stop's count must not end the second")
	}
}

func TestNoOtherConnectionSendsWhileAStopIsMade(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stopped := make(chan struct{})
		w := NewReporter(nil, zerolog.Nop()).Watch(Subject{Session: "s-1"}, nil, func() { <-stopped })
		w.Follow(armed(api.ActionPause), nil, true)
		go w.ProbedMetadata(epoch, "192.0.2.77")
		synctest.Wait()
		sent := make(chan struct{}, 1)
		go func() {
			w.Sent(epoch, 1)
			sent <- struct{}{}
		}()
		if synctest.Wait(); len(sent) > 0 {
			t.Error("bytes were let out between the trip and its stop")
		}
		close(stopped)
		<-sent
	})
}

func TestAPoolThatSaysNothingLogsNowAndThenUntilItSaysMore(t *testing.T) {
	r := newRig(t, nil)
	for second := range 90 {
		r.Denied(epoch.Add(time.Duration(second)*time.Second), 100)
	}
	r.want("log denial_burst", "log denial_burst")
	if r.Holds(nil) || r.Scanner("a test") != nil {
		t.Fatal("it must stop nothing, and look for no canary")
	}
	r.Follow(armed(api.ActionPause), nil, true)
	r.Denied(epoch.Add(90*time.Second), 100)
	r.want("stop", "pause denial_burst")
}

func TestAGuestCannotWriteALineOfItsOwn(t *testing.T) {
	r := newRig(t, nil)
	r.LookedUp(epoch, strings.Repeat("x", 600)+".\x1b[2J\n."+strings.Repeat("y", 600))
	if e := r.events[0]; strings.ContainsAny(e.GetReason(), "\x1b\n") || len(e.GetReason()) > MaxReasonBytes ||
		e.GetKind() != audit.KindTripwire || e.GetOutcome() != audit.Denied || e.GetSession() != "s-1" {
		t.Errorf("got %v", e)
	}
}

type serversFunc func([]*wire.TripReport) error

func (f serversFunc) Report(_ context.Context, request *wire.ReportRequest) (*wire.ReportResponse, error) {
	return nil, f(request.GetTrips())
}

func TestAnOutageLosesNoStopAndStopsGoFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reporter := NewReporter(nil, zerolog.Nop())
		for _, action := range []string{api.ActionLog, api.ActionPause} {
			for i := range 2 * maxLogged {
				w := reporter.Watch(Subject{Session: fmt.Sprint(action, i)}, nil, func() {})
				w.Follow(armed(action), nil, true)
				w.Denied(epoch, 100)
				w.Follow(armed(action), nil, false)
			}
		}
		var stopped []bool
		back := time.Now().Add(time.Minute)
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		err := reporter.Run(ctx, serversFunc(func(reports []*wire.TripReport) error {
			if time.Now().Before(back) || len(reports) > MaxPerReport {
				return errors.New("no leader")
			}
			for _, report := range reports {
				stopped = append(stopped, report.GetStopped())
			}
			return nil
		}))
		if want := append(slices.Repeat([]bool{true}, 2*maxLogged), make([]bool, maxLogged)...); err != nil || !slices.Equal(stopped, want) {
			t.Errorf("the servers got %d trips, and %d stops first (%v)", len(stopped), slices.Index(stopped, false), err)
		}
	})
}
