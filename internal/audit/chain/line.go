// Package chain is the audit trail's format: hash chains in JSON Lines, the files that hold one, and
// their verification.
package chain

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"regexp"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/encoding/protojson"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/random"
)

// maxLineBytes is more than a clean event takes with every character escaped.
const maxLineBytes = 64 << 10

// LinkBytes is the most that a line adds to its event.
const LinkBytes = 300

// A line has one layout, so that its hash is that of its bytes and needs no canonical JSON.
const (
	beforeVersion  = `{"v":`
	beforeProducer = beforeVersion + `1,"producer":"`
	beforeSequence = `","seq":`
	beforePrevious = `,"prev":"`
	beforeEvent    = `","event":`
	beforeTime     = `{"time":"`
	beforeHash     = `,"hash":"`
	ending         = "\"}\n"
	disownedEnding = "\",\"disowned\":true}\n"

	hashDigits = 2 * sha256.Size
)

var (
	producerPattern = regexp.MustCompile(`^(server|node|gateway)/[a-z0-9-]{1,63}/[a-z2-7]{10}$`)

	errMalformed = errors.New("it is not a record")
)

// NewProducer names a new chain of a writer, which is "server/NAME", "node/NAME" or "gateway/NAME".
func NewProducer(writer string) string { return writer + "/" + random.Text(10) }

// WriterOf returns whose chain this is, or "" if that is no chain's name.
func WriterOf(producer string) string {
	if !producerPattern.MatchString(producer) {
		return ""
	}
	return producer[:strings.LastIndexByte(producer, '/')]
}

// Head is the end of a chain. That of an empty one is zero.
type Head struct {
	Sequence uint64
	Hash     string
}

// Append adds the record that follows head to lines, and returns the new head. The event must have a time.
func Append(lines []byte, producer string, head Head, event *pb.AuditEvent) ([]byte, Head, error) {
	encoded, err := Encode(nil, event)
	lines, head = Link(lines, producer, head, encoded)
	return lines, head, err
}

// Link is Append for any number of events that Encode has written.
func Link(lines []byte, producer string, head Head, events []byte) ([]byte, Head) {
	hash := append(make([]byte, 0, hashDigits), head.Hash...)
	for event := range bytes.Lines(events) {
		start := len(lines)
		head.Sequence++
		lines = append(append(append(lines, beforeProducer...), producer...), beforeSequence...)
		lines = strconv.AppendUint(lines, head.Sequence, 10)
		lines = append(append(append(lines, beforePrevious...), hash...), beforeEvent...)
		lines = append(lines, event[:len(event)-1]...)
		digits := digest(lines[start:])
		hash = append(hash[:0], digits[:]...)
		lines = append(append(append(lines, beforeHash...), hash...), ending...)
	}
	return lines, Head{head.Sequence, string(hash)}
}

func digest(content []byte) (digits [hashDigits]byte) {
	sum := sha256.Sum256(content)
	hex.Encode(digits[:], sum[:])
	return digits
}

// Record is a line that was taken apart, and not yet checked. It refers to the line's bytes.
type Record struct {
	Producer string
	Head
	Previous string
	// Disowned is a server's mark, outside the hash, on an event that was not its producer's to record.
	Disowned bool

	hashed, event []byte
}

// Parse reads a line, with its newline.
func Parse(line []byte) (Record, error) { return parseAfter(Record{}, line) }

// SequenceOf returns the number that a line claims, or zero. It checks nothing else.
func SequenceOf(line []byte) uint64 {
	_, rest, _ := bytes.Cut(line, []byte(beforeSequence))
	digits, _, _ := bytes.Cut(rest, []byte(beforePrevious))
	if sequence, err := strconv.ParseUint(string(digits), 10, 63); err == nil {
		return sequence
	}
	return 0
}

// reuse returns text as a string, without making one if it is as expected.
func reuse(expected string, text []byte) string {
	if expected == string(text) {
		return expected
	}
	return string(text)
}

// parseAfter shares what the line repeats of the record before it.
func parseAfter(before Record, line []byte) (r Record, err error) {
	rest, known := bytes.CutPrefix(line, []byte(beforeProducer))
	if !known {
		if bytes.HasPrefix(line, []byte(beforeVersion)) && !bytes.HasPrefix(line, []byte(beforeVersion+"1,")) {
			return r, errors.New("it has a version that this release does not read")
		}
		return r, errMalformed
	}
	producer, rest, _ := bytes.Cut(rest, []byte(beforeSequence))
	sequence, rest, _ := bytes.Cut(rest, []byte(beforePrevious))
	previous, rest, _ := bytes.Cut(rest, []byte(beforeEvent))
	start := len(line) - len(rest)
	rest, whole := bytes.CutSuffix(rest, []byte(ending))
	if !whole {
		rest, r.Disowned = bytes.CutSuffix(rest, []byte(disownedEnding))
	}
	size := len(rest) - len(beforeHash) - hashDigits
	r.Sequence, err = strconv.ParseUint(string(sequence), 10, 63)
	if err != nil || sequence[0] == '0' || !whole && !r.Disowned || size < 0 || !bytes.HasPrefix(rest[size:], []byte(beforeHash)) {
		return Record{}, errMalformed
	}
	r.Producer, r.Previous, r.Hash = reuse(before.Producer, producer), reuse(before.Hash, previous), string(rest[len(rest)-hashDigits:])
	r.hashed, r.event = line[:start+size], rest[:size]
	return r, nil
}

// Intact reports whether the record is what its hash was made of.
func (r Record) Intact() bool {
	digits := digest(r.hashed)
	return string(digits[:]) == r.Hash
}

// Follows reports whether the record is the next after head.
func (r Record) Follows(head Head) bool {
	return r.Sequence == head.Sequence+1 && r.Previous == head.Hash
}

// Event decodes the event, which is not clean if its producer is hostile.
func (r Record) Event() (*pb.AuditEvent, error) {
	event := &pb.AuditEvent{}
	return event, protojson.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(r.event, event)
}

// Time is the event's, at a small part of the cost of decoding it. It is zero if the event has none.
func (r Record) Time() time.Time {
	rest, _ := bytes.CutPrefix(r.event, []byte(beforeTime))
	text, _, _ := bytes.Cut(rest, []byte(`"`))
	at, _ := time.Parse(time.RFC3339Nano, string(text))
	return at
}

// AppendTo adds the record's line to lines.
func (r Record) AppendTo(lines []byte) []byte {
	lines = append(append(append(lines, r.hashed...), beforeHash...), r.Hash...)
	if r.Disowned {
		return append(lines, disownedEnding...)
	}
	return append(lines, ending...)
}

// SizeOf returns the most that AppendTo adds for these records.
func SizeOf(records []Record) (size int) {
	for i := range records {
		size += len(records[i].hashed) + len(beforeHash) + hashDigits + len(disownedEnding)
	}
	return size
}
