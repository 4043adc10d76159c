package tripwire

import (
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/trip"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/egress"
	"github.com/bulkhead-fleet/bulkhead/nodeagent/internal/reconcile"
)

var (
	decoyMetadata = netip.MustParsePrefix("192.0.2.77/32")
	probe         = egress.Refusal{Rule: egress.RuleAddress, Address: decoyMetadata.Addr(), Port: 80}
)

// assigned is a session of which the servers have taken this many stops for probes.
func assigned(taken uint32) *wire.Assignment {
	return &wire.Assignment{Session: "s-1", Trips: map[string]uint32{api.TripwireAddressProbe: taken}, Tripwires: &pb.Tripwires{
		AddressProbe: &pb.AddressProbeTripwire{Action: api.ActionPause},
		DenialBurst:  &pb.DenialBurstTripwire{Action: api.ActionPause, Denials: 2},
		Canary:       &pb.CanaryTripwire{Variable: "KEY"},
	}}
}

// agent is one process's view of a session.
type agent struct {
	*session
	run   *wire.Run
	stops int
}

func newService() *Service {
	return &Service{Reporter: trip.NewReporter(nil, zerolog.Nop()), AlsoMetadata: []netip.Prefix{decoyMetadata}}
}

func bind(t *testing.T, dir string, adopted bool, taken uint32) *agent {
	t.Helper()
	a := &agent{run: &wire.Run{Assignment: assigned(taken), Env: []string{"OWN=1"}}}
	follower, err := newService().Bind(reconcile.Bound{Run: a.run, Adopted: adopted, Dir: dir, Converge: func() { a.stops++ }})
	if err != nil {
		t.Fatal(err)
	}
	a.session = follower.(*session)
	return a
}

func TestTheNextAgentHoldsAStopOnlyUntilTheServersHaveIt(t *testing.T) {
	dir := t.TempDir()
	bind(t, dir, false, 0).Refused(probe)
	if next := bind(t, dir, true, 0); !next.Holds(assigned(0)) || next.Holds(assigned(1)) {
		t.Fatal("the next agent must hold the session until the servers' count has risen")
	}

	// It was resumed, and runs on under an agent that has yet to get a lease.
	next := bind(t, dir, true, 1)
	if next.Holds(assigned(1)) {
		t.Fatal("a stop that the servers have taken still holds")
	}
	if next.Refused(probe); next.stops != 1 || !next.Holds(assigned(1)) {
		t.Fatal("the old stop has left the tripwire disarmed")
	}
}

func TestAStopThatCannotBeRecordedIsMadeAnyway(t *testing.T) {
	a := bind(t, filepath.Join(t.TempDir(), "missing"), false, 0)
	if a.Refused(probe); a.stops != 1 || !a.Holds(assigned(0)) {
		t.Errorf("the session was stopped %d times", a.stops)
	}
}

func TestARecordThatCannotBeReadEndsTheSession(t *testing.T) {
	dir := t.TempDir()
	if err := os.WriteFile(pendingFileIn(dir).path, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := newService().Bind(reconcile.Bound{Run: &wire.Run{Assignment: assigned(0)}, Adopted: true, Dir: dir}); err == nil {
		t.Error("the session would be thawed with its stops unknown")
	}
}

func TestOnlyWhatTheGateForbidsIsADenial(t *testing.T) {
	a := bind(t, t.TempDir(), false, 0)
	for range 2 {
		for _, rule := range []string{egress.RuleClosed, egress.RuleLimit, egress.RuleIdentity, egress.RuleNoGateway, egress.RuleNode} {
			a.Refused(egress.Refusal{Rule: rule})
		}
		a.Refused(egress.Refusal{Rule: egress.RuleHost, Destination: "api"}) // Its gateway has counted this.
	}
	if a.Refused(egress.Refusal{Rule: egress.RulePort, Host: "api.test"}); a.stops != 0 {
		t.Fatal("it was stopped after one denial")
	}
	if a.Refused(egress.Refusal{Dropped: 1}); a.stops != 1 {
		t.Fatal("a packet that was not read did not count")
	}
}

func TestTheCanaryIsPlantedOnce(t *testing.T) {
	for adopted, want := range map[bool][]string{false: {"KEY=" + trip.Canary("s-1"), "OWN=1"}, true: {"OWN=1"}} {
		if got := bind(t, t.TempDir(), adopted, 0).run.GetEnv(); !slices.Equal(got, want) {
			t.Errorf("adopted %t: the environment is %q, want %q", adopted, got, want)
		}
	}
}
