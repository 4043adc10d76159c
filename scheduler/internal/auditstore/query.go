package auditstore

import (
	"bytes"
	"cmp"
	"strings"
	"time"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/audit/chain"
)

// Query matches the records that match every field that is set.
type Query struct {
	Session, Pool, Tenant, Kind, Trace string
	Denied                             bool
	// Disowned matches only those records, and otherwise none is matched.
	Disowned     bool
	Since, Until time.Time
	// Visible, if set, has the last word.
	Visible func(*pb.AuditEvent) bool
}

const sessionKey = `"session":"`

// matcher decodes only the lines that have the text of a match. A producer that spells its JSON
// otherwise hides nothing that it could not have left out.
type matcher struct {
	Query
	needles [][]byte
}

func (q Query) matcher() matcher {
	m := matcher{Query: q}
	for key, value := range map[string]string{sessionKey: q.Session, `"pool":"`: q.Pool, `":"`: q.Tenant, `"kind":"`: q.Kind, "-": q.Trace} {
		if value != "" {
			m.needles = append(m.needles, []byte(key+value))
		}
	}
	if q.Denied {
		m.needles = append(m.needles, []byte(`"outcome":"`+audit.Denied))
	}
	return m
}

// sift returns a line's record, and its place, if it may match.
func (m matcher) sift(producer string, line []byte) (chain.Record, Place, bool) {
	for _, needle := range m.needles {
		if !bytes.Contains(line, needle) {
			return chain.Record{}, Place{}, false
		}
	}
	record, err := chain.Parse(line)
	at := record.Time()
	return record, Place{at, producer, record.Sequence}, err == nil && record.Disowned == m.Disowned && m.overlaps(at, at)
}

func (m matcher) overlaps(earliest, latest time.Time) bool {
	return !latest.Before(m.Since) && (m.Until.IsZero() || earliest.Before(m.Until))
}

// match cleans the event, whatever its producer did. It returns nil for one that does not match.
func (m matcher) match(record chain.Record, place Place) *pb.AuditRecord {
	e, err := record.Event()
	if err != nil {
		return nil
	}
	audit.Clean(e)
	is := func(want, got string) bool { return want == "" || want == got }
	if !is(m.Session, e.GetSession()) || !is(m.Pool, e.GetPool()) || !is(m.Tenant, e.GetTenant()) || !is(m.Kind, e.GetKind()) ||
		m.Trace != "" && m.Trace != audit.TraceID(e.GetTraceparent()) || m.Denied && e.GetOutcome() != audit.Denied || m.Visible != nil && !m.Visible(e) {
		return nil
	}
	return &pb.AuditRecord{Producer: place.Producer, Sequence: place.Sequence, Event: e, Disowned: record.Disowned}
}

// Place orders the records of all chains.
type Place struct {
	Time     time.Time `json:"time"`
	Producer string    `json:"producer"`
	Sequence uint64    `json:"sequence"`
}

// PlaceOf returns the place of a record that a search has found.
func PlaceOf(record *pb.AuditRecord) Place {
	return Place{record.GetEvent().GetTime().AsTime(), record.GetProducer(), record.GetSequence()}
}

func (p Place) compare(other Place) int {
	return cmp.Or(p.Time.Compare(other.Time), strings.Compare(p.Producer, other.Producer), cmp.Compare(p.Sequence, other.Sequence))
}
