package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rs/zerolog"

	"github.com/bulkhead-fleet/bulkhead/api"
	"github.com/bulkhead-fleet/bulkhead/nodeagent"
)

func TestAClaimableNodePassesToAnotherTenant(t *testing.T) {
	t.Parallel()
	const (
		name      = "node-1"
		partition = "internal:claimable"
		script    = `trap 'echo terminated; exit 3' TERM; echo ready; while :; do sleep 0.2; done`
		reason    = "stopped at the deadline of an operator's drain of node node-1"
	)
	f := startFleetOn(t, anyRuntime(t), "--partition", partition)
	dataDir := filepath.Join(f.dir, name)
	kept := func(pattern string) int {
		paths, err := filepath.Glob(filepath.Join(dataDir, pattern))
		check(t, err)
		return len(paths)
	}
	awaitReady := func(f *fleet, id string) {
		f.await(id, api.SessionRunning)
		f.until("the command has set its trap", func() bool { return f.ok("session", "logs", id) == "ready\n" })
	}
	joinAnew := func(f *fleet) {
		check(f.t, os.WriteFile(filepath.Join(f.dir, name+".token"), []byte(f.ok("node", "token", "--partition", partition)), 0o600))
		f.restart(name)
	}
	awaitJoined := func(f *fleet) {
		f.until("the node is ready", func() bool { return strings.Contains(f.ok("node", "list", "--state", api.NodeReady), name) })
	}
	agentSaid := func(text string) int { return strings.Count(f.read(filepath.Join(f.dir, name+".log")), text) }

	first := f.detach("acme/support", script)
	awaitReady(f, first)
	equal(t, "the claim", f.node(name).GetClaimedBy(), "acme")
	second := f.detach("globex/research", script)
	f.awaitObstacle(second, "tenancy")

	f.run("a drain waits for a held session, which never runs again", func(t *testing.T, f *fleet) {
		f.refused("bulkhead node drain node-1", "node", "release", name, "--yes")
		f.ok("session", "pause", first)
		thaws := agentSaid(`"thawed"`)
		drain := f.start("", "node", "drain", name, "--deadline", "1s")
		drain.awaitSaying("deadline passed")
		drain.awaitSaying("bulkhead session resume " + first)
		equal(t, "the held session", f.session(first).GetState(), api.SessionPaused)
		f.refused("it still has sessions", "node", "release", name, "--yes")

		f.ok("session", "resume", first)
		drain.exits(0)
		equal(t, "reason", f.await(first, api.SessionExited).GetReason(), reason)
		equal(t, "the log", f.ok("session", "logs", first), "ready\n")
		equal(t, "thaws", agentSaid(`"thawed"`), thaws)
		equal(t, "state", f.node(name).GetState(), api.NodeDrained)
		f.wantNoVMs(name)
	})

	f.run("a release outlasts an absent agent, and crashes", func(t *testing.T, f *fleet) {
		f.kill(name)
		f.refused("has not confirmed its erasure", "node", "release", name, "--yes", "--timeout", "0s")
		equal(t, "images, logs and claims", [3]int{kept("images/*"), kept("logs/*"), kept("sessions/claim")}, [3]int{1, 1, 1})

		f.restart(name, "BULKHEAD_CRASH_AT=erase: images")
		f.awaitDeath(name)
		equal(t, "the claim of a half-erased node", f.node(name).GetClaimedBy(), "acme")

		f.restart(name, "BULKHEAD_CRASH_AT=erase: confirmed")
		equal(t, "it says how to join", strings.Contains(f.ok("node", "release", name, "--yes"), "bulkhead node token --partition "+partition), true)
		f.awaitDeath(name)
		equal(t, "what is left of the tenant", kept("images/*")+kept("logs/*")+kept("vms/*")+kept("sessions/*"), 0)

		f.restart(name)
		f.awaitDeath(name)
		equal(t, "enrolments", kept("enrolment"), 0)
		equal(t, "the agent says how to join", agentSaid("bulkhead node token --partition "+partition), 1)
	})

	f.run("another tenant claims it, and a deadline stops that one's session", func(t *testing.T, f *fleet) {
		joinAnew(f)
		awaitJoined(f)
		awaitReady(f, second)
		equal(t, "the claim", f.node(name).GetClaimedBy(), "globex")

		f.ok("node", "drain", name, "--deadline", "1s")
		stopped := f.session(second)
		equal(t, "reason", stopped.GetReason(), reason)
		equal(t, "the code of its trap", stopped.GetExitCode(), 3)
	})

	f.run("a directory that was not erased cannot join", func(t *testing.T, f *fleet) {
		f.ok("node", "revoke", name, "--yes")
		f.awaitDeath(name)
		f.ok("node", "remove", name)
		check(t, os.Remove(filepath.Join(dataDir, "enrolment")))
		joinAnew(f)
		f.awaitDeath(name)
		equal(t, "the agent says to erase it", agentSaid("bulkhead node wipe --all"), 1)
		equal(t, "logs of the revoked node", kept("logs/*"), 1)

		check(t, nodeagent.Erase(t.Context(), dataDir, zerolog.Nop()))
		f.restart(name)
		awaitJoined(f)
		equal(t, "the claim", f.node(name).GetClaimedBy(), "")
	})

	f.run("a running agent is released at once", func(t *testing.T, f *fleet) {
		f.ok("node", "drain", name)
		f.ok("node", "release", name, "--yes")
		f.awaitDeath(name)
		equal(t, "enrolments", kept("enrolment"), 0)
	})
}
