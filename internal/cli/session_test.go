package cli

import (
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/testing/protocmp"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

func TestSessionList(t *testing.T) {
	f := newFakeFleet(t)
	f.command("session list --json").exits(0).prints("{\n  \"sessions\": [],\n  \"next_page_token\": \"\"\n}\n")

	f.setState("s1", api.SessionPending)
	f.setState("s2", api.SessionRunning, func(s *pb.Session) { s.Node, s.Cpus = "n1", []uint32{2, 3, 8} })
	f.setState("s3", api.SessionExited, func(s *pb.Session) { s.ExitCode = new(int32(0)) })
	f.setState("s4", api.SessionFailed, func(s *pb.Session) { s.Reason = "\x1b[2Jboom\ns5\tforged" })
	f.command("session list --tenant acme --state pending,running --label a=b,c").exits(0).prints(`ID  POOL      STATE    EXIT  NODE  CPUS   AGE  REASON
s1  acme/web  pending  -     -     -      -    -
s2  acme/web  running  -     n1    2-3,8  -    -
s3  acme/web  exited   0     -     -      -    -
s4  acme/web  failed   -     -     -      -    [2Jboom s5 forged
`)
	equal(t, awaitRequest[*pb.ListSessionsRequest](f).Filter,
		&pb.SessionFilter{Tenant: "acme", States: []string{"pending", "running"}, Labels: map[string]string{"a": "b,c"}}, protocmp.Transform())

	var list pb.ListSessionsResponse
	must(t, protojson.Unmarshal([]byte(f.command("session list --limit 3 --json").exits(0).stdout.String()), &list))
	equal(t, len(list.Sessions), 3)
	equal(t, list.NextPageToken, "3")
}

func TestSessionWatchKeepsItsColumns(t *testing.T) {
	f := fleetWithRunningSession(t)
	watch := f.command("session list --watch").start()
	watch.stdout.await(t, "running")
	f.setState("s1", api.SessionLost)
	watch.stdout.await(t, "lost")
	watch.prints(`ID  POOL      STATE    EXIT  NODE  CPUS  AGE  REASON
s1  acme/web  running  -     -     -     -    -
s1  acme/web  lost     -     -     -     -    -
`)
}

func TestSessionShowAndExplain(t *testing.T) {
	f := newFakeFleet(t)
	f.setState("s1", api.SessionPaused, func(s *pb.Session) {
		s.Cpus, s.Isolation, s.Command = []uint32{1}, api.IsolationEmulated, []string{"sh", "-c", "a b"}
		s.Holds = []*pb.Hold{{Scope: &pb.Scope{Kind: api.ScopeFleet}}}
	})
	contains(t, f.command("session show s1").exits(0).stdout.String(),
		`sh -c "a b"`, "emulated (not a security boundary)", "To lift: bulkhead fleet resume\n")
	contains(t, f.command("session show s1 --json").exits(0).stdout.String(),
		`"id": "s1"`, `"state": "paused"`, `"node": ""`, "\"cpus\": [\n    1\n  ]", `"isolation": "emulated"`, `"spiffe_id": ""`)
	equal(t, f.command("session show s9").exits(1).stderr.String(), "bulkhead: no session s9\n")

	f.setState("s2", api.SessionPending)
	contains(t, f.command("session explain s2").exits(0).stdout.String(), "Nodes considered:  3", `RULE         NODES  DETAIL
cores        3      no core is free
quota_vcpus  -      raise the quota
`)
}

func TestSessionWait(t *testing.T) {
	f := newFakeFleet(t)
	f.setState("s1", api.SessionStarting)
	f.command("session wait s1 --for running --timeout 1ms").exits(1, "session s1 is not running after 1ms")

	running, ended := f.command("session wait s1 --for running").start(), f.command("session wait s1").start()
	f.setState("s1", api.SessionRunning)
	running.exits(0).prints("s1 running\n")
	f.setState("s1", api.SessionExited, func(s *pb.Session) { s.ExitCode = new(int32(2)) })
	ended.exits(0).prints("s1 exited with code 2\n")
	f.command("session wait s1 --for running").exits(1, "will not run again")
}

func TestSessionStopGoesOnPastABadID(t *testing.T) {
	f := fleetWithRunningSession(t)
	f.command("session stop s1 --no-wait").exits(0).prints("s1 stopping\n")
	if grace := awaitRequest[*pb.StopSessionRequest](f).Grace; grace != nil {
		t.Errorf("sent a grace of %v that nobody gave", grace)
	}

	f.setState("s2", api.SessionPending)
	stop := f.command("session stop s9 s2 s1 --grace 0s").start()
	stop.stdout.await(t, "s2 exited: stopped\n")
	f.setState("s1", api.SessionExited)
	stop.exits(1, "no session s9")
	if !strings.HasSuffix(stop.stdout.String(), "s1 exited\n") {
		t.Errorf("did not wait for the end: %q", &stop.stdout)
	}
	if grace := awaitRequest[*pb.StopSessionRequest](f).Grace; grace == nil || grace.AsDuration() != 0 {
		t.Errorf("sent a grace of %v, want zero", grace)
	}
}
