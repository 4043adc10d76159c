package state_test

import (
	"fmt"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
	"github.com/bulkhead-fleet/bulkhead/scheduler/internal/state"
)

func readLedger(s *state.State, tenant, from string, skipGap bool) (records []*pb.UsageRecord, next string, err error) {
	ledger := s.Ledger(tenant)
	cursor, _, err := ledger.Seek(from, skipGap)
	for passed, record := range ledger.After(cursor) {
		records, cursor = append(records, record), passed
	}
	return records, cursor.String(), err
}

// usage returns the ids of the records after a cursor, or the reason for which that is refused.
func (r *rig) usage(tenant, from string, skipGap bool) (found, next string) {
	r.store.Read(func(s *state.State) {
		records, cursor, err := readLedger(s, tenant, from, skipGap)
		for _, record := range records {
			found += " " + record.Id
		}
		if found, next = strings.TrimSpace(found), cursor; err != nil {
			found = "refused " + api.RefusalOf(err).GetReason()
		}
	})
	return found, next
}

func (r *rig) wantUsage(tenant, from string, skipGap bool, want string) (next string) {
	r.t.Helper()
	found, next := r.usage(tenant, from, skipGap)
	if found != want {
		r.t.Fatalf("after %q, tenant %q has %q, want %q", from, tenant, found, want)
	}
	return next
}

func (r *rig) finish(pool string, ids ...string) {
	for _, id := range ids {
		r.run(id, pool)
		r.must(report("n1", exited(id)))
	}
}

func (r *rig) countTraffic(run, sequence uint64, sessions ...*wire.SessionTraffic) *wire.Command {
	count := &wire.CountTraffic{Gateway: "g", Report: &wire.TrafficReport{Mark: &wire.TrafficMark{Run: run, Sequence: sequence}, Sessions: sessions}}
	count.Enrolment = r.changeGateway("g", &wire.ChangeGateway{}).GetChangeGateway().GetEnrolment()
	return &wire.Command{Kind: &wire.Command_CountTraffic{CountTraffic: count}}
}

func TestSessionsThatShareACoreAreBilledForItOnce(t *testing.T) {
	r := newFleet(t, roomy())
	shared, three := setFleet(1, "a/x"), create("", "a/x", "s1", "s2", "s3")
	shared.GetSetFleet().GetFleet().GetPools()[0].Overcommit = 2
	for _, spec := range three.GetCreateSessions().GetSpecs() {
		spec.Group = "g"
	}
	r.must(shared, three)
	r.must(r.plan())
	for _, id := range []string{"s1", "s2", "s3"} {
		r.now = r.now.Add(time.Second)
		r.must(report("n1", exited(id)))
	}
	r.store.Read(func(s *state.State) {
		records, _, _ := readLedger(s, "", "", false)
		if got := fmt.Sprint(records[0].CoreUs, records[1].CoreUs, records[2].CoreUs); got != "333000 833000 1834000" {
			t.Errorf("three seconds of one core were billed as %s", got)
		}
	})
}

func TestAFloodCostsOnlyItsOwnTenantRecords(t *testing.T) {
	limits := roomy()
	limits.EndedSessions, limits.UsageBytes = 0, 420 // Five records.
	r := newFleet(t, limits)
	start := r.wantUsage("", "", false, "")
	r.finish("b/x", "b1")
	r.finish("a/x", "a1")
	caughtUp := r.wantUsage("", start, false, "b1 a1")
	r.finish("a/x", "a2", "a3", "a4", "a5")
	r.reload()

	r.wantUsage("b", start, false, "b1")
	r.wantUsage("", caughtUp, false, "a2 a3 a4 a5")
	r.wantUsage("a", start, false, "refused usage_gap")
	r.wantUsage("", start, false, "refused usage_gap")
	r.wantUsage("", r.wantUsage("", start, true, "b1 a2 a3 a4 a5"), false, "")

	// A reader that starts now has been told of that loss, though its first page ends before it.
	var firstPage string
	r.store.Read(func(s *state.State) {
		cursor, incompleteUntil, _ := s.Ledger("").Seek("", false)
		if firstPage = cursor.String(); !incompleteUntil.Equal(r.now) {
			t.Errorf("a new reader is told of a loss until %s", incompleteUntil)
		}
	})
	r.wantUsage("", firstPage, false, "b1 a2 a3 a4 a5")
	r.finish("a/x", "a6")
	r.wantUsage("", firstPage, false, "refused usage_gap")
}

func TestACursorFromBeforeARestoreIsRefused(t *testing.T) {
	r := newFleet(t, roomy())
	r.finish("a/x", "s1")
	early := r.wantUsage("", "", false, "s1")
	r.finish("a/x", "s2")
	backup := encode(t, r.store.Snapshot())
	r.finish("a/x", "lost1", "lost2")
	late := r.wantUsage("", early, false, "s2 lost1 lost2")

	restore := func(operator, id string) {
		r.store, r.now = restored(t, backup), r.now.Add(time.Hour)
		r.must(recoverFleet(operator), resume("pool a/x"))
		r.finish("a/x", id)
		r.reload()
	}
	restore("first", "s3")
	r.wantUsage("", early, false, "refused usage_gap")
	r.wantUsage("", late, false, "refused usage_gap")
	r.wantUsage("", early, true, "s2 s3")
	next := r.wantUsage("", late, true, "s3")
	r.wantUsage("", next, false, "")

	restore("second", "s4")
	r.wantUsage("", next, false, "refused usage_gap")
	r.wantUsage("", next, true, "s1 s2 s4")
	for _, bad := range []string{"x", "u1-0-2-1", "u1-0-0-0 ", "u2-0-0-0", "u1--1-0-0"} {
		r.wantUsage("", bad, true, "refused ")
	}
}

func TestTrafficIsBoundedAndNeedsAGatewayInGoodStanding(t *testing.T) {
	r := newFleet(t, roomy())
	r.must(r.admitGateway("g")...)
	r.run("s1", "a/x")
	many := &wire.SessionTraffic{Session: "s1", Pool: "b/x"}
	for i := range 257 {
		many.Destinations = append(many.Destinations, &pb.DestinationUsage{Destination: fmt.Sprint("d", i), BytesSent: 1})
	}
	r.must(r.countTraffic(1, 1, many, &wire.SessionTraffic{Session: "s2", Pool: "nobody/x"}))
	r.store.Read(func(s *state.State) {
		if records, _, _ := readLedger(s, "", "", false); len(records) != 1 || records[0].Tenant != "a" || len(records[0].Destinations) != 257 {
			t.Errorf("got %v, want what the meter has no room for, billed to the session's own tenant", records)
		}
	})
	r.must(r.changeGateway("g", &wire.ChangeGateway{Change: &wire.ChangeGateway_Revoke{Revoke: true}}))
	r.failsSaying("revoked", r.countTraffic(1, 2, many))
}

// BenchmarkUsageRecord reports what a record with two labels and a destination takes.
func BenchmarkUsageRecord(b *testing.B) {
	limits := roomy()
	limits.EndedSessions = 0
	r := newFleet(b, limits)
	r.must(r.admitGateway("g")...)
	heap := func() float64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return float64(stats.HeapAlloc)
	}
	before := heap()
	for i := uint64(1); b.Loop(); i++ {
		id := fmt.Sprintf("s-%016d", i)
		command := create("", "a/x", id)
		command.GetCreateSessions().GetSpecs()[0].Labels = map[string]string{"team": "support", "job": id}
		r.must(command)
		r.must(r.plan(), r.countTraffic(1, i, &wire.SessionTraffic{Session: id, Destinations: []*pb.DestinationUsage{{Destination: "tickets", BytesSent: 1e4, BytesReceived: 1e6}}}))
		r.now = r.now.Add(time.Minute + time.Millisecond)
		r.must(report("n1", exited(id)))
		r.log = r.log[:0]
	}
	grown := heap() - before
	r.store.Read(func(s *state.State) {
		records, bytes := s.Ledger("").Size()
		b.ReportMetric(float64(bytes)/float64(records), "counted-B/record")
		b.ReportMetric(grown/float64(records), "heap-B/record")
	})
}
