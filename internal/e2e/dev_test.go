package e2e

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func TestPartitionsAndGroups(t *testing.T) {
	t.Parallel()
	f := startFleet(t, "--partition", "internal:claimable", "--partition", "restricted:globex")

	f.run("each session runs in its own partition, and related ones share a core", func(t *testing.T, f *fleet) {
		payroll, first := f.detach("globex/payroll", "sleep infinity"), f.detach("acme/support", "sleep infinity", "--group", "team")
		restricted, related := f.await(payroll, api.SessionRunning), f.await(first, api.SessionRunning)
		equal(t, "the restricted session's node", restricted.GetNode(), "node-2")
		f.wantApart(restricted, related)

		stranger := f.detach("acme/support", "true")
		f.awaitObstacle(stranger, "cores")
		second := f.await(f.detach("acme/support", "sleep infinity", "--group", "team"), api.SessionRunning)
		equal(t, "CPUs of the group's second session", cpusOf(second).String(), cpusOf(related).String())
		equal(t, "the stranger's state", f.session(stranger).GetState(), api.SessionPending)
	})

	f.run("a claim outlasts its sessions", func(t *testing.T, f *fleet) {
		f.stopScope("tenant", "revoke", "acme")
		other := f.detach("globex/research", "true")
		f.awaitObstacle(other, "tenancy")
		equal(t, "claimed by", f.node("node-1").GetClaimedBy(), "acme")
	})

	f.run("run says why it waits, and an interrupt takes it out of the queue", func(t *testing.T, f *fleet) {
		c := f.start("", "run", "--pool", "demo/default", "--label", "job=7", "--", "true")
		c.awaitSaying("another tenant")
		check(t, c.cmd.Process.Signal(os.Interrupt))
		c.exits(130)
		listed := decode(f, f.ok("session", "list", "--label", "job=7", "--json"), &pb.ListSessionsResponse{})
		equal(t, "state", listed.GetSessions()[0].GetState(), api.SessionExited)
		f.refused("there is no pool", "run", "--pool", "demo/nope", "--", "true")
	})

	f.run("a bad file changes nothing", func(t *testing.T, f *fleet) {
		before := f.ok("fleet", "show", "--json")
		file := f.write("bad.yaml", "tenants: [{name: new}]\npools:\n  - name: p\n    tenant: new\n    sensitivity: internal\n    image: builtin:busybox\n    memory: 512\n")
		f.start("", "apply", "-f", file, "--prune").exits(1).says("bad.yaml:7").says("512MiB")
		f.ok("apply", "-f", f.write("same.json", before), "--prune")
		equal(t, "the fleet", f.ok("fleet", "show", "--json"), before)
	})

	f.run("dev refuses what it cannot do", func(_ *testing.T, f *fleet) {
		f.refused("already running", "dev", "--data-dir", f.dir)
		f.refused("pass fewer --partition", "dev", "--data-dir", filepath.Join(f.dir, "other"), "--cpus", f.twoCores().String(),
			"--partition", "public:shared,internal:shared,internal:acme")
		f.refused("--insecure-runtime", "dev", "--data-dir", filepath.Join(f.dir, "other"), "--runtime", "runc")
		f.start("", "dev", "--partition", "restricted:shared").exits(2).says("shared")
	})
}
