package e2e

import (
	"maps"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/hosttest"
)

// twoTenants fills both cores with counters.
func (f *fleet) twoTenants() (acme, globex *pb.Session) {
	f.t.Helper()
	first, second := f.detach("acme/support", counter), f.detach("globex/research", counter)
	acme, globex = f.await(first, api.SessionRunning), f.await(second, api.SessionRunning)
	f.wantApart(acme, globex)
	return acme, globex
}

func TestPauseResumeAndRevoke(t *testing.T) {
	t.Parallel()
	f := startFleet(t)
	acme, globex := f.twoTenants()

	for _, scope := range [][]string{{"session", acme.GetId()}, {"pool", "acme/support"}, {"tenant", "acme"}, {"node", "node-1"}, {"fleet"}} {
		f.run("pausing the "+scope[0]+" freezes what it covers, and no more", func(t *testing.T, f *fleet) {
			receipt := f.stopScope(scope[0], "pause", scope[1:]...)
			equal(t, "who confirmed", receipt.GetParties()[0].GetName(), "node-1")
			f.wantFrozen(acme)
			equal(t, "state", f.session(acme.GetId()).GetState(), api.SessionPaused)
			if scope[0] == "node" || scope[0] == "fleet" {
				f.wantFrozen(globex)
			} else {
				f.wantRunning(globex)
			}
			f.stopScope(scope[0], "resume", scope[1:]...)
			f.wantRunning(acme, globex)
		})
	}

	f.run("a gradual resume thaws what nothing else holds, and a dry run nothing", func(t *testing.T, f *fleet) {
		f.stopScope("tenant", "pause", "globex")
		f.stopScope("fleet", "pause")
		equal(t, "sessions that would run", decode(f, f.ok("fleet", "resume", "--dry-run", "--json"), &pb.Receipt{}).GetFreed(), 1)
		f.wantFrozen(acme, globex)
		equal(t, "the hold that it leaves", f.stopScope("fleet", "resume", "--rate", "1").GetHold().GetKind(), api.HoldRamp)
		f.awaitCounting(acme.GetId())
		f.wantFrozen(globex)
		f.stopScope("tenant", "resume", "globex")
		f.awaitCounting(globex.GetId())
	})

	f.run("holds stack, and a held session gets nothing", func(t *testing.T, f *fleet) {
		follower := f.start("", "session", "logs", "-f", acme.GetId())
		sleeper := f.start("", "session", "exec", acme.GetId(), "--", "sh", "-c", "echo waiting >&2; until [ -e /tmp/go ]; do sleep 0.2; done; echo done")
		sleeper.awaitSaying("waiting")
		f.stopScope("pool", "pause", "acme/support", "--reason", "looking into it")
		f.stopScope("tenant", "pause", "acme")
		paused := time.Now()
		follower.awaitSaying("paused")
		sleeper.awaitSaying("paused")
		f.refused("is held", "run", "-d", "--pool", "acme/support", "--", "true")
		f.refused("is held", "session", "exec", acme.GetId(), "--", "true")
		f.refused("is held", "identity", "jwt", acme.GetId(), "--dest", "tickets")

		remaining := f.stopScope("tenant", "resume", "acme").GetRemaining()
		equal(t, "what still holds", remaining[0].GetReason(), "looking into it")
		f.wantFrozen(acme)
		f.until("the pause is long enough to show in a clock", func() bool { return time.Since(paused) > 4*time.Second })
		f.stopScope("pool", "resume", "acme/support")

		before := time.Now().Unix()
		now, err := strconv.ParseInt(strings.TrimSpace(f.exec(acme.GetId(), "date +%s; touch /tmp/go")), 10, 64)
		check(t, err)
		if now < before-2 || now > time.Now().Unix() {
			t.Errorf("the guest's clock says %d, and the host's %d", now, before)
		}
		equal(t, "the exec that spanned the pause", sleeper.exits(0).stdout.String(), "done\n")
		f.awaitCounting(acme.GetId())
		check(t, follower.cmd.Process.Signal(syscall.SIGKILL))
		follower.exits(-1)
	})

	waiting := f.detach("globex/research", counter)
	f.awaitObstacle(waiting, "cores")

	f.run("revoking a paused pool leaves nothing of it, and does not let it run", func(t *testing.T, f *fleet) {
		f.stopScope("pool", "pause", "acme/support")
		f.wantFrozen(acme)
		vm, vmm, counted := f.vmOf(acme), f.vmm(acme), f.count(acme.GetId())
		kinds := slices.Sorted(maps.Keys(f.traces("node-1", vm)))
		equal(t, "what a VM has", strings.Join(kinds, " "), "cgroup disk namespace process socket")
		f.refused("have not ended", "pool", "delete", "acme/support", "--yes")

		f.stopScope("pool", "revoke", "acme/support")
		if left := f.traces("node-1", vm); len(left) > 0 || alive(vmm) {
			t.Errorf("the revoke is confirmed, and the host still has %v", left)
		}
		equal(t, "state", f.session(acme.GetId()).GetState(), api.SessionRevoked)
		equal(t, "count", f.count(acme.GetId()), counted)
		f.refused("is held", "run", "-d", "--pool", "acme/support", "--", "true")
		f.stopScope("pool", "resume", "acme/support")
		f.refused("revoked", "identity", "jwt", acme.GetId(), "--dest", "tickets")
		f.ok("pool", "delete", "acme/support", "--yes")
	})

	f.run("a pause during a boot is confirmed, and the session starts after the resume", func(_ *testing.T, f *fleet) {
		f.until("the waiting session boots", func() bool { return len(f.traces("node-1", "vm-")["process"]) == 2 })
		f.stopScope("session", "pause", waiting)
		f.stopScope("session", "resume", waiting)
		f.wantApart(f.await(waiting, api.SessionRunning), globex)
		f.awaitCounting(waiting)
	})

	f.run("stopping a paused session waits for no grace", func(_ *testing.T, f *fleet) {
		f.stopScope("session", "pause", waiting)
		f.ok("session", "stop", waiting, "--grace", "10m")
		f.await(waiting, api.SessionExited)
	})

	f.run("a revoked node destroys its VMs and ends", func(t *testing.T, f *fleet) {
		f.stopScope("node", "revoke", "node-1")
		equal(t, "state", f.session(globex.GetId()).GetState(), api.SessionRevoked)
		f.wantNoVMs("node-1")
		f.awaitDeath("node-1")
		f.refused("nothing undoes", "node", "resume", "node-1")
		f.ok("node", "remove", "node-1", "--yes")
	})
}

func TestAStopHoldsWithoutTheNodeAgent(t *testing.T) {
	f := startFleet(t, "--lease", "4s")
	acme, globex := f.twoTenants()

	f.signal("node-1", syscall.SIGSTOP)
	receipt := decode(f, f.start("", "pool", "pause", "acme/support", "--json").exits(1).says("node-1").stdout.String(), &pb.Receipt{})
	equal(t, "confirmed", receipt.GetParties()[0].GetConfirmed(), false)
	equal(t, "time to the deadline", receipt.GetDeadline().AsTime().Sub(receipt.GetAcknowledgedAt().AsTime()), 6*time.Second)
	// The command has waited for the deadline.
	f.wantFrozen(acme, globex)

	used := hosttest.CPUTime(f.vmm(acme))
	f.signal("node-1", syscall.SIGCONT)
	f.awaitCounting(globex.GetId())
	equal(t, "CPU time of the held VM after its node came back", hosttest.CPUTime(f.vmm(acme)), used)
	f.until("the receipt is confirmed", func() bool {
		return decode(f, f.ok("receipt", "show", receipt.GetId(), "--json"), &pb.Receipt{}).GetConfirmed()
	})

	f.run("a node without its watchdog takes no work and runs none", func(t *testing.T, f *fleet) {
		f.kill("watchdog-1")
		f.awaitNode("node-1", api.NodeUnfit)
		equal(t, "the problem names the watchdog", strings.Contains(f.node("node-1").GetProblem(), "watchdog"), true)
		f.until("the lease has ended", func() bool { return !f.gainsCPU(globex) })
		f.restart("watchdog-1")
		f.awaitCounting(globex.GetId())
	})

	f.run("a node that missed a revoke and the resume after it still destroys the VM", func(_ *testing.T, f *fleet) {
		f.kill("node-1")
		f.start("", "pool", "revoke", "acme/support", "--yes", "--no-wait").exits(1)
		f.start("", "pool", "resume", "acme/support", "--no-wait").exits(1)
		f.restart("node-1")
		f.await(acme.GetId(), api.SessionRevoked)
		f.awaitCounting(globex.GetId())
	})
}

func TestTimeSpentPausedDoesNotCountAsLifetime(t *testing.T) {
	const ttl = 10 * time.Second
	f := startFleetOn(t, anyRuntime(t))
	f.ok("apply", "-f", f.write("brief.yaml", "tenants: [{name: demo}]\npools: [{name: brief, tenant: demo, sensitivity: internal, image: 'builtin:busybox', memory: 128MiB, ttl: "+ttl.String()+"}]"))
	held := f.detach("demo/brief", counter)
	f.await(held, api.SessionRunning)
	f.stopScope("session", "pause", held)

	// A twin that starts later and runs out its whole lifetime shows that enough time has passed.
	f.start("", "run", "--pool", "demo/brief", "--", "sleep", "infinity").exits(125).says("ttl of 10s")
	equal(t, "state", f.session(held).GetState(), api.SessionPaused)
	f.stopScope("session", "resume", held)
	equal(t, "reason", f.await(held, api.SessionFailed).GetReason(), "it reached its pool's ttl of 10s")
	f.wantNoVMs("node-1")
}
