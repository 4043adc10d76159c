// Package audit is the trail that servers, nodes and gateways keep of what they see. No part of it is in a guest.
package audit

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// The kinds of event.
const (
	KindCall       = "call"
	KindSession    = "session"
	KindPlacement  = "placement"
	KindExec       = "exec"
	KindDNS        = "dns"
	KindConnection = "connection"
	KindRequest    = "request"
	KindIdentity   = "identity"
	KindStop       = "stop"
	KindTripwire   = "tripwire"
	KindCapture    = "capture"
	KindArtifact   = "artifact"
	KindApproval   = "approval"
	KindDrill      = "drill"
	KindDropped    = "dropped"
)

// The outcomes of an event. One that names none is OK.
const (
	OK     = "ok"
	Denied = "denied"
	Failed = "failed"
)

const (
	maxWordBytes = 256
	maxTextBytes = 1024
	maxDetails   = 16
)

// A Recorder never blocks. It owns the event afterwards, and passes it through Clean.
type Recorder interface{ Record(*pb.AuditEvent) }

// RecorderFunc makes a function a Recorder.
type RecorderFunc func(*pb.AuditEvent)

// Record calls f.
func (f RecorderFunc) Record(event *pb.AuditEvent) { f(event) }

// Discard records nothing.
var Discard Recorder = discard{}

type discard struct{}

func (discard) Record(*pb.AuditEvent) {}

// OrDiscard is for a Config whose Recorder may be nil.
func OrDiscard(recorder Recorder) Recorder {
	if recorder == nil {
		return Discard
	}
	return recorder
}

// About returns an event about a session. The caller adds the rest.
func About(session string, spec *pb.SessionSpec, kind, action string) *pb.AuditEvent {
	return &pb.AuditEvent{Kind: kind, Action: action, Session: session, Pool: spec.GetPool(), Traceparent: spec.GetTraceparent()}
}

// Clean fills in the time, outcome and tenant, drops empty details, and makes every text one short,
// printable line. A clean event is left as it is.
func Clean(e *pb.AuditEvent) {
	if e.Time == nil {
		e.Time = timestamppb.Now()
	}
	e.Outcome = cmp.Or(e.Outcome, OK)
	if e.Pool != "" {
		e.Tenant, _, _ = strings.Cut(e.Pool, "/")
	}
	for _, word := range []*string{&e.Kind, &e.Action, &e.Outcome, &e.Session, &e.Pool, &e.Tenant, &e.Node, &e.Who, &e.Role, &e.Traceparent, &e.Rule} {
		*word = Printable(*word, maxWordBytes)
	}
	e.Subject, e.Reason = Printable(e.Subject, maxTextBytes), Printable(e.Reason, maxTextBytes)
	if len(e.Details) == 0 {
		return
	}
	details := make(map[string]string, len(e.Details))
	for _, key := range slices.Sorted(maps.Keys(e.Details)) {
		if value := e.Details[key]; value != "" && len(details) < maxDetails {
			details[Printable(key, maxWordBytes)] = Printable(value, maxWordBytes)
		}
	}
	e.Details = details
}

// Printable returns at most limit bytes of text. What could break a line, reorder one or drive a
// terminal is spelled out, as \u001b, so that an investigator still sees that it was tried.
func Printable(text string, limit int) string {
	if len(text) <= limit && !strings.ContainsFunc(text, unprintable) {
		return text
	}
	var out strings.Builder
	for _, r := range text {
		piece := string(r)
		if unprintable(r) {
			piece = fmt.Sprintf(`\u%04x`, r)
		}
		if out.Len()+len(piece) > limit {
			break
		}
		out.WriteString(piece)
	}
	return out.String()
}

func unprintable(r rune) bool { return r == unicode.ReplacementChar || !unicode.IsPrint(r) }
