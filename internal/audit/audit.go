// Package audit is the trail that servers, nodes and gateways keep of what they see. No part of it is in a guest.
package audit

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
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

// Peer is the detail that has a caller's address.
const Peer = "peer"

const (
	maxWordBytes = 256
	maxTextBytes = 1024
	maxDetails   = 16
)

// A Recorder never blocks. It passes the event through Clean and does not keep it, so the caller may use it again.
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
// printable line with no token in it. A clean event is left as it is. Events may share a time and details,
// which are replaced and never modified.
func Clean(e *pb.AuditEvent) {
	if e.Time == nil {
		e.Time = timestamppb.Now()
	}
	e.Outcome = cmp.Or(e.Outcome, OK)
	for _, word := range []*string{&e.Kind, &e.Action, &e.Outcome, &e.Session, &e.Pool, &e.Tenant, &e.Node, &e.Who, &e.Role, &e.Traceparent, &e.Rule} {
		*word = cleanText(*word, maxWordBytes)
	}
	if e.Pool != "" {
		e.Tenant, _, _ = strings.Cut(e.Pool, "/")
	}
	e.Subject, e.Reason = cleanText(e.Subject, maxTextBytes), cleanText(e.Reason, maxTextBytes)
	if cleanDetails(e.Details) {
		return
	}
	details := make(map[string]string, min(len(e.Details), maxDetails))
	keys := slices.AppendSeq(make([]string, 0, maxDetails), maps.Keys(e.Details))
	slices.Sort(keys)
	for _, key := range keys {
		if value := e.Details[key]; value != "" && len(details) < maxDetails {
			details[Printable(key, maxWordBytes)] = cleanText(value, maxWordBytes)
		}
	}
	e.Details = details
}

func cleanDetails(details map[string]string) bool {
	for key, value := range details {
		if value == "" || Printable(key, maxWordBytes) != key || cleanText(value, maxWordBytes) != value {
			return false
		}
	}
	return len(details) <= maxDetails
}

func cleanText(text string, limit int) string { return WithoutTokens(Printable(text, limit)) }

// token matches the fleet's API, join, gateway and server tokens, even if their ends were cut off.
var token = regexp.MustCompile(`bh[gjs]?_[a-z2-7]{12,26}`)

// WithoutTokens hides a token that was given in place of a name, or pasted into a reason.
func WithoutTokens(text string) string {
	if !strings.Contains(text, "_") {
		return text
	}
	return token.ReplaceAllLiteralString(text, "(token)")
}

// Program is all that is recorded of a command. It ends at a space, since a whole command line is
// easily given as one word.
func Program(command []string) string {
	if len(command) == 0 {
		return ""
	}
	if end := strings.IndexFunc(command[0], unicode.IsSpace); end >= 0 {
		return command[0][:end] + "..."
	}
	return command[0]
}

// Printable returns at most limit bytes of text. What could break a line, reorder one or drive a
// terminal is spelled out, as \u001b, so that an investigator still sees that it was tried.
func Printable(text string, limit int) string {
	if len(text) <= limit && (plainASCII(text) || !strings.ContainsFunc(text, unprintable)) {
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

func plainASCII(text string) bool {
	for i := range len(text) {
		if text[i] < ' ' || text[i] > '~' {
			return false
		}
	}
	return true
}

func unprintable(r rune) bool { return r == unicode.ReplacementChar || !unicode.IsPrint(r) }
