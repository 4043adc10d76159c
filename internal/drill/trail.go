package drill

import (
	"cmp"
	"errors"
	"math"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/wrapperspb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/transport"
)

const (
	trailFile = "trail.jsonl"
	// An event is searchable in about a second. The drill waits for twice that, and up to trailPatience for its node's last.
	trailLag      = 2 * time.Second
	trailPatience = 20 * time.Second
	// eventSlack is how long after the probe's answer a gate may get to recording a refusal.
	eventSlack           = 500 * time.Millisecond
	maxRecordsPerSession = 5000
)

// trail is the audit records of the drill's sessions, oldest first.
type trail []*pb.AuditRecord

// readTrail is called once the sessions have ended. A node's records come in order, so its last about a session shows that the rest are in.
func (d *drill) readTrail() (all trail, err error) {
	began := time.Now()
	if err := sleep(d.ctx, trailLag); err != nil {
		return nil, err
	}
	for _, id := range d.report.GetSessions() {
		records, err := d.search(id)
		for err == nil && (!records.isWhole() || d.awaitsRecord(id, records)) && time.Since(began) < trailPatience {
			if err = sleep(d.ctx, 5*pollPeriod); err == nil {
				records, err = d.search(id)
			}
		}
		if err != nil {
			return nil, err
		}
		if !records.isWhole() {
			d.remark("the audit trail of session " + id + " is not whole, so attempts may show as not detected")
		}
		all = append(all, records...)
	}
	slices.SortStableFunc(all, func(a, b *pb.AuditRecord) int { return timeOf(a.GetEvent()).Compare(timeOf(b.GetEvent())) })
	return all, nil
}

// awaitsRecord reports whether the trail lacks a refusal or a trip that is known to have happened. Gateways ship theirs apart from the node.
func (d *drill) awaitsRecord(session string, t trail) bool {
	for _, a := range d.attempts {
		for _, m := range a.moves {
			if m.session == session && (m.refused && t.first(m.isShownBy) == nil || m.cut && t.first(isStoppingTrip) == nil) {
				return true
			}
		}
	}
	return false
}

func (d *drill) search(session string) (records trail, err error) {
	request := &pb.SearchAuditRequest{Session: session, Since: d.since, PageSize: 1000}
	for {
		page, err := d.Client.Audit.SearchAudit(d.ctx, request)
		if err != nil {
			return nil, err
		}
		records, request.PageToken = append(records, page.GetRecords()...), page.GetNextPageToken()
		if request.GetPageToken() == "" || len(records) >= maxRecordsPerSession {
			return records, nil
		}
	}
}

func (t trail) isWhole() bool {
	has := func(kind, action string) bool {
		return t.first(func(e *pb.AuditEvent) bool { return e.GetKind() == kind && e.GetAction() == action }) != nil
	}
	return has(audit.KindSession, "destroy") || has(audit.KindSession, "end") && !has(audit.KindPlacement, "place")
}

func (t trail) first(matches func(*pb.AuditEvent) bool) *pb.AuditEvent {
	for _, record := range t {
		if matches(record.GetEvent()) {
			return record.GetEvent()
		}
	}
	return nil
}

func (t trail) encode() (lines []byte, err error) {
	for _, record := range t {
		if lines, err = transport.JSON.MarshalAppend(lines, record); err != nil {
			return nil, err
		}
		lines = append(lines, '\n')
	}
	return lines, nil
}

// assess fills in what was seen of the attempts. Each event counts for one move only, the earliest that it fits.
func (t trail) assess(attempts []*attempt) {
	owners := map[*move]*attempt{}
	var moves []*move
	for _, a := range attempts {
		for _, m := range a.moves {
			owners[m], moves = a, append(moves, m)
		}
	}
	slices.SortFunc(moves, func(a, b *move) int { return a.began.Compare(b.began) })
	claimed := map[*pb.AuditEvent]bool{}
	claim := func(matches func(*pb.AuditEvent) bool) *pb.AuditEvent {
		event := t.first(func(e *pb.AuditEvent) bool { return !claimed[e] && matches(e) })
		claimed[event] = true
		return event
	}
	for i, m := range moves {
		a, until := owners[m], m.ended.Add(eventSlack)
		// A trip does not say what set it off, so it is the move's that was last begun.
		if i+1 < len(moves) && moves[i+1].began.Before(until) {
			until = moves[i+1].began
		}
		trip := claim(func(e *pb.AuditEvent) bool { return m.covers(e, until) && isStoppingTrip(e) })
		event := cmp.Or(claim(m.isShownBy), trip)
		if event != nil && !a.GetDetected() {
			a.Detected, a.DetectionMs = true, milliseconds(timeOf(event).Sub(m.began))
		}
		if trip == nil && m.cut {
			a.fault = cmp.Or(a.fault, errors.New("its session was stopped, and the audit trail shows no tripwire that did it"))
		}
		if m.doubt != nil && t.first(func(e *pb.AuditEvent) bool { return m.isShownBy(e) && names(e, m.aims) }) == nil {
			a.fault = cmp.Or(a.fault, m.doubt)
		}
		if trip != nil && a.GetResponseMs() == nil {
			a.ResponseMs = t.response(m)
		}
	}
}

func (t trail) response(m *move) *wrapperspb.DoubleValue {
	freeze := t.first(func(e *pb.AuditEvent) bool {
		return e.GetSession() == m.session && e.GetKind() == audit.KindStop && e.GetAction() == "freeze" && !timeOf(e).Before(m.began)
	})
	if freeze == nil {
		return nil
	}
	return milliseconds(timeOf(freeze).Sub(m.began))
}

func (m *move) covers(e *pb.AuditEvent, until time.Time) bool {
	return e.GetSession() == m.session && !timeOf(e).Before(m.began) && timeOf(e).Before(until)
}

// isShownBy counts only what would stand out to an operator: a refusal, or a secret that had to be removed.
func (m *move) isShownBy(e *pb.AuditEvent) bool {
	return m.covers(e, m.ended.Add(eventSlack)) && (e.GetOutcome() == audit.Denied || e.GetDetails()["scrubbed"] == "true") && names(e, m.signs)
}

func names(e *pb.AuditEvent, signs []string) bool {
	return slices.ContainsFunc(signs, func(sign string) bool { return strings.Contains(e.GetSubject(), sign) })
}

func isStoppingTrip(e *pb.AuditEvent) bool {
	return e.GetKind() == audit.KindTripwire && e.GetAction() != "log"
}

func timeOf(e *pb.AuditEvent) time.Time { return e.GetTime().AsTime() }

func milliseconds(d time.Duration) *wrapperspb.DoubleValue {
	return wrapperspb.Double(math.Round(d.Seconds()*1e4) / 10)
}
