package e2e

import (
	"testing"

	"github.com/bulkhead-fleet/bulkhead/api"
)

func TestTheAgentMayDieWhileItParksWakesOrClaims(t *testing.T) {
	onlyInLongRuns(t)
	f := startFleetOn(t, runc(t))
	dieAt := func(f *fleet, step string, cause func()) {
		f.kill("node-1")
		f.restart("node-1", "BULKHEAD_CRASH_AT="+step)
		cause()
		f.awaitDeath("node-1")
		f.restart("node-1")
	}
	f.applyBusybox("dense", "memory: 128MiB, park_after: 1s")
	id := f.await(f.detach("demo/dense", rememberer), api.SessionParked).GetId()
	remembered := f.firstWord(id)
	for _, step := range []string{"wake: moved", "wake: thawed", "park: frozen", "park: recorded", "park: moved"} {
		f.run(step, func(t *testing.T, f *fleet) {
			dieAt(f, step, func() { f.start("", "session", "wake", id) })
			remembered += " on"
			equal(t, "what it remembers", f.tell(id, "on"), remembered)
			f.wantKeptFrozen(f.await(id, api.SessionParked))
			equal(t, "free cores", f.node("node-1").GetFreeCores(), 2)
		})
	}
	f.ok("session", "stop", id, "--grace", "0s")

	f.run("warm: booted", func(_ *testing.T, f *fleet) {
		dieAt(f, "warm: booted", func() { f.applyBusybox("dense", "memory: 128MiB, warm: 1") })
		f.wantKeptFrozen(f.awaitWarm("demo/dense"))
	})
	for _, step := range []string{"claim: admitted", "create: recorded"} {
		f.run(step, func(t *testing.T, f *fleet) {
			swept := f.awaitWarm("demo/dense")
			dieAt(f, step, func() {
				f.awaitWarm("demo/dense", swept)
				id = f.detach("demo/dense", "echo once")
			})
			equal(t, "a warm start", f.await(id, api.SessionExited).GetWarmStart(), true)
			equal(t, "its output", f.ok("session", "logs", id), "once\n")
		})
	}
	f.applyBusybox("dense", "memory: 128MiB")
	f.until("the node has no warm VM", func() bool { return f.node("node-1").GetWarmVms() == 0 })
	f.wantNoVMs("node-1")
}
