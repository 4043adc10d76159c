package fleetfile

import (
	"strings"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/fleet"
)

// The tests name its lines by number.
const wired = `tenants: [{name: acme}]
pools:
  - name: support
    tenant: acme
    sensitivity: internal
    image: builtin:busybox
    env: {LANG: C}
    tripwires:
      dns_tunnel: {action: Pause}
      outbound_volume: {action: log, bytes: 64MiB, within: 5m}
      canary: {action: log}
      pause_pool_after: 3
`

func TestTripwiresGetTheirDefaultsAndLoadBack(t *testing.T) {
	f := parsed(t, wired)
	all := f.Pools[0].Tripwires
	assertEqual(t, uint64(512), all.DnsTunnel.Bytes)
	assertEqual(t, "DEPLOY_TOKEN", all.Canary.Variable)
	assertEqual(t, time.Hour, all.PausePoolWithin.AsDuration())
	assertEqual(t, fleet.Tripwire{Action: api.ActionPause, Threshold: 512, Within: time.Minute}, fleet.TripwireOf(all, api.TripwireDNSTunnel))
	assertEqual(t, fleet.Tripwire{Action: api.ActionLog, Threshold: 64 << 20, Within: 5 * time.Minute}, fleet.TripwireOf(all, api.TripwireOutboundVolume))
	assertEqual(t, false, fleet.TripwireOf(all, api.TripwireDenialBurst).Stops())
	assertJSONLoadsBack(t, f)

	changed := fleet.Diff(f, parsed(t, strings.Replace(wired, "Pause", "revoke", 1)))[0].Fields
	assertEqual(t, 1, len(changed))
	assertEqual(t, "tripwires.dns_tunnel.action", changed[0].Field)
}

func TestTripwireMistakesHaveTheirLine(t *testing.T) {
	const at = "pool acme/support: tripwires: "
	for _, mistake := range [][3]string{
		{"canary: {action: log}", "canary: {action: puase}", "f:11: " + at + `canary: action: "puase" is not known; did you mean "pause"?`},
		{"canary: {action: log}", "canary: {}", "f:11: " + at + "canary: action: is missing; write log, pause or revoke"},
		{"canary: {action: log}", "canary:", "f:11: canary: has no value"},
		{"canary: {action: log}", "canary: {action: log, variable: LANG}", "f:11: " + at + "canary: variable: the pool's env sets LANG too"},
		{"canary: {action: log}", "canary: {action: log, variable: a=b}", "f:11: " + at + `canary: variable: "a=b" is not a variable name`},
		{"dns_tunnel", "dns_tunel", `f:9: unknown key "dns_tunel" in a pool's tripwires; did you mean "dns_tunnel"?`},
		{"bytes", "byte", `f:10: unknown key "byte" in a tripwire; did you mean "bytes"?`},
		{"5m", "48h", "f:10: " + at + "outbound_volume: within: 48h is out of range"},
		{"after: 3", "after: 5000", "f:12: " + at + "pause_pool_after: 5000 is out of range"},
		{"Pause", "log", "f:12: " + at + "pause_pool_after: counts the sessions that tripwires stop"},
		{"after: 3", "within: 1h", "f:12: " + at + "pause_pool_within: has no effect without pause_pool_after"},
	} {
		_, err := Parse("f", strings.NewReader(strings.Replace(wired, mistake[0], mistake[1], 1)))
		if err == nil || !strings.HasPrefix(err.Error(), mistake[2]) || strings.Contains(err.Error(), "\n") {
			t.Errorf("got %v\nwant only %s", err, mistake[2])
		}
	}
}
