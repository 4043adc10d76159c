package e2e

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit/hosttest"
)

// The guest works out both markers, so neither is in its command line.
const (
	leaveMarkers             = `echo "disk-$((1234 * 5678))" > /loot; held="memory-$((4321 * 8765))"; `
	diskMarker, memoryMarker = "disk-7006652", "memory-37873565"
)

const investigatedPool = `
tenants: [{name: acme}]
pools:
  - {name: agents, tenant: acme, sensitivity: internal, image: "builtin:busybox", memory: 128MiB, disk: 64MiB, overcommit: 4}
`

// withToken returns the fleet as the holder of a new token sees it.
func (f *fleet) withToken(name string, flags ...string) *fleet {
	f.t.Helper()
	created := decode(f, f.ok(append([]string{"token", "create", name, "--json"}, flags...)...), &pb.CreateTokenResponse{})
	holder := *f
	holder.env = append(slices.Clone(f.env), "BULKHEAD_TOKEN="+created.GetSecret())
	return &holder
}

// saveCapture runs a command that takes --out, and checks its files against their manifest and for the markers.
func (f *fleet) saveCapture(args ...string) (digests map[string]string) {
	f.t.Helper()
	dir := filepath.Join(f.t.TempDir(), "capture")
	f.ok(append(args, "--out", dir)...)
	digests = map[string]string{}
	for _, file := range decode(f, f.read(filepath.Join(dir, "manifest.json")), &pb.CaptureManifest{}).GetFiles() {
		content, err := os.Open(filepath.Join(dir, file.GetName()))
		check(f.t, err)
		digest := sha256.New()
		_, err = io.Copy(digest, content)
		check(f.t, errors.Join(err, content.Close()))
		equal(f.t, "the digest of "+file.GetName(), fmt.Sprintf("%x", digest.Sum(nil)), file.GetSha256())
		digests[file.GetName()] = file.GetSha256()
	}
	grep := func(name string) error {
		return exec.Command("grep", "-qaF", memoryMarker, filepath.Join(dir, name)).Run()
	}
	if inMemory, onDisk := grep("memory.raw"), grep("disk.ext4"); inMemory != nil || onDisk == nil {
		f.t.Errorf("looking for %s, which is only in memory: there %v, and on the disk %v", memoryMarker, inMemory, onDisk)
	}
	loot, err := exec.Command(testkit.NeedCommand(f.t, "debugfs"), "-c", "-R", "cat /upper/loot", filepath.Join(dir, "disk.ext4")).Output()
	check(f.t, err)
	equal(f.t, "/loot on the captured disk", string(bytes.TrimSpace(loot)), diskMarker)
	return digests
}

func (f *fleet) keptEvidence(args ...string) []*pb.Evidence {
	f.t.Helper()
	return decode(f, f.ok(append([]string{"evidence", "list", "--json"}, args...)...), &pb.ListEvidenceResponse{}).GetEvidence()
}

// mostDenied returns the session that the audit trail puts first, once it shows this many denials.
func (f *fleet) mostDenied(pool string, denials int64) (id string) {
	f.t.Helper()
	testkit.Eventually(f.t, func() error {
		var found struct {
			Sessions []struct {
				Session string
				Denials json.Number
			}
		}
		output := f.ok("audit", "search", "--pool", pool, "--denied", "--by-session", "--json")
		check(f.t, json.Unmarshal([]byte(output), &found))
		if len(found.Sessions) < 2 {
			return errors.New("the audit trail shows " + output)
		}
		if count, _ := found.Sessions[0].Denials.Int64(); count < denials {
			return errors.New("the audit trail shows " + output)
		}
		id = found.Sessions[0].Session
		return nil
	})
	return id
}

func (f *fleet) awaitCaptureEvents(id string, want ...string) {
	f.t.Helper()
	testkit.Eventually(f.t, func() error {
		var got []string
		for _, record := range decode(f, f.ok("audit", "search", "--session", id, "--kind", "capture", "--json"), &pb.SearchAuditResponse{}).GetRecords() {
			e := record.GetEvent()
			got = append(got, strings.Join(strings.Fields(e.GetAction()+" "+e.GetOutcome()+" "+e.GetWho()+" "+e.GetDetails()["memory.raw"]), " "))
		}
		if i := slices.IndexFunc(want, func(event string) bool { return !slices.Contains(got, event) }); i >= 0 {
			return fmt.Errorf("the audit trail has %q, and not %q", got, want[i])
		}
		return nil
	})
}

// This is docs/investigation.md, on real VMs.
func TestOnCallFindsCapturesAndReleases(t *testing.T) {
	onlyInLongRuns(t)
	t.Parallel()
	const pool = "acme/agents"
	f := startFleet(t)
	f.ok("apply", "-f", f.write("agents.yaml", investigatedPool))
	lookUp := func(names string) string {
		return `for name in ` + names + `; do nslookup -type=a $name.example.test >/dev/null 2>&1; done; `
	}
	ids := []string{
		f.detach(pool, lookUp("typo")+counter, "--group", "others"),
		f.detach(pool, leaveMarkers+"sync; "+lookUp("a b c d e f")+counter),
		f.detach(pool, counter, "--group", "others"),
	}
	for _, id := range ids {
		f.await(id, api.SessionRunning)
	}
	for _, id := range ids {
		f.until(id+" counts", func() bool { return f.count(id) > 0 })
	}
	onCall := f.withToken("ana", "--role", "on-call")
	onCall.refused("run `bulkhead session pause "+ids[1]+"` first", "session", "capture", ids[1], "--out", t.TempDir())

	onCall.ok("pool", "pause", pool, "--reason", "denials")
	suspect := onCall.mostDenied(pool, 6)
	if suspect != ids[1] {
		t.Fatalf("the audit trail points to %s, and the offender is %s", suspect, ids[1])
	}
	onCall.ok("session", "pause", suspect, "--reason", "under investigation")
	offender := f.session(suspect)
	vmm := f.vmm(offender)
	used := hosttest.CPUTime(vmm)
	captured := onCall.saveCapture("session", "capture", suspect)

	equal(t, "sessions released", onCall.stopScope("pool", "resume", pool).GetFreed(), 2)
	f.awaitCounting(ids[0])
	f.awaitCounting(ids[2])
	equal(t, "the offender's state", onCall.session(suspect).GetState(), api.SessionPaused)
	if now := hosttest.CPUTime(vmm); used == 0 || now != used {
		t.Fatalf("the offender's VMM had used %s of CPU time before the capture, and has now used %s", used, now)
	}

	f.run("a revoke keeps the same evidence, though the agent dies in the middle of it", func(t *testing.T, f *fleet) {
		f.kill("node-1")
		f.restart("node-1", "BULKHEAD_CRASH_AT=keep: writing")
		revoke := f.start("", "session", "revoke", suspect, "--keep-evidence", "--yes")
		f.awaitDeath("node-1")
		equal(t, "the evidence", f.session(suspect).GetEvidence(), api.EvidenceCapturing)
		equal(t, "the VMM's CPU time", hosttest.CPUTime(vmm), used)
		f.restart("node-1")
		f.await(suspect, api.SessionRevoked)
		_ = revoke.cmd.Wait() // It fails if it has found the node dead.
		f.start("", "session", "revoke", suspect, "--keep-evidence", "--yes").exits(0).says("evidence of 1 session is kept")
		if left := f.traces("node-1", f.vmOf(offender)); len(left) > 0 {
			t.Errorf("the VM has left %v", left)
		}

		// Had the guest run for one tick of its timer, its memory would differ.
		kept := onCall.in(t).saveCapture("evidence", "fetch", suspect)
		equal(t, "the digests", fmt.Sprint(kept), fmt.Sprint(captured))
		memory := "sha256:" + kept["memory.raw"]
		f.awaitCaptureEvents(suspect, "CaptureSession ok ana", "read ok "+memory, "keep ok "+memory, "FetchEvidence ok ana")
		f.awaitCounting(ids[0])
	})
}
