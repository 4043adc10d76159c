package fleet

import (
	"cmp"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

const (
	defaultCanaryVariable  = "DEPLOY_TOKEN"
	defaultPausePoolWithin = time.Hour
	maxPausePoolAfter      = 1000
	minWithin, maxWithin   = time.Second, 24 * time.Hour
)

var tripwireActions = []string{api.ActionLog, api.ActionPause, api.ActionRevoke}

// TripwireNames returns those that one session can trip.
func TripwireNames() []string {
	return []string{api.TripwireDNSTunnel, api.TripwireAddressProbe, api.TripwireDenialBurst, api.TripwireOutboundVolume, api.TripwireCanary}
}

// Tripwire takes its action once Threshold has been counted within a time.
type Tripwire struct {
	Action    string
	Threshold uint64
	Within    time.Duration
}

// Stops reports whether the action is more than to log.
func (t Tripwire) Stops() bool { return t.Action != api.ActionLog }

// TripwireOf returns a pool's setting for the tripwire of that name, with the defaults for what it leaves out.
func TripwireOf(all *pb.Tripwires, name string) Tripwire {
	type counting interface {
		GetAction() string
		GetWithin() *durationpb.Duration
	}
	of := func(set counting, threshold uint64, within time.Duration) Tripwire {
		return Tripwire{cmp.Or(set.GetAction(), api.ActionLog), threshold, cmp.Or(set.GetWithin().AsDuration(), within)}
	}
	switch name {
	case api.TripwireDNSTunnel:
		return of(all.GetDnsTunnel(), cmp.Or(all.GetDnsTunnel().GetBytes(), 512), time.Minute)
	case api.TripwireAddressProbe:
		return of(all.GetAddressProbe(), cmp.Or(uint64(all.GetAddressProbe().GetAddresses()), 5), time.Minute)
	case api.TripwireDenialBurst:
		return of(all.GetDenialBurst(), cmp.Or(uint64(all.GetDenialBurst().GetDenials()), 50), 10*time.Second)
	case api.TripwireOutboundVolume:
		return of(all.GetOutboundVolume(), cmp.Or(all.GetOutboundVolume().GetBytes(), 512<<20), 10*time.Minute)
	case api.TripwireCanary:
		return Tripwire{Action: cmp.Or(all.GetCanary().GetAction(), api.ActionLog)}
	}
	return Tripwire{Action: api.ActionLog}
}

// normalizeTripwires writes the defaults into each tripwire that the pool names, so that a diff shows them.
func normalizeTripwires(at site, p *pb.Pool) {
	all := p.Tripwires
	if proto.Size(all) == 0 {
		p.Tripwires = nil
		return
	}
	checkKnownFields(at, all, all.DnsTunnel, all.AddressProbe, all.DenialBurst, all.OutboundVolume, all.Canary)
	counting := func(name string, action *string, within **durationpb.Duration) (threshold uint64) {
		defaults := TripwireOf(all, name)
		*action = normalizeWord(at.field(name).field("action"), *action, tripwireActions)
		*within = normalizeWithin(at.field(name).field("within"), *within, defaults.Within)
		return defaults.Threshold
	}
	if t := all.DnsTunnel; t != nil {
		t.Bytes = counting(api.TripwireDNSTunnel, &t.Action, &t.Within)
	}
	if t := all.AddressProbe; t != nil {
		t.Addresses = uint32(counting(api.TripwireAddressProbe, &t.Action, &t.Within))
	}
	if t := all.DenialBurst; t != nil {
		t.Denials = uint32(counting(api.TripwireDenialBurst, &t.Action, &t.Within))
	}
	if t := all.OutboundVolume; t != nil {
		t.Bytes = counting(api.TripwireOutboundVolume, &t.Action, &t.Within)
	}
	if all.Canary != nil {
		normalizeCanary(at.field(api.TripwireCanary), all.Canary, p.Env)
	}
	normalizePausePool(at, all)
}

func normalizeCanary(at site, canary *pb.CanaryTripwire, env map[string]string) {
	canary.Action = normalizeWord(at.field("action"), canary.Action, tripwireActions)
	canary.Variable = cmp.Or(canary.Variable, defaultCanaryVariable)
	if _, taken := env[canary.Variable]; at.field("variable").check(validateVariable(canary.Variable, "")) && taken {
		at.field("variable").failf("the pool's env sets %s too; name a variable that nothing in the session uses", canary.Variable)
	}
}

func normalizePausePool(at site, all *pb.Tripwires) {
	after, within := at.field(api.TripwirePool), at.field("pause_pool_within")
	if all.PausePoolAfter == 0 {
		if all.PausePoolWithin != nil {
			within.failf("has no effect without pause_pool_after; add that, or remove this")
		}
		return
	}
	checkCount(after, all.PausePoolAfter, maxPausePoolAfter)
	all.PausePoolWithin = normalizeWithin(within, all.PausePoolWithin, defaultPausePoolWithin)
	if !slices.ContainsFunc(TripwireNames(), func(name string) bool { return TripwireOf(all, name).Stops() }) {
		after.failf("counts the sessions that tripwires stop, and all of this pool's only log; give one the action pause or revoke")
	}
}

func normalizeWithin(at site, within *durationpb.Duration, byDefault time.Duration) *durationpb.Duration {
	if within == nil {
		return durationpb.New(byDefault)
	}
	d := within.AsDuration()
	if d < minWithin || d > maxWithin {
		at.failf("%s is out of range; write a duration from %s to %s", formatDuration(d), formatDuration(minWithin), formatDuration(maxWithin))
	}
	return durationpb.New(d)
}
