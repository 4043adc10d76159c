package state_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

var someDigest = "sha256:" + strings.Repeat("ab", 32)

func exportPolicy() *pb.ArtifactPolicy {
	return &pb.ArtifactPolicy{Paths: []string{"/one", "/two"}, MaxSize: "1MiB", Keep: durationpb.New(time.Hour)}
}

func scanned(path string, bytes uint64) *wire.ExportedPath {
	return &wire.ExportedPath{Path: path, Digest: someDigest, SizeBytes: bytes, Scan: &wire.ScanResult{Version: wire.ScanVersion}}
}

// exporting ends a session with these, or else with a clean artifact and an unscanned one.
func exporting(id string, exports ...*wire.ExportedPath) *wire.SessionStatus {
	status := exited(id)
	if status.Outcome.Artifacts = exports; exports == nil {
		status.Outcome.Artifacts = []*wire.ExportedPath{scanned("/one", 1), {Path: "/two", Digest: someDigest}}
	}
	return status
}

func review(id string, approve bool) *wire.Command {
	return &wire.Command{Kind: &wire.Command_ReviewArtifact{ReviewArtifact: &wire.ReviewArtifact{Id: id, Approve: approve, Who: "ana"}}}
}

// review now and then decides on an artifact, which need not be flagged.
func (g *generator) review() (command *wire.Command) {
	g.store.Read(func(s *state.State) {
		if records := s.Artifacts("", 0); len(records) > 0 && g.oneIn(20) {
			command = review(pick(g, records...).GetArtifact().GetId(), g.oneIn(2))
		}
	})
	return command
}

// exportingFleet has pools that declare artifacts, node n1, and no room for ended sessions.
func exportingFleet(t *testing.T) *rig {
	r, limits := newRig(t), roomy()
	limits.EndedSessions = 0
	r.must(bootstrap(limits), exportingPools(0, "a/x", "b/x"))
	r.addNode("n1", "shared")
	return r
}

func exportingPools(revision uint64, names ...string) *wire.Command {
	command := setFleet(revision, names...)
	for _, pool := range command.GetSetFleet().GetFleet().GetPools() {
		pool.Artifacts = exportPolicy()
	}
	return command
}

// expectArtifacts compares them, after a snapshot and a restore, with a list like "a-s1-1:clean".
func (r *rig) expectArtifacts(want string) {
	r.t.Helper()
	var got []string
	restored(r.t, encode(r.t, r.store.Snapshot())).Read(func(s *state.State) {
		for _, record := range s.Artifacts("", 0) {
			got = append(got, fmt.Sprint(record.GetArtifact().GetId(), ":", s.ArtifactState(record, r.now)))
		}
	})
	if got := strings.Join(got, " "); got != want {
		r.t.Fatalf("the artifacts are %q, want %q", got, want)
	}
}

func TestAnArtifactIsCleanOnlyIfAllIsInOrder(t *testing.T) {
	uncounted := scanned("/one", 1)
	uncounted.Scan.Findings = []*pb.ArtifactFinding{{Kind: api.FindingSecret}}
	for name, test := range map[string]struct {
		before *wire.Command
		status *wire.SessionStatus
		want   string
	}{
		"one is unscanned":          {nil, exporting("s1"), "a-s1-1:clean a-s1-2:flagged"},
		"a finding is not counted":  {nil, exporting("s1", uncounted), "a-s1-1:flagged"},
		"together they are too big": {nil, exporting("s1", scanned("/one", 1<<20), scanned("/two", 1)), "a-s1-1:clean a-s1-2:failed"},
		"a digest is a path":        {nil, exporting("s1", &wire.ExportedPath{Path: "/two", Digest: "../label"}), "a-s1-2:failed"},
		"a path is not declared":    {nil, exporting("s1", scanned("/etc", 1), &wire.ExportedPath{Path: "/one", Missing: true}), "a-s1-1:missing"},
		"the session is held":       {pause("pool a/x"), exporting("s1", scanned("/one", 1)), "a-s1-1:flagged"},
		"the session is revoked":    {revoke("session s1"), exporting("s1"), ""},
	} {
		t.Run(name, func(t *testing.T) {
			r := exportingFleet(t)
			if r.run("s1", "a/x"); test.before != nil {
				r.must(test.before)
			}
			r.must(report("n1", test.status))
			r.expectArtifacts(test.want)
		})
	}
}

func TestARecordOutlivesItsSessionAndNodeButNotItsTenant(t *testing.T) {
	r := exportingFleet(t)
	r.run("s1", "a/x")
	r.run("s2", "b/x")
	r.must(report("n1", exporting("s1"), exporting("s2")))
	r.must(review("a-s1-2", true), review("a-s1-2", true), review("a-s2-2", false))
	r.expect("")
	for _, result := range r.do(review("a-s1-1", false), review("a-s1-2", false), review("a-s2-2", true), review("a-s3-1", true)) {
		if result.Err == nil {
			t.Error("something that is not flagged took a review")
		}
	}
	r.expectArtifacts("a-s1-1:clean a-s1-2:approved a-s2-1:clean a-s2-2:rejected")

	r.must(removeNode("n1"))
	r.expectArtifacts("a-s1-1:lost a-s1-2:lost a-s2-1:lost a-s2-2:rejected")
	r.now = r.now.Add(2 * time.Hour)
	r.must(exportingPools(1, "a/x"))
	r.must(exportingPools(2, "a/x", "b/x"))
	r.expectArtifacts("a-s1-1:expired a-s1-2:expired")
}
