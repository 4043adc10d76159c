package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
)

func TestANodeRenewsItsCertificateOrSaysHowToJoinAnew(t *testing.T) {
	t.Parallel()
	const (
		name     = "node-1"
		lifetime = 10 * time.Second
	)
	f := startFleetOn(t, runc(t))
	agentSaid := func(text string) int { return strings.Count(f.read(filepath.Join(f.dir, name+".log")), text) }
	// These are the steps of docs/nodes.md, once the node is revoked.
	joinAnew := func() {
		f.ok("node", "remove", name, "--yes")
		f.ok("node", "wipe", "--all", "--yes", "--data-dir", filepath.Join(f.dir, name))
		check(t, os.WriteFile(filepath.Join(f.dir, name+".token"), []byte(f.ok("node", "token", "--partition", "internal:shared")), 0o600))
		f.restart(name)
		f.until("the node is ready", func() bool { return strings.Contains(f.ok("node", "list", "--state", api.NodeReady), name) })
	}
	f.kill("server-1")
	f.commands["server-1"] = append(f.commands["server-1"], "--node-certificate-lifetime", lifetime.String())
	f.restart("server-1")
	f.ok("node", "revoke", name, "--yes")
	f.awaitDeath(name)
	joinAnew()

	id := f.detach("demo/default", "sleep 1000")
	f.await(id, api.SessionRunning)
	f.until("the certificate has been renewed twice", func() bool { return agentSaid("renewed the node's certificate") >= 2 })
	f.kill(name)
	f.restart(name)
	// By now the first certificate has run out, or is about to.
	f.until("the agent has renewed what it stored", func() bool { return agentSaid("renewed the node's certificate") >= 3 })
	equal(t, "the answer", f.exec(id, "echo here"), "here\n")

	f.kill(name)
	<-time.After(lifetime + time.Second)
	f.restart(name)
	f.awaitDeath(name)
	equal(t, "the agent says what to do", agentSaid("cannot be renewed any more"), 1)
	f.start("", "node", "revoke", name, "--yes", "--no-wait").exits(1)
	joinAnew()
}
