package cli

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit/chain"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

const (
	auditTrace       = "0af7651916cd43dd8448eb211c80319c"
	auditTraceparent = "00-" + auditTrace + "-b7ad6b7169203331-01"
)

// withTrail runs a real server, whose one chain has a session's creation and the stops of its pool.
func withTrail(t *testing.T) (s *shell, session string, stop func()) {
	s = newShell(t)
	stop = s.serveFrom("server")
	s.command("apply -f -").input(`{"tenants": [{"name": "a"}], "pools": [
		{"tenant": "a", "name": "x", "sensitivity": "internal", "image": "builtin:busybox"},
		{"tenant": "a", "name": "y", "sensitivity": "internal", "image": "builtin:busybox"}]}`).exits(0)
	session = strings.TrimSpace(s.command("run -d --pool a/x --traceparent " + auditTraceparent + " -- true").exits(0).stdout.String())
	s.command("pool pause a/y").exits(0)
	s.command("pool pause a/x --reason", "a first look").exits(0)
	s.command("pool resume a/x").exits(0)
	testkit.Eventually(t, func() error {
		if found := s.command("audit search --kind call").exits(0).stdout.String(); !strings.Contains(found, "Resume") {
			return fmt.Errorf("the trail has only %s", found)
		}
		return nil
	})
	return s, session, stop
}

// rechained gives the lines from one on new hashes, as someone would who knows the format.
func rechained(t *testing.T, lines []string, from int) []string {
	before, err := chain.Parse([]byte(lines[from-1]))
	must(t, err)
	for i, head := from, before.Head; i < len(lines); i++ {
		record, err := chain.Parse([]byte(lines[i]))
		must(t, err)
		event, err := record.Event()
		must(t, err)
		var line []byte
		line, head, err = chain.Append(nil, record.Producer, head, event)
		must(t, err)
		lines[i] = string(line)
	}
	return lines
}

func TestAuditVerifyFindsTampering(t *testing.T) {
	s, _, stop := withTrail(t)
	s.command("audit export whole.jsonl").exits(0)
	s.command("audit export whole.jsonl").exits(1, "it exists")
	manifest, rest, _ := strings.Cut(s.read("whole.jsonl"), "\n")
	records := slices.Collect(strings.Lines(rest))
	at := slices.IndexFunc(records, func(line string) bool { return strings.Contains(line, "a first look") })
	edit := func(lines []string) []string {
		lines[at] = strings.Replace(lines[at], "a first look", "a quick look", 1)
		return lines
	}
	verify := func(line string, code int) (problems []string) {
		t.Helper()
		var report chain.Report
		must(t, json.Unmarshal([]byte(s.command(line+" --json").exits(code).stdout.String()), &report))
		equal(t, report.Intact, code == 0)
		for _, finding := range report.Findings {
			problems = append(problems, fmt.Sprint(finding.Problem, " ", finding.First))
		}
		return problems
	}
	equal(t, verify("audit verify whole.jsonl", 0), nil)
	equal(t, verify("audit verify", 0), nil)

	var anchored struct {
		Manifest struct{ Anchors []struct{ Sequence string } }
	}
	must(t, json.Unmarshal([]byte(manifest), &anchored))
	lastAnchor := anchored.Manifest.Anchors[0].Sequence
	stop()
	files, err := filepath.Glob(filepath.Join(s.dir, "server/audit/chains/*/*.jsonl"))
	must(t, err)
	stored, err := os.ReadFile(files[0])
	must(t, err)
	s.serveFrom("server")

	number := func(problem string, index int) string { return fmt.Sprint(problem, " ", index+1) }
	for name, test := range map[string]struct {
		tamper func([]string) []string
		want   string
	}{
		"an edited record":              {edit, number("edited", at)},
		"one that was given a new hash": {func(l []string) []string { return append(rechained(t, edit(l)[:at+1], at), l[at+1:]...) }, number("edited", at)},
		"a chain that was hashed anew":  {func(l []string) []string { return rechained(t, edit(l), at) }, "rewritten " + lastAnchor},
		"a removed record":              {func(l []string) []string { return slices.Delete(l, at, at+1) }, number("removed", at)},
		"a removed beginning":           {func(l []string) []string { return l[2:] }, "removed 1"},
		"a reordered record":            {func(l []string) []string { l[at], l[at-1] = l[at-1], l[at]; return l }, number("reordered", at-1)},
		"a tail cut before the anchor":  {func(l []string) []string { return l[:at] }, number("cut", at)},
		"a chain that is gone":          {func([]string) []string { return nil }, "cut 1"},
	} {
		s.write("changed.jsonl", manifest+"\n"+strings.Join(test.tamper(slices.Clone(records)), ""))
		if got := verify("audit verify changed.jsonl", 1); !slices.Equal(got, []string{test.want}) {
			t.Errorf("%s: found %q, want %q", name, got, test.want)
		}
	}

	// Cutting the anchor back with the tail does not help.
	s.write("changed.jsonl", strings.Replace(manifest, `"sequence":"`+lastAnchor, `"sequence":"1`, 1)+"\n"+records[0])
	s.command("audit verify changed.jsonl").exits(1, "anchors were changed")
	s.write("changed.jsonl", rest)
	s.command("audit verify changed.jsonl").exits(1, "not the manifest")

	// The server's own files, under the running server.
	lines := edit(slices.Collect(strings.Lines(string(stored))))
	lines[1], lines[2] = lines[2], lines[1]
	must(t, os.WriteFile(files[0], []byte(strings.Join(lines[1:at+1], "")), 0o600))
	equal(t, verify("audit verify", 1), []string{"reordered 2", number("edited", at), "removed 1", number("cut", at+1)})
	contains(t, s.command("audit verify").exits(1, "not intact").stdout.String(), "does not match its hash", "NOT intact")
}

func TestAuditSearchTailAndTimeline(t *testing.T) {
	s, session, _ := withTrail(t)
	actions := func(line string) (found []string) {
		t.Helper()
		var result struct {
			Records []struct{ Event struct{ Action string } }
		}
		must(t, json.Unmarshal([]byte(s.command(line+" --json").exits(0).stdout.String()), &result))
		for _, record := range result.Records {
			found = append(found, record.Event.Action)
		}
		return found
	}
	equal(t, actions("audit search --kind stop --pool a/x --since 1h"), []string{"pause", "resume"})
	equal(t, actions("audit search --kind stop --until 1h"), nil)
	equal(t, actions("audit search --kind stop --limit 1"), []string{"pause"})
	equal(t, actions("audit search --trace "+auditTrace), []string{"CreateSessions", "create"})
	equal(t, actions("session timeline "+session), []string{"CreateSessions", "create", "pause", "resume"})
	contains(t, s.command("audit search --by-session").exits(0).stdout.String(), session)

	s.command("audit search --kind dsn").exits(1, "choose one of")
	s.command("audit search --trace 12").exits(1, "32 hex digits")
	s.command("audit search --since yesterday").exits(2, "such as 10m")
	s.command("session timeline s-none").exits(1, "no session")

	tail := s.command("audit tail --kind stop").start()
	tail.stderr.await(t, "waiting for events")
	s.command("pool resume a/y").exits(0)
	tail.stdout.await(t, "a/y")
	equal(t, strings.Count(tail.stdout.String(), "\n"), 2)
}

func TestSessionsAreRankedByTripsAndDenials(t *testing.T) {
	s := &activity{Rules: map[string]uint64{}}
	for _, event := range []*pb.AuditEvent{
		{Kind: "dns", Outcome: "ok"}, {Kind: "dns", Outcome: "denied", Rule: "host"},
		{Kind: "dropped", Outcome: "denied", Count: 40}, {Kind: "tripwire", Outcome: "denied", Rule: "dns_tunnel"},
	} {
		s.add(event)
	}
	equal(t, []uint64{s.Events, s.Denials, s.Trips}, []uint64{43, 41, 1})
	sessions := []*activity{{Session: "busy", Events: 900}, {Session: "refused", Events: 50, Denials: 50}, s}
	slices.SortFunc(sessions, bySuspicion)
	equal(t, []string{sessions[0].Session, sessions[1].Session, sessions[2].Session}, []string{"", "refused", "busy"})
}
