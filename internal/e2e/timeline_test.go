package e2e

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/testkit"
)

const egressTraceparent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"

// checkTimeline looks back over TestEgress, in which the node's agent was also killed.
func (f *fleet) checkTimeline(t *testing.T, id string) {
	const argument = "an-argument-that-may-be-a-secret"
	f.exec(id, "getent hosts \"$(printf 'a\\033[2Jb.test')\" || : "+argument)
	var timeline []*pb.AuditRecord
	testkit.Eventually(t, func() error {
		timeline = decode(f, f.ok("session", "timeline", id, "--json"), &pb.SearchAuditResponse{}).GetRecords()
		var seen []string
		for _, record := range timeline {
			role, _, _ := strings.Cut(record.GetProducer(), "/")
			e := record.GetEvent()
			seen = append(seen, strings.Join([]string{role, e.GetKind(), e.GetAction(), e.GetOutcome()}, " "))
		}
		for _, want := range []string{
			"server call CreateSessions ok", "server session create ok", "server placement place ok", "node session boot ok", "server exec start ok",
			"node dns A ok", "node dns A denied", "node connection tcp ok", "node connection tcp denied", "server identity x509 ok",
			"gateway request GET ok", "gateway request GET denied", "server stop pause ok", "node stop freeze ok", "node stop thaw ok",
		} {
			if !slices.Contains(seen, want) {
				return fmt.Errorf("no %q in %q", want, slices.Compact(slices.Sorted(slices.Values(seen))))
			}
		}
		return nil
	})
	equal(t, "the first event", timeline[0].GetEvent().GetAction(), "CreateSessions")
	traced := decode(f, f.ok("audit", "search", "--trace", egressTraceparent, "--json"), &pb.SearchAuditResponse{}).GetRecords()
	for _, record := range timeline {
		same := func(r *pb.AuditRecord) bool {
			return r.GetProducer() == record.GetProducer() && r.GetSequence() == record.GetSequence()
		}
		if !slices.ContainsFunc(traced, same) {
			t.Errorf("the trace lacks %v", record)
		}
	}

	export := f.ok("audit", "export")
	for _, secret := range []string{originSecret, argument, "placeholder", "PRIVATE KEY", "bh_"} {
		equal(t, "the trail has "+secret, strings.Contains(export, secret), false)
	}
	for line := range strings.Lines(export + f.ok("session", "timeline", id)) {
		if line = strings.TrimSuffix(line, "\n"); audit.Printable(line, len(line)) != line {
			t.Errorf("%q is not printable", line)
		}
	}
	var report struct {
		Chains   int
		Disowned string
	}
	check(t, json.Unmarshal([]byte(f.ok("audit", "verify", f.write("trail.jsonl", export), "--json")), &report))
	equal(t, "the chains, of which the node's went on after it was killed", report.Chains, 3)
	equal(t, "disowned records", report.Disowned, "0")
}
