package chain

import (
	"bytes"
	"os"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
)

const testProducer = "node/n1/aaaaaaaaaa"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// grow appends count records, three at a time.
func grow(t *testing.T, log *Log, count int) {
	for count > 0 {
		var lines []byte
		var err error
		head := log.Head()
		for range min(count, 3) {
			lines, head, err = Append(lines, testProducer, head, &pb.AuditEvent{Time: timestamppb.Now(), Kind: audit.KindDNS})
			must(t, err)
			count--
		}
		must(t, log.Append(lines, log.Head().Sequence+1, head))
	}
}

// The format is fixed: a release that wrote this line differently could not verify an older trail.
// The hash is sha256sum's, of the line up to `,"hash"`.
func TestTheFirstVersionOfALine(t *testing.T) {
	const want = `{"v":1,"producer":"node/n1/aaaaaaaaaa","seq":1,"prev":"","event":{"time":"1970-01-01T00:00:01Z","kind":"dns","subject":"caf\u00e9 \ud83d\ude00"}` +
		`,"hash":"669f48698d8b5692ea770b29970e6116dc912e47ee1269caf10f92e88c7c4e21"}` + "\n"
	line, _, err := Append(nil, testProducer, Head{}, &pb.AuditEvent{Time: &timestamppb.Timestamp{Seconds: 1}, Kind: audit.KindDNS, Subject: "café 😀"})
	if must(t, err); string(line) != want {
		t.Errorf("got %s", line)
	}
}

func FuzzAnyTextStaysInItsLine(f *testing.F) {
	f.Add("\"}\n" + `{"v":1,"producer":"server/s1/aaaaaaaaaa"`)
	f.Add(`,"hash":"","disowned":true}` + "\x7f\x1b[2J\u202e")
	f.Add(strings.Repeat("é", 2000))
	f.Fuzz(func(t *testing.T, text string) {
		event := &pb.AuditEvent{Session: text, Subject: text, Reason: text, Details: map[string]string{text: text}}
		audit.Clean(event)
		line, _, err := Append(nil, testProducer, Head{}, event)
		must(t, err)
		records, err := Split(testProducer, line)
		must(t, err)
		read, err := records[0].Event()
		if err != nil || len(records) != 1 || records[0].Disowned || !proto.Equal(read, event) {
			t.Errorf("%v was read back as %v (%v)", event, read, err)
		}
	})
}

func FuzzWhatIsTakenIsKeptAsItCame(f *testing.F) {
	line, _, _ := Append(nil, testProducer, Head{}, &pb.AuditEvent{Time: timestamppb.Now()})
	f.Add(line)
	f.Add(bytes.Replace(line, []byte(ending), []byte(disownedEnding), 1))
	f.Add([]byte(beforeProducer + "\n"))
	f.Fuzz(func(t *testing.T, lines []byte) {
		must(t, NewVerifier(nil).Read(bytes.NewReader(lines), "fuzz", 1))
		records, err := Split(testProducer, lines)
		var again []byte
		for _, record := range records {
			again = record.AppendTo(again)
		}
		if err == nil && !bytes.Equal(again, lines) {
			t.Errorf("%q became %q", lines, again)
		}
	})
}

func TestALogIsReadFromAnyRecord(t *testing.T) {
	dir := t.TempDir()
	log, err := OpenLog(dir, 2000)
	must(t, err)
	grow(t, log, 50)
	must(t, log.Trim(20))
	reopened, err := OpenLog(dir, 2000)
	must(t, err)
	for _, log := range []*Log{log, reopened} {
		first := log.Segments()[0].First
		if first < 2 || first > 21 || log.Head().Sequence != 50 {
			t.Fatalf("the log has records %d to %d", first, log.Head().Sequence)
		}
		for after := range uint64(50) {
			lines, err := log.After(after, 500)
			must(t, err)
			records, err := Split(testProducer, lines)
			if must(t, err); records[0].Sequence != max(after+1, first) || len(records) > 3 || !log.Holds(records[0].Head) {
				t.Errorf("after %d come %d records from %d", after, len(records), records[0].Sequence)
			}
		}
	}
}

func TestATailThatIsTornAnywhereIsCutOff(t *testing.T) {
	dir := t.TempDir()
	log, err := OpenLog(dir, 1<<20)
	must(t, err)
	grow(t, log, 2)
	path := log.Segments()[0].Path
	whole, err := os.ReadFile(path)
	must(t, err)
	for size := 0; size < len(whole); size += 23 {
		must(t, os.WriteFile(path, whole[:size], 0o600))
		log, err := OpenLog(dir, 1<<20)
		must(t, err)
		grow(t, log, 1)
		verifier := NewVerifier(nil)
		for _, segment := range log.Segments() {
			lines, err := os.ReadFile(segment.Path)
			must(t, err)
			must(t, verifier.Read(bytes.NewReader(lines), segment.Path, 1))
			must(t, os.Remove(segment.Path))
		}
		if report := verifier.Finish(); !report.Intact || int(report.Records) != bytes.Count(whole[:size], []byte("\n"))+1 {
			t.Errorf("torn at %d: %+v", size, report)
		}
	}
}

func TestNoByteChangesUnnoticed(t *testing.T) {
	log, err := OpenLog(t.TempDir(), 1<<20)
	must(t, err)
	grow(t, log, 3)
	lines, err := log.After(0, 1<<20)
	must(t, err)
	manifest := &pb.AuditManifest{Anchors: []*pb.AuditAnchor{{Producer: testProducer, Sequence: 3, Hash: log.Head().Hash}}}
	intact := func(lines []byte) bool {
		verifier := NewVerifier(manifest)
		must(t, verifier.Read(bytes.NewReader(lines), "the chain", 1))
		return verifier.Finish().Intact
	}
	if !intact(lines) {
		t.Fatal("the chain is not intact as it was written")
	}
	for at := range lines {
		changed := bytes.Clone(lines)
		if changed[at] ^= 1; intact(changed) || intact(lines[:at]) {
			t.Errorf("a change or a cut at byte %d is not found", at)
		}
	}
}

func TestNothingIsSlippedInWhereRetentionOrARestoreHasBeen(t *testing.T) {
	log, err := OpenLog(t.TempDir(), 1<<20)
	must(t, err)
	grow(t, log, 9)
	kept, err := log.After(6, 1<<20)
	must(t, err)
	forged, _, err := Append(nil, testProducer, Head{Sequence: 2}, &pb.AuditEvent{Time: timestamppb.Now()})
	must(t, err)
	verify := func(lines []byte, epoch uint64) Report {
		verifier := NewVerifier(&pb.AuditManifest{
			Epoch: epoch, Anchors: []*pb.AuditAnchor{{Producer: testProducer, Sequence: 9, Hash: log.Head().Hash, Expired: 6}},
		})
		must(t, verifier.Read(bytes.NewReader(lines), "the chain", 1))
		return verifier.Finish()
	}
	if report := verify(kept, 0); !report.Intact || report.Unanchored != 0 {
		t.Errorf("as retention left it: %+v", report)
	}
	if report := verify(append(bytes.Clone(forged), kept...), 0); report.Intact {
		t.Errorf("with a record among the expired: %+v", report)
	}
	if report := verify(forged, 1); report.Unanchored != 1 {
		t.Errorf("with a record in place of those that a restore lost: %+v", report)
	}
}
