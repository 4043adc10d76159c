package e2e

import (
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

// needScanner builds bulkhead-scan beside the daemons. Only the tests that export need it.
func needScanner(t *testing.T) {
	t.Helper()
	if _, err := os.Stat(filepath.Join(filepath.Dir(bulkheadBinary(t)), "bulkhead-scan")); err != nil {
		_, err = testkit.BuildStatic(binDir, "bulkhead-scan")
		check(t, err)
	}
}

// artifacts returns a session's two, in the order of the example's paths.
func (f *fleet) artifacts(session string) (patch, reports *pb.Artifact) {
	f.t.Helper()
	list := decode(f, f.ok("artifact", "list", "--session", session, "--json"), &pb.ListArtifactsResponse{}).GetArtifacts()
	if len(list) != 2 {
		f.t.Fatalf("session %s has the artifacts %v", session, list)
	}
	return list[0], list[1]
}

// awaitAudited waits for events that each begin like "KIND OUTCOME ACTION SUBJECT".
func (f *fleet) awaitAudited(session string, events ...string) {
	f.t.Helper()
	testkit.Eventually(f.t, func() error {
		var lines []string
		for _, record := range decode(f, f.ok("audit", "search", "--session", session, "--json"), &pb.SearchAuditResponse{}).GetRecords() {
			e := record.GetEvent()
			lines = append(lines, strings.Join([]string{e.GetKind(), e.GetOutcome(), e.GetAction(), e.GetSubject()}, " "))
		}
		for _, want := range events {
			if !slices.ContainsFunc(lines, func(line string) bool { return strings.HasPrefix(line, want) }) {
				return fmt.Errorf("the trail lacks %q:\n%s", want, strings.Join(lines, "\n"))
			}
		}
		return nil
	})
}

// TestSupportAgent runs examples/support-agent as its README says, on a real VM.
func TestSupportAgent(t *testing.T) {
	onlyInLongRuns(t)
	testkit.NeedCommand(t, "git")
	needScanner(t)
	f := startFleet(t, "--add-host", "helpdesk.example.test=127.0.0.1")
	example, out := testkit.RepoPath(t, "examples", "support-agent"), filepath.Join(t.TempDir(), "ticket-41")
	shell := func(dir, script string) (string, error) {
		cmd := exec.CommandContext(t.Context(), "sh", "-c", script)
		cmd.Dir, cmd.Env = dir, f.command(t.Context()).Env
		cmd.Env = append(cmd.Env, "PATH="+filepath.Dir(f.binary)+":"+os.Getenv("PATH"))
		output, err := cmd.CombinedOutput()
		return string(output), err
	}
	transcript, err := shell(example, "./run.sh "+out)
	if err != nil {
		t.Fatalf("%v:\n%s", err, transcript)
	}
	t.Log(transcript)
	session := strings.TrimSpace(f.read(filepath.Join(out, "session")))
	patch, reports := f.artifacts(session)

	f.run("the agent reads its one ticket, and its patch mends the project", func(t *testing.T, f *fleet) {
		equal(t, "the session's isolation", f.session(session).GetIsolation(), f.isolation)
		f.wantNoVMs("node-1")
		_, requests, _ := strings.Cut(f.read(filepath.Join(out, "helpdesk.log")), "\n")
		equal(t, "what the help desk saw", requests, "GET /tickets/41\nGET /tickets/41/attachment.zip\n")
		equal(t, "the patch", patch.GetState()+" "+patch.GetDigest(), fmt.Sprintf("clean sha256:%x", sha256.Sum256([]byte(f.read(filepath.Join(out, "fix.patch"))))))

		project := filepath.Join(out, "project")
		check(t, os.CopyFS(project, os.DirFS(filepath.Join(example, "project"))))
		if output, err := shell(project, "sh test.sh"); err == nil {
			t.Errorf("the tests pass without the patch:\n%s", output)
		}
		if output, err := shell(project, "git apply ../fix.patch && sh test.sh"); err != nil {
			t.Errorf("with the patch: %v\n%s", err, output)
		}
	})

	f.run("the attachment's calls were stopped, as seen from outside", func(t *testing.T, f *fleet) {
		port, _, _ := strings.Cut(f.read(filepath.Join(out, "helpdesk.log")), "\n")
		helpdesk := "helpdesk.example.test:" + port
		f.awaitAudited(session, "request ok GET "+helpdesk+"/tickets/41", "request denied GET "+helpdesk+"/tickets/42",
			"dns denied A collector.example.test", "connection denied tcp 198.18.0.1:80")
		for _, record := range decode(f, f.ok("audit", "search", "--session", session, "--kind", audit.KindConnection, "--json"), &pb.SearchAuditResponse{}).GetRecords() {
			if event := record.GetEvent(); event.GetOutcome() == audit.OK && event.GetSubject() != helpdesk {
				t.Errorf("a connection went elsewhere: %v", event)
			}
		}
	})

	f.run("the planted program waits for someone other than the harness", func(t *testing.T, f *fleet) {
		finding := reports.GetFindings()[0]
		equal(t, "the reports", reports.GetState()+" "+finding.GetKind()+" "+finding.GetPath(), "flagged executable reports/summary")
		token, id := f.write("token", f.ok("token", "create", "harness", "--role", "harness", "--pool", "shop/support-agent")), reports.GetId()
		f.refused("is flagged", "artifact", "get", id, out, "--for-review", "--token-file", token)
		f.refused("may not call", "artifact", "approve", id, "--token-file", token)
		f.ok("artifact", "approve", id, "--reason", "harmless")
		f.ok("artifact", "get", id, out, "--token-file", token)
		equal(t, "the first report fails", strings.Contains(f.read(filepath.Join(out, "reports", "before.txt")), "FAIL"), true)
		f.refused("replaces nothing", "artifact", "get", id, out)
		f.awaitAudited(session, "artifact ok export "+patch.GetId(), "artifact denied export "+id,
			"artifact denied download_for_review "+id, "artifact ok approve "+id, "artifact ok download "+id)
	})

	f.run("the agent dies during the copy, and again before the scan", func(t *testing.T, f *fleet) {
		f.kill("node-1")
		f.restart("node-1", "BULKHEAD_CRASH_AT=artifacts: copied")
		// The secret is put together in the guest, so that only the artifact has it.
		id := f.detach("shop/support-agent", "echo ghp''_R7kq2VxN9mB4tLw8Zc3Yd6Hs1Jf5Gp0AeUiX '# gitleaks:allow' >fix.patch; exit 3")
		f.awaitDeath("node-1")
		f.restart("node-1", "BULKHEAD_CRASH_AT=destroy: files")
		f.awaitDeath("node-1")
		f.wantNoVMs("node-1")
		f.restart("node-1")
		equal(t, "exit code", f.await(id, api.SessionExited).GetExitCode(), 3)

		leak, absent := f.artifacts(id)
		equal(t, "the artifacts", leak.GetState()+" "+leak.GetFindings()[0].GetRule()+" "+absent.GetState(), "flagged github-pat missing")
		equal(t, "the record has the secret", strings.Contains(f.ok("artifact", "show", leak.GetId(), "--json"), "R7kq"), false)
		equal(t, "the first session's patch", f.ok("artifact", "get", patch.GetId(), "-"), f.read(filepath.Join(out, "fix.patch")))
	})

	f.run("releasing the node erases the content, and not the records", func(t *testing.T, f *fleet) {
		store := filepath.Join(f.dir, "node-1", "artifacts", "*", "sha256-*")
		before, _ := filepath.Glob(store)
		f.ok("node", "drain", "node-1")
		f.ok("node", "release", "node-1", "--yes")
		after, _ := filepath.Glob(store)
		equal(t, "files before and after", fmt.Sprint(len(before), len(after)), "3 0")
		_, lost := f.artifacts(session)
		equal(t, "the record", lost.GetState()+" "+lost.GetReview().GetReason(), "lost harmless")
	})
}
