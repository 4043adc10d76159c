package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

// recoveryFleet takes the number of nodes that acme may claim.
const recoveryFleet = `
tenants:
  - {name: acme, quota: {claimed_nodes: %d}}
  - {name: rival}
pools:
  - {tenant: acme, name: main, sensitivity: internal, image: "builtin:busybox", memory: 128MiB, overcommit: 4}
  - {tenant: acme, name: secret, sensitivity: restricted, image: "builtin:busybox", memory: 128MiB}
  - {tenant: rival, name: secret, sensitivity: restricted, image: "builtin:busybox", memory: 128MiB}
`

// One fleet lives through each disaster in turn, and one session counts through them all.
func TestDocumentedRecovery(t *testing.T) {
	s := startSite(t, "internal:shared", "restricted:claimable")
	s.ok("apply", "-f", s.write("fleet.yaml", fmt.Sprintf(recoveryFleet, 0)))
	steady := s.await(s.detach("acme/main", counter, "--group", "g"), api.SessionRunning)
	monitor := s.newToken("monitor")

	s.step("all addresses change", func(s *site) {
		s.killServers()
		s.renumber()
		for _, server := range s.servers {
			s.daemon(server, "Move the servers", 1)
		}
		s.follow(s.servers[0], "Move the servers", 2)
		s.awaitQuorumAndNodes()
		s.awaitCounting(steady.GetId())
		s.awaitHolds("")
		s.start("", "pool", "list", "--token-file", monitor).exits(0)
	})

	s.step("two of three are lost, and the third moves", func(s *site) {
		s.stopScope("pool", "pause", "rival/secret")
		survivor := s.leader() // Only the leader is sure to have the last write.
		s.refused("stop it first", "server", "recover", "--data-dir", survivor.dir, "--yes")
		s.killServers()
		s.renumber()
		s.follow(survivor, "Recover from a survivor", 1)
		s.follow(survivor, "Recover from a survivor", 2)

		thaws := s.thaws(steady)
		s.startAgain(survivor)
		s.awaitHolds("operator:rival/secret restore:acme/main restore:acme/secret restore:rival/secret")
		s.refused("suspended", "pool", "list", "--token-file", monitor)
		s.wantHeld(steady, thaws)

		s.follow(survivor, "Confirm what is safe", 3, "TOKENS=monitor")
		s.awaitHolds("operator:rival/secret")
		s.awaitNode("node-2", api.NodeReady)
		s.start("", "pool", "list", "--token-file", monitor).exits(0)
		s.awaitCounting(steady.GetId())
		s.stopScope("pool", "resume", "rival/secret")
	})

	s.step("a backup is restored, and later writes are lost", func(s *site) {
		leaked, waiting := s.newToken("leaked"), s.detach("acme/secret", counter)
		s.follow(s.servers[0], "Back up", 1)
		s.follow(s.servers[0], "Back up", 2)

		laterFleet := s.write("fleet.yaml", fmt.Sprintf(recoveryFleet, 1))
		s.ok("apply", "-f", laterFleet)
		claimant := s.await(waiting, api.SessionRunning)
		late := s.await(s.detach("acme/main", counter, "--group", "g"), api.SessionRunning)
		s.ok("token", "revoke", "leaked")
		s.stopScope("pool", "pause", "acme/main")
		boots := map[*pb.Session]int{}
		for _, session := range []*pb.Session{steady, claimant, late} {
			boots[session] = s.logged(session, "booting") // A lapse of the lease may have made one begin again.
		}
		s.killServers()
		s.renumber()
		first := s.servers[0]
		check(s.t, os.RemoveAll(first.dir))
		s.follow(first, "Restore a backup", 1)

		thaws := s.thaws(steady)
		s.startAgain(first)
		s.wantHeld(steady, thaws)
		s.refused("suspended", "pool", "list", "--token-file", leaked)
		equal(s.t, "the session that was pending", s.session(waiting).GetState(), api.SessionLost)
		s.refused("no session", "session", "show", late.GetId())
		for _, gone := range []*pb.Session{claimant, late} {
			s.until("the VM of "+gone.GetId()+" is gone", func() bool { return len(s.traces(gone.GetNode(), s.vmOf(gone))) == 0 })
		}

		s.ok("apply", "-f", laterFleet)
		s.stopScope("pool", "pause", "acme/main")
		s.ok("token", "revoke", "leaked")
		s.refused(`has run tenant "acme"`, "node", "confirm", "--all")
		s.refused(`has run tenant "acme"`, "node", "confirm", "node-2", "--claimed-by", "rival")
		s.follow(first, "Confirm what is safe", 2, "NODE=node-2", "TENANT=acme")
		s.follow(first, "Confirm what is safe", 3, "TOKENS=monitor")

		s.awaitHolds("operator:acme/main")
		s.wantHeld(steady, thaws)
		s.stopScope("pool", "resume", "acme/main")
		s.awaitCounting(steady.GetId())
		stranger := s.detach("rival/secret", counter)
		s.await(s.detach("acme/secret", "true"), api.SessionExited)
		equal(s.t, "a stranger to the claimed node", s.session(stranger).GetState(), api.SessionPending)
		for session, before := range boots {
			equal(s.t, "boots of "+session.GetId(), s.logged(session, "booting"), max(before, 1))
		}
	})

	s.step("every operator token is lost", func(s *site) {
		s.setenv("BULKHEAD_TOKEN=")
		s.follow(s.servers[1], "Get a new token", 1)
		s.awaitHolds("")
	})

	for name := range s.blocks {
		if !s.followed[name] {
			t.Errorf("%s of docs/recovery.md was never run", name)
		}
	}
}

// startAgain follows the page from a recovered server to a whole fleet, with nothing confirmed.
func (s *site) startAgain(first *siteServer) {
	s.t.Helper()
	const section = "Start the fleet again"
	s.daemon(first, section, 1)
	s.follow(first, section, 2)
	s.awaitVoters(1)
	check(s.t, os.WriteFile(filepath.Join(s.dir, "ca.pem"), []byte(s.read(filepath.Join(first.dir, "ca.pem"))), 0o644))
	voters := 1
	for _, server := range s.servers {
		if server != first {
			check(s.t, os.RemoveAll(server.dir))
			s.follow(first, section, 3)
			s.daemon(server, section, 4)
			voters++
			s.awaitVoters(voters)
		}
	}
	s.awaitQuorumAndNodes()
	equal(s.t, "the claimable node", s.node("node-2").GetState(), api.NodeSuspended)
	s.follow(first, "Confirm what is safe", 1)
}

// wantHeld checks that a session has not run for a moment, though its node has a lease and follows the servers.
func (s *site) wantHeld(session *pb.Session, thawsBefore int) {
	s.t.Helper()
	s.stopScope("session", "pause", session.GetId())
	s.stopScope("session", "resume", session.GetId())
	equal(s.t, "state", s.session(session.GetId()).GetState(), api.SessionPaused)
	s.wantFrozen(session)
	equal(s.t, "thaws", s.thaws(session), thawsBefore)
}

func (s *site) thaws(session *pb.Session) int { return s.logged(session, "thawed") }

// logged counts the times that a session's node has logged a message about it.
func (s *site) logged(session *pb.Session, message string) (count int) {
	for line := range strings.Lines(s.read(filepath.Join(s.dir, session.GetNode()+".log"))) {
		if strings.Contains(line, session.GetId()) && strings.Contains(line, `"message":"`+message+`"`) {
			count++
		}
	}
	return count
}

// awaitHolds takes each as KIND:NAME, in order. It waits, since a resume at a rate is a hold until it is through.
func (s *site) awaitHolds(want string) {
	s.t.Helper()
	testkit.Eventually(s.t, func() error {
		var holds []string
		for _, hold := range decode(s.fleet, s.ok("hold", "list", "--json"), &pb.ListHoldsResponse{}).GetHolds() {
			holds = append(holds, hold.GetKind()+":"+hold.GetScope().GetName())
		}
		if got := strings.Join(slices.Sorted(slices.Values(holds)), " "); got != want {
			return fmt.Errorf("the holds are %q, want %q", got, want)
		}
		return nil
	})
}

func (s *site) newToken(name string) (file string) {
	file = filepath.Join(s.dir, name+".token")
	check(s.t, os.WriteFile(file, []byte(s.ok("token", "create", name, "--role", api.RoleAuditor)), 0o600))
	return file
}
