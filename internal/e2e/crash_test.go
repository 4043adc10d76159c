package e2e

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func TestAKilledFleetLosesNothing(t *testing.T) {
	f := startFleet(t)
	acme, globex := f.twoTenants()
	revoked := f.detach("demo/default", "true")
	f.stopScope("session", "revoke", revoked)
	keyed := []string{"run", "-d", "--pool", "globex/research", "--idempotency-key", "once", "--", "echo", "at last"}
	waiting := strings.TrimSpace(f.ok(keyed...))
	f.ok("tenant", "delete", "demo", "--cascade", "--yes")
	f.stopScope("pool", "pause", "acme/support", "--reason", "before the crash")
	f.wantFrozen(acme)
	vmms, ticks := []int{f.vmm(acme), f.vmm(globex)}, cpuTicks(f.vmm(acme))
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
		equal(t, "CPU time of the held VM", cpuTicks(vmms[0]), ticks)
		f.wantApart(acme, globex)
	}

	equal(t, "the session of a repeated key", strings.TrimSpace(f.ok(keyed...)), waiting)
	f.stopScope("pool", "resume", "acme/support")
	f.awaitCounting(acme.GetId())
	f.ok("session", "stop", acme.GetId())
	equal(t, "output of the session that waited", f.ok("session", "logs", "-f", waiting), "at last\n")
}

func TestNodeFaults(t *testing.T) {
	f := startFleet(t)
	acme, globex := f.twoTenants()

	f.run("a restart of the agent on a full node keeps every session, its cores and its clients", func(t *testing.T, f *fleet) {
		attached := f.start("", "session", "exec", acme.GetId(), "--", "sh", "-c", "echo waiting >&2; until [ -e /tmp/go ]; do sleep 0.2; done; echo done")
		attached.awaitSaying("waiting")
		for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
			f.signal("node-1", signal)
			f.awaitDeath("node-1")
			f.restart("node-1")
			for _, was := range []*pb.Session{acme, globex} {
				f.awaitCounting(was.GetId())
				equal(t, "CPUs", cpusOf(f.session(was.GetId())).String(), cpusOf(was).String())
			}
			f.wantApart(acme, globex)
		}
		f.exec(acme.GetId(), "touch /tmp/go")
		equal(t, "the exec that spanned the restarts", attached.exits(0).stdout.String(), "done\n")
	})

	f.run("a cpuset that is changed from outside is restored", func(t *testing.T, f *fleet) {
		groups := f.traces("node-1", f.vmOf(acme))["cgroup"]
		at := slices.IndexFunc(groups, func(dir string) bool { _, err := os.Stat(filepath.Join(dir, "cpuset.cpus")); return err == nil })
		file := filepath.Join(groups[at], "cpuset.cpus")
		check(t, os.WriteFile(file, []byte(cpusOf(acme).Union(cpusOf(globex)).String()), 0))
		f.until("the node has told of it", func() bool { return strings.Contains(f.read(filepath.Join(f.dir, "node-1.log")), "affinity_repaired") })
		equal(t, "cpuset", strings.TrimSpace(f.read(file)), cpusOf(acme).String())
		f.wantApart(acme, globex)
	})

	f.run("when the VMM dies the session fails, and loses its identity and its cores", func(t *testing.T, f *fleet) {
		f.ok("identity", "jwt", acme.GetId(), "--dest", "tickets")
		vm := f.vmOf(acme)
		check(t, syscall.Kill(f.vmm(acme), syscall.SIGKILL))
		equal(t, "the reason names the VMM", strings.Contains(f.await(acme.GetId(), api.SessionFailed).GetReason(), "VMM"), true)
		f.refused("failed", "identity", "jwt", acme.GetId(), "--dest", "tickets")
		equal(t, "kinds of leftover", len(f.traces("node-1", vm)), 0)
		equal(t, "free cores", f.node("node-1").GetFreeCores(), 1)
	})

	f.run("a session whose VM went with the host is not started again", func(t *testing.T, f *fleet) {
		f.kill("node-1")
		f.ok("node", "wipe", "--data-dir", filepath.Join(f.dir, "node-1"), "--yes")
		check(t, os.RemoveAll(filepath.Join(f.dir, "node-1", "sessions")))
		f.restart("node-1")
		equal(t, "the reason", strings.Contains(f.await(globex.GetId(), api.SessionFailed).GetReason(), "never started twice"), true)
		f.wantNoVMs("node-1")
	})
}

// Each session meets one crash while it is created and one while it is destroyed.
func TestTheAgentMayDieAtAnyStep(t *testing.T) {
	f := startFleet(t)
	for _, steps := range [][2]string{
		{"create: cgroup", "destroy: frozen"},
		{"create: gate", "destroy: recorded"},
		{"create: vmm", "destroy: cgroup"},
		{"create: booted", "destroy: runtime"},
		{"create: recorded", "destroy: gate"},
		{"create: started", "destroy: files"},
	} {
		f.run(steps[0]+", "+steps[1], func(t *testing.T, f *fleet) {
			f.kill("node-1")
			f.restart("node-1", "BULKHEAD_CRASH_AT="+steps[0])
			id := f.detach("acme/support", "echo once; until [ -e /tmp/go ]; do sleep 0.2; done; exit 7")
			f.awaitDeath("node-1")

			f.restart("node-1")
			session := f.await(id, api.SessionRunning)
			equal(t, "VMs", len(f.traces("node-1", "vm-")["disk"]), 1)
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
