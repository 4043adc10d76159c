package spool

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/audit/chain"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// fakeServers keep chains in memory, by the servers' rules. The scheduler's tests ship to real ones.
type fakeServers struct {
	mu     sync.Mutex
	chains map[string][]chain.Record
	events []*pb.AuditEvent
}

func (f *fakeServers) ShipTrail(_ context.Context, request *wire.ShipTrailRequest) (*wire.ShipTrailResponse, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	producer := request.GetPiece().GetProducer()
	records, err := chain.Split(producer, request.GetPiece().GetLines())
	for _, record := range records {
		switch have := f.chains[producer]; {
		case record.Sequence > uint64(len(have))+1:
		case record.Sequence <= uint64(len(have)):
			if have[record.Sequence-1].Head != record.Head {
				return &wire.ShipTrailResponse{Forked: true}, nil
			}
		default:
			event, _ := record.Event()
			f.chains[producer], f.events = append(have, record), append(f.events, event)
		}
	}
	return &wire.ShipTrailResponse{Sequence: uint64(len(f.chains[producer]))}, err
}

type rig struct {
	*testing.T
	*fakeServers
	dir string
}

func newRig(t *testing.T) rig {
	t.Parallel()
	return rig{t, &fakeServers{chains: map[string][]chain.Record{}}, t.TempDir()}
}

func (r rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

// life is one run of a daemon.
func (r rig) life(maxBytes int, live func(*Spool)) {
	s, err := Open(Config{Dir: r.dir, Writer: "node/n1", MaxBytes: maxBytes})
	r.must(err)
	defer s.Close()
	live(s)
}

func (r rig) lookUp(names string) {
	r.life(0, func(s *Spool) {
		for name := range strings.FieldsSeq(names) {
			s.Record(&pb.AuditEvent{Kind: audit.KindDNS, Subject: name})
		}
	})
}

func (r rig) ship(s *Spool) { s.Ship(r.fakeServers)(3 * time.Minute) }

// want ships, and then checks all that the servers have.
func (r rig) want(chains int, events string) {
	r.Helper()
	r.life(0, r.ship)
	var got []string
	for _, event := range r.events {
		if event.GetKind() == audit.KindDropped {
			got = append(got, fmt.Sprint("dropped:", event.GetCount()))
		} else {
			got = append(got, event.GetSubject())
		}
	}
	if len(r.chains) != chains || strings.Join(got, " ") != events {
		r.Errorf("the servers have %q in %d chains, want %q in %d", got, len(r.chains), events, chains)
	}
}

func (r rig) change(change func([]byte) []byte) {
	files, err := filepath.Glob(filepath.Join(r.dir, "*", "*.jsonl"))
	r.must(err)
	content, err := os.ReadFile(files[0])
	r.must(err)
	r.must(os.WriteFile(files[0], change(content), 0o600))
}

func TestAChainGoesOnThroughRestartsAndATornTail(t *testing.T) {
	r := newRig(t)
	r.lookUp("a b")
	r.want(1, "a b")
	r.lookUp("c torn")
	r.change(func(content []byte) []byte { return content[:len(content)-20] })
	r.lookUp("d")
	r.want(1, "a b c d")
}

func TestDamageCostsOnlyWhatWasDamaged(t *testing.T) {
	r := newRig(t)
	r.lookUp("a damaged c")
	r.change(func(content []byte) []byte { return bytes.Replace(content, []byte("damaged"), []byte("\x00"), 1) })
	r.want(1, "a c dropped:1")
}

func TestASpoolThatWasPutBackFromACopyBeginsANewChain(t *testing.T) {
	r := newRig(t)
	r.lookUp("a")
	r.want(1, "a")
	r.change(func([]byte) []byte { return nil })
	r.lookUp("b c")
	r.want(2, "a b c")
	r.change(func(content []byte) []byte { return content[:bytes.IndexByte(content, '\n')+1] })
	r.lookUp("d")
	r.want(3, "a b c b d dropped:0")
}

func TestAFloodCrowdsOutNothingElseAndIsCounted(t *testing.T) {
	const limit, flood = 1 << 20, 3000
	r := newRig(t)
	r.life(limit, func(s *Spool) {
		record := func(session, kind, outcome string, times int) {
			for range times {
				s.Record(&pb.AuditEvent{Session: session, Kind: kind, Outcome: outcome})
			}
			_, err := s.write(talliesIfRoom)
			r.must(err)
		}
		// The servers are away throughout.
		record("loud", audit.KindRequest, audit.OK, flood)
		record("quiet", audit.KindRequest, audit.OK, 20)
		for i := range 20 {
			record(fmt.Sprint("crowd-", i), audit.KindRequest, audit.OK, 200)
		}
		record("loud", audit.KindRequest, audit.Denied, 20)
		for i := range 20 {
			record(fmt.Sprint("crowd-", i), audit.KindRequest, audit.Denied, 200)
		}
		record("late", audit.KindRequest, audit.Denied, 3)
		record("loud", audit.KindApproval, audit.OK, flood)
		record("loud", audit.KindStop, audit.OK, 20)
		if size := s.intake.spooled.Load(); size > limit || size < limit/2 {
			t.Errorf("the spool has %d bytes", size)
		}
		r.ship(s)

		kept, counted := map[string]uint64{}, uint64(0)
		for _, e := range r.events {
			if counted += e.GetCount(); e.GetKind() == audit.KindDropped {
				kept[e.GetSession()+" counted "+e.GetOutcome()] += e.GetCount()
			} else {
				kept[e.GetSession()+" "+e.GetKind()+" "+e.GetOutcome()]++
			}
		}
		got := []uint64{kept["quiet request ok"], kept["loud request denied"], kept["late request denied"], kept["loud stop ok"]}
		all := kept["loud request ok"] + kept["loud approval ok"] + kept["loud counted ok"]
		if !slices.Equal(got, []uint64{20, 20, 3, 20}) || all != 2*flood || kept["crowd-19 counted denied"] == 0 || counted != s.intake.dropped.Load() {
			t.Errorf("the servers have %v, and the metric is %d", kept, s.intake.dropped.Load())
		}
		if size := s.intake.spooled.Load(); s.intake.crowded(size) {
			t.Errorf("%d bytes are left after shipping", size)
		}
	})
}

func TestOneSourceKeepsToItsRate(t *testing.T) {
	for burst, loud := range map[int]*pb.AuditEvent{
		sourceBurst:   {Session: "loud", Kind: audit.KindDNS},
		strangerBurst: {Kind: audit.KindCall, Outcome: audit.Denied, Details: map[string]string{audit.Peer: "127.0.0.1:1"}},
	} {
		in := newIntake(DefaultBytes)
		quiet := &pb.AuditEvent{Who: "quiet", Kind: loud.GetKind(), Outcome: loud.GetOutcome()}
		audit.Clean(loud)
		audit.Clean(quiet)
		for range 2 * burst {
			in.offer(loud)
		}
		in.offer(quiet)
		queued := in.take(noTallies)
		kept, _ := queued.measure()
		if heard := bytes.Contains(queued[len(queued)-1].events, []byte("quiet")); kept <= burst || kept > 2*burst || !heard {
			t.Errorf("%d events were kept of %v; the quiet one is among them: %t", kept, loud, heard)
		}
	}
}

func TestAHugeEventTakesNoMoreRoomThanAnother(t *testing.T) {
	r := newRig(t)
	r.life(minBytes, func(s *Spool) {
		s.Record(&pb.AuditEvent{Kind: audit.KindCall, Pool: "a/" + strings.Repeat("x", 4<<20), Subject: "huge"})
	})
	r.want(1, "huge")
}

func TestEventsOutlastABrokenDiskWithinTheSpoolsSize(t *testing.T) {
	const flood = 5000
	r := newRig(t)
	r.life(minBytes, func(s *Spool) {
		s.mu.Lock() // As a write that hangs would. Recording does not wait for it.
		r.must(os.Remove(r.dir))
		r.must(os.WriteFile(r.dir, nil, 0o600))
		s.Record(&pb.AuditEvent{Kind: audit.KindStop, Subject: "first"})
		s.mu.Unlock()
		for i := range flood {
			if s.Record(&pb.AuditEvent{Kind: audit.KindDNS, Session: fmt.Sprint(i % 50)}); i%500 == 0 && s.Flush(t.Context()) == nil {
				t.Fatal("a flush to a broken disk has succeeded")
			}
		}
		s.Record(&pb.AuditEvent{Kind: audit.KindStop, Subject: "last"})
		r.must(os.Remove(r.dir))
		r.ship(s)
	})
	var stops []string
	var kept, counted uint64
	for _, event := range r.events {
		switch counted += event.GetCount(); event.GetKind() {
		case audit.KindStop:
			stops = append(stops, event.GetSubject())
		case audit.KindDNS:
			kept++
		}
	}
	if !slices.Equal(stops, []string{"first", "last"}) || kept == 0 || kept*chain.LinkBytes > minBytes || kept+counted != flood {
		t.Errorf("the servers have the stops %q, %d lookups, and a count of %d more", stops, kept, counted)
	}
}

func TestASpoolOfANewerReleaseIsLeftAlone(t *testing.T) {
	r := newRig(t)
	r.must(os.WriteFile(filepath.Join(r.dir, labelFile), []byte(`{"version":2}`), 0o600))
	if _, err := Open(Config{Dir: r.dir, Writer: "node/n1"}); err == nil || !strings.Contains(err.Error(), "version 2") {
		t.Errorf("got %v", err)
	}
}
