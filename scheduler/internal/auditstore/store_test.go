package auditstore

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/audit/chain"
	"github.com/bulkhead-fleet/bulkhead/internal/host"
)

const testProducer = "node/n1/aaaaaaaaaa"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// smallStore has segments of a few records.
func smallStore(t *testing.T) *Store {
	store, err := Open(t.TempDir(), Limits{Bytes: 128 << 10, Age: time.Hour})
	must(t, err)
	return store
}

func recordsAfter(t *testing.T, producer string, head chain.Head, events ...*pb.AuditEvent) []chain.Record {
	var lines []byte
	var err error
	for _, event := range events {
		audit.Clean(event)
		lines, head, err = chain.Append(lines, producer, head, event)
		must(t, err)
	}
	records, err := chain.Split(producer, lines)
	must(t, err)
	return records
}

func someRecords(t *testing.T, head chain.Head, count int) []chain.Record {
	events := make([]*pb.AuditEvent, count)
	for i := range events {
		events[i] = &pb.AuditEvent{Kind: audit.KindDNS}
	}
	return recordsAfter(t, testProducer, head, events...)
}

func TestSearchAndTailAgreeWithReadingEverything(t *testing.T) {
	store, dice := smallStore(t), rand.New(rand.NewPCG(1, 2))
	pick := func(options ...string) string { return options[dice.IntN(len(options))] }
	at := func() time.Time { return time.Unix(1e9+dice.Int64N(40), 0) } // Out of order, and often equal.
	var all, tailed []*pb.AuditRecord
	cursor := store.End()
	for round := range 60 {
		producer := "node/" + pick("n1", "n2", "n3") + "/aaaaaaaaaa"
		for range 3 {
			event := &pb.AuditEvent{
				Time: timestamppb.New(at()), Session: pick("s-1", "s-10", ""), Pool: pick("a/x", "a/xy", "ab/x"), Kind: pick("dns", "stop"), Outcome: pick("ok", "denied"),
				Subject: pick("", `"session":"s-1"`), Details: map[string]string{"kind": "dns"},
			}
			head, err := store.Append(recordsAfter(t, producer, store.Head(producer), event), nil)
			must(t, err)
			all = append(all, &pb.AuditRecord{Producer: producer, Sequence: head.Sequence, Event: event})
		}
		for round%4 == 3 && fmt.Sprint(cursor) != fmt.Sprint(store.End()) {
			var news []*pb.AuditRecord
			news, cursor = store.Tail(Query{}, cursor, 2)
			tailed = append(tailed, news...)
		}

		q := Query{Session: pick("", "s-1"), Pool: pick("", "a/x"), Tenant: pick("", "a"), Kind: pick("", "dns"), Denied: dice.IntN(3) == 0}
		if dice.IntN(2) == 0 {
			q.Since, q.Until = at(), at().Add(20*time.Second)
		}
		want := slices.DeleteFunc(slices.SortedFunc(slices.Values(all), byPlace), func(r *pb.AuditRecord) bool {
			e, differs := r.GetEvent(), func(want, got string) bool { return want != "" && want != got }
			return differs(q.Session, e.GetSession()) || differs(q.Pool, e.GetPool()) || differs(q.Tenant, e.GetTenant()) || differs(q.Kind, e.GetKind()) ||
				q.Denied && e.GetOutcome() != audit.Denied || e.GetTime().AsTime().Before(q.Since) || !q.Until.IsZero() && !e.GetTime().AsTime().Before(q.Until)
		})
		var got []*pb.AuditRecord
		for after := (Place{}); ; after = PlaceOf(got[len(got)-1]) {
			page, err := store.Search(t.Context(), q, after, 7)
			if must(t, err); len(page) == 0 {
				break
			}
			got = append(got, page...)
		}
		if !slices.EqualFunc(got, want, sameRecord) {
			t.Fatalf("%+v finds %v, want %v", q, got, want)
		}
	}
	if !slices.EqualFunc(slices.SortedFunc(slices.Values(tailed), byPlace), slices.SortedFunc(slices.Values(all), byPlace), sameRecord) {
		t.Errorf("a tail saw %d records of %d", len(tailed), len(all))
	}
}

func sameRecord(a, b *pb.AuditRecord) bool { return proto.Equal(a, b) }

func TestACopyGoesOnFromWhereRetentionHasLeftTheChain(t *testing.T) {
	store, records := smallStore(t), someRecords(t, chain.Head{}, 10)
	anchor := &pb.AuditAnchor{Producer: testProducer, Sequence: 8, Hash: records[7].Hash, Expired: 5}
	_, err := store.Append(records[:2], nil)
	must(t, err)
	if head, err := store.Append(records[6:], anchor); err != nil || head.Sequence != 5 {
		t.Errorf("after a gap, the chain ends at %d (%v)", head.Sequence, err)
	}
	if _, err := store.Append(someRecords(t, records[4].Head, 5), anchor); !errors.Is(err, ErrForked) {
		t.Errorf("other records than were anchored: got %v", err)
	}
	if head, err := store.Append(records[3:], anchor); err != nil || head != records[9].Head || store.segments(testProducer)[0].First != 6 {
		t.Errorf("the chain ends at %d (%v), in %v", head.Sequence, err, store.segments(testProducer))
	}
}

func TestWhatIsOldAndAnchoredExpiresButNotUnderAnExport(t *testing.T) {
	store, records := smallStore(t), someRecords(t, chain.Head{}, 30)
	for piece := range slices.Chunk(records, 10) {
		_, err := store.Append(piece, nil)
		must(t, err)
	}
	anchor := &pb.AuditAnchor{Producer: testProducer, Sequence: 25, Hash: records[24].Hash}
	anchors, later := map[string]*pb.AuditAnchor{testProducer: anchor}, time.Now().Add(2*time.Hour)
	if young, old := store.Expiries(anchors, time.Now()), store.Expiries(anchors, later); len(young) != 0 || old[testProducer] != (Expiry{Sequence: 20}) {
		t.Fatalf("now %v expires, and later %v", young, old)
	}

	verify := func(meanwhile func()) chain.Report {
		var verifier *chain.Verifier
		begin := func() {
			verifier = chain.NewVerifier(&pb.AuditManifest{Anchors: []*pb.AuditAnchor{proto.CloneOf(anchor)}})
		}
		must(t, store.Export(begin, func(lines []byte) error {
			meanwhile()
			return verifier.Read(bytes.NewReader(lines), "the export", 1)
		}))
		return verifier.Finish()
	}
	sweep := func() {
		anchor.Expired = 20
		must(t, store.Sweep(func() map[string]*pb.AuditAnchor { return anchors }, later))
	}
	if during, after := verify(sweep), verify(func() {}); !during.Intact || during.Records != 30 || !after.Intact || after.Records != 10 {
		t.Errorf("during the sweep %+v, and after it %+v", during, after)
	}
	clear(anchors)
	if sweep(); store.Size() != 0 {
		t.Errorf("%d bytes are left of an old chain that has no anchor", store.Size())
	}
}

func TestTheLastOfTheDiskIsLeftToTheLog(t *testing.T) {
	store, records := smallStore(t), someRecords(t, chain.Head{}, 2)
	free := uint64(reserveBytes)
	store.readDisk = func(string) (host.Disk, error) { return host.Disk{Bytes: 100 << 30, FreeBytes: free}, nil }
	_, err := store.Append(records[:1], nil)
	must(t, err)
	free--
	if _, err := store.Append(records, nil); err == nil || errors.Is(err, ErrForked) || store.Head(testProducer).Sequence != 1 {
		t.Errorf("on a disk that is nearly full: got %v, and %d records", err, store.Head(testProducer).Sequence)
	}
	free++
	_, err = store.Append(records, nil)
	must(t, err)
}
