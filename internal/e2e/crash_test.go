package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/hosttest"
)

func TestAKilledFleetLosesNothing(t *testing.T) {
	t.Parallel()
	f := startFleet(t)
	acme, globex := f.twoTenants()
	revoked := f.detach("demo/default", "true")
	f.stopScope("session", "revoke", revoked)
	keyed := []string{"run", "-d", "--pool", "globex/research", "--idempotency-key", "once", "--", "echo", "at last"}
	waiting := strings.TrimSpace(f.ok(keyed...))
	f.ok("tenant", "delete", "demo", "--cascade", "--yes")
	f.stopScope("pool", "pause", "acme/support", "--reason", "before the crash")
	f.wantFrozen(acme)
	vmms, used := []int{f.vmm(acme), f.vmm(globex)}, hosttest.CPUTime(f.vmm(acme))
	acknowledged := func() string {
		return f.ok("fleet", "show", "--json") + f.ok("session", "list", "--json") + f.ok("hold", "list", "--json") + f.ok("identity", "bundle")
	}
	before := acknowledged()

	for _, victims := range [][]string{f.daemons(), nil} {
		check(t, f.dev.Process.Kill())
		_ = f.dev.Wait() // It was killed.
		for _, daemon := range victims {
			f.kill(daemon)
		}
		f.refused("never changes its partition", append(f.devArgs, "--partition", "public:shared")...)
		f.wantFrozen(globex)
		f.startDev()

		equal(t, "the fleet, sessions, holds and roots", acknowledged(), before)
		f.awaitCounting(globex.GetId())
		equal(t, "the VMMs are the same", slices.Equal([]int{f.vmm(acme), f.vmm(globex)}, vmms), true)
		equal(t, "CPU time of the held VM", hosttest.CPUTime(vmms[0]), used)
		f.wantApart(acme, globex)
	}

	equal(t, "the session of a repeated key", strings.TrimSpace(f.ok(keyed...)), waiting)
	f.stopScope("pool", "resume", "acme/support")
	f.awaitCounting(acme.GetId())
	f.ok("session", "stop", acme.GetId())
	equal(t, "output of the session that waited", f.ok("session", "logs", "-f", waiting), "at last\n")
}

func TestASessionWhoseRecordIsLostIsNotStartedAgain(t *testing.T) {
	t.Parallel()
	f := startFleetOn(t, runc(t))
	id := f.await(f.detach("acme/support", counter), api.SessionRunning).GetId()
	f.kill("node-1")
	f.ok("node", "wipe", "--data-dir", filepath.Join(f.dir, "node-1"), "--yes")
	f.wantNoVMs("node-1")
	check(t, os.RemoveAll(filepath.Join(f.dir, "node-1", "sessions")))
	f.restart("node-1")
	equal(t, "the reason", strings.Contains(f.await(id, api.SessionFailed).GetReason(), "never started twice"), true)
}

// Each session meets one crash while it is created and one while it is destroyed.
func TestTheAgentMayDieAtAnyStep(t *testing.T) {
	t.Parallel()
	if testkit.Long() || inLab() {
		onEachRuntime(t, dieAtEachStep)
	} else {
		dieAtEachStep(t, startFleetOn(t, runc(t)))
	}
}

func dieAtEachStep(_ *testing.T, f *fleet) {
	pairs := [][2]string{
		{"create: cgroup", "destroy: frozen"},
		{"create: gate", "destroy: recorded"},
		{"create: vmm", "destroy: cgroup"},
		{"create: booted", "destroy: runtime"},
		{"create: recorded", "destroy: gate"},
		{"create: started", "destroy: files"},
	}
	if f.containerd != nil {
		pairs = append(pairs, [2]string{"create: container", "destroy: cgroup"}, [2]string{"create: task", "destroy: runtime"})
	}
	for _, steps := range pairs {
		f.run(steps[0]+", "+steps[1], func(t *testing.T, f *fleet) {
			f.kill("node-1")
			f.restart("node-1", "BULKHEAD_CRASH_AT="+steps[0])
			id := f.detach("acme/support", "echo once; until [ -e /tmp/go ]; do sleep 0.2; done; exit 7")
			f.awaitDeath("node-1")

			f.restart("node-1")
			session := f.await(id, api.SessionRunning)
			// Under runc the guest's own processes come and go between the two looks.
			f.stopScope("session", "pause", id)
			equal(t, "what the host has", fmt.Sprint(f.traces("node-1", "vm-")), fmt.Sprint(f.traces("node-1", f.vmOf(session))))
			f.stopScope("session", "resume", id)
			equal(t, "stray threads", len(f.strayThreads(session)), 0)

			f.kill("node-1")
			f.restart("node-1", "BULKHEAD_CRASH_AT="+steps[1])
			// This ends the session under its own feet, so it may or may not get its answer.
			trigger := f.start("", "session", "exec", id, "--", "touch", "/tmp/go")
			t.Cleanup(func() { _ = trigger.cmd.Wait() })
			f.awaitDeath("node-1")
			equal(t, "free cores before the node confirms", f.node("node-1").GetFreeCores(), 1)

			f.restart("node-1")
			equal(t, "exit code", f.await(id, api.SessionExited).GetExitCode(), 7)
			equal(t, "log", f.ok("session", "logs", id), "once\n")
			equal(t, "free cores", f.node("node-1").GetFreeCores(), 2)
			f.wantNoVMs("node-1")
		})
	}
}
