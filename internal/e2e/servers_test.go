package e2e

import (
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func (f *fleet) servers() (states map[string]string, leader string) {
	f.t.Helper()
	states = map[string]string{}
	for _, server := range decode(f, f.ok("server", "members", "--json"), &pb.ListServersResponse{}).GetServers() {
		if states[server.GetName()] = server.GetState(); server.GetState() == api.ServerLeader {
			leader = server.GetName()
		}
	}
	return states, leader
}

func TestADevFleetOfThreeServers(t *testing.T) {
	t.Parallel()
	f := startFleetOn(t, runc(t), "--servers", "3")
	id := f.await(f.detach("demo/default", "echo kept >/tmp/note; sleep infinity"), api.SessionRunning).GetId()

	f.run("outlives its leader", func(t *testing.T, f *fleet) {
		equal(t, "it says how many it can lose", strings.Contains(f.ok("server", "members"), "can lose 1 server"), true)
		f.until("server-2 leads", func() bool {
			_ = f.start("", "server", "transfer", "server-2").cmd.Wait() // A busy host can make it lose the election.
			_, leader := f.servers()
			return leader == "server-2"
		})
		f.kill("server-2")
		equal(t, "the session's file", f.exec(id, "cat /tmp/note"), "kept\n")
		states, _ := f.servers()
		equal(t, "the dead server", states["server-2"], api.ServerUnreachable)
		f.refused("no quorum", "server", "remove", "server-3", "--yes")
		f.restart("server-2")
	})

	check(t, f.dev.Process.Kill())
	_ = f.dev.Wait() // It was killed.
	f.refused("pass the same --servers", "dev", "--data-dir", f.dir)
	f.startDev()
	f.await(id, api.SessionRunning)
	f.until("the session answers", func() bool { return f.start("", "session", "exec", id, "--", "true").cmd.Wait() == nil })
	equal(t, "the session's file", f.exec(id, "cat /tmp/note"), "kept\n")
}
