package e2e

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/hosttest"
)

func (f *fleet) locally(args ...string) []string {
	return slices.Concat([]string{"node", "local"}, args, []string{"--data-dir", filepath.Join(f.dir, "node-1")})
}

// pauseLocally returns the sessions that the command says it froze.
func (f *fleet) pauseLocally(args ...string) (frozen string) {
	f.t.Helper()
	var pause struct {
		Durable bool
		Frozen  []struct{ Session string }
	}
	check(f.t, json.Unmarshal([]byte(f.ok(f.locally(append([]string{"pause", "--json"}, args...)...)...)), &pause))
	equal(f.t, "durable", pause.Durable, true)
	for _, vm := range pause.Frozen {
		frozen += " " + vm.Session
	}
	return strings.TrimSpace(frozen)
}

func TestALocalHold(t *testing.T) {
	f := startFleetOn(t, runc(t), "--lease", "4s")
	acme, globex := f.twoTenants()

	f.run("is refused when it is unclear, or not root's", func(t *testing.T, f *fleet) {
		f.start("", f.locally("pause", "--tenant", "acme", "--pool", "acme/support")...).exits(2).says("one scope")
		f.refused("TENANT/POOL", f.locally("pause", "--pool", "support")...)
		f.start("", f.locally("resume", "--tenant", "")...).exits(2).says("is empty")
		f.refused("cannot find a node", "node", "local", "pause", "--data-dir", f.dir)

		// Another user cannot reach the binary by its path.
		binary, err := os.Open(f.binary)
		check(t, err)
		defer binary.Close()
		nobody := exec.Command("/proc/self/fd/3", f.locally("pause")...)
		nobody.ExtraFiles, nobody.Dir = []*os.File{binary}, "/"
		nobody.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
		if output, err := nobody.CombinedOutput(); err == nil || !strings.Contains(string(output), "only root") {
			t.Errorf("another user got %q (%v)", output, err)
		}
		equal(t, "holds", strings.Join(strings.Fields(f.ok(f.locally("list", "--json")...)), ""), `{"holds":[]}`)
	})

	f.run("freezes a pool behind a stopped agent, and outlasts all but its own resume", func(t *testing.T, f *fleet) {
		follower := f.start("", "session", "logs", "-f", acme.GetId())
		f.until("the follower is attached", func() bool { return follower.stdout.String() != "" })
		f.signal("node-1", syscall.SIGSTOP)
		equal(t, "frozen", f.pauseLocally("--pool", "acme/support", "--reason", "no quorum"), acme.GetId())
		used := hosttest.CPUTime(f.vmm(acme))
		f.signal("node-1", syscall.SIGCONT)
		follower.awaitSaying("paused")
		f.refused("is held on its node", "session", "exec", acme.GetId(), "--", "true")
		f.until("the servers list the hold", func() bool {
			holds := decode(f, f.ok("hold", "list", "--json"), &pb.ListHoldsResponse{}).GetHolds()
			return len(holds) == 1 && holds[0].GetKind() == api.HoldLocal && holds[0].GetReason() == "no quorum"
		})

		f.stopScope("pool", "pause", "acme/support")
		f.stopScope("pool", "resume", "acme/support")
		f.awaitCounting(globex.GetId())
		equal(t, "the follower was told of a resume", strings.Contains(follower.stderr.String(), "resumed"), false)
		f.kill("watchdog-1")
		f.kill("node-1")
		f.restart("watchdog-1")
		f.restart("node-1")
		f.stopScope("tenant", "pause", "globex")
		f.stopScope("tenant", "resume", "globex")
		f.wantRunning(globex)
		equal(t, "a resume of the whole host says what is left", strings.Contains(f.ok(f.locally("resume")...), "no quorum"), true)
		equal(t, "CPU time of the held VM", hosttest.CPUTime(f.vmm(acme)), used)

		follower.awaitSaying("paused")
		f.ok(f.locally("resume", "--pool", "acme/support")...)
		f.awaitCounting(acme.GetId())
		follower.awaitSaying("resumed")
		check(t, follower.cmd.Process.Kill())
		follower.exits(-1)
	})

	f.run("freezes the host with no agent and no server, and then turns work away", func(t *testing.T, f *fleet) {
		f.kill("node-1")
		f.signal("server-1", syscall.SIGSTOP)
		equal(t, "frozen", f.pauseLocally(), acme.GetId()+" "+globex.GetId())
		used := hosttest.CPUTime(f.vmm(acme)) + hosttest.CPUTime(f.vmm(globex))
		f.signal("server-1", syscall.SIGCONT)
		f.restart("node-1")
		f.until("the node says why it is unfit", func() bool { return strings.Contains(f.node("node-1").GetProblem(), "local hold") })
		f.stopScope("fleet", "resume")
		equal(t, "CPU time of the held VMs", hosttest.CPUTime(f.vmm(acme))+hosttest.CPUTime(f.vmm(globex)), used)
		f.ok(f.locally("resume")...)
		f.awaitNode("node-1", api.NodeReady)
		f.wantRunning(acme, globex)
	})

	f.run("holds when the disk is full", func(t *testing.T, f *fleet) {
		// Only the command sees the full disk, which hides the records too: it freezes both, and the agent thaws one.
		const onFullDisk = `mount -t tmpfs -o size=4k tmpfs "$0" && echo full >"$0/enrolment" && exec "$@"`
		args := append([]string{"--mount", "sh", "-c", onFullDisk, filepath.Join(f.dir, "node-1"), f.binary}, f.locally("pause", "--session", acme.GetId())...)
		output, err := exec.Command(testkit.NeedCommand(t, "unshare"), args...).CombinedOutput()
		if err != nil || !strings.Contains(string(output), "a reboot would lose it") || !strings.Contains(string(output), "no space left") {
			t.Fatalf("got %q (%v)", output, err)
		}
		used := hosttest.CPUTime(f.vmm(acme))
		f.awaitCounting(globex.GetId())
		equal(t, "the list says so", strings.Contains(f.ok(f.locally("list")...), "until a reboot"), true)
		equal(t, "frozen by the repeat", f.pauseLocally("--session", acme.GetId()), acme.GetId())
		equal(t, "CPU time of the held VM", hosttest.CPUTime(f.vmm(acme)), used)
	})
}

func TestAPoolKeepsRunningWithoutItsAgent(t *testing.T) {
	f := startFleetOn(t, runc(t), "--lease", "4s")
	acme, globex := f.twoTenants()
	example := f.read(testkit.RepoPath(t, "examples", "fleet.yaml"))
	diff := f.ok("apply", "-f", f.write("fleet.yaml", strings.Replace(example, "    ttl: 30m\n", "    ttl: 30m\n    on_disconnect: keep_running\n", 1)))
	equal(t, "the diff shows the change", strings.Contains(diff, "on_disconnect"), true)

	// A node turns ready only after a renewal that it has passed on to the watchdog.
	f.kill("node-1")
	f.awaitNode("node-1", api.NodeUnreachable)
	f.restart("node-1")
	f.awaitNode("node-1", api.NodeReady)
	f.wantRunning(acme, globex)

	f.kill("node-1")
	f.until("the lease has ended", func() bool { return !f.gainsCPU(globex) })
	f.wantRunning(acme)
	f.pauseLocally("--tenant", "acme")
	f.wantFrozen(acme)
}
