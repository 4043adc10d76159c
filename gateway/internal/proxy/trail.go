package proxy

import (
	"net"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/policy"
)

// RecordTo returns a Config.Observe that puts events in the audit trail. It leaves out their causes,
// since a tenant reads its own part of the trail.
func RecordTo(trail audit.Recorder) func(Event) {
	return func(e Event) {
		if e.Kind == KindFault {
			return
		}
		event := &pb.AuditEvent{
			Time: timestamppb.New(time.Now().Add(-e.Duration)), Kind: audit.KindConnection, Action: "tunnel",
			Session: e.Session, Pool: e.Pool, Node: e.Node, Traceparent: e.Traceparent, Rule: e.Rule, Reason: e.Message,
			Details: map[string]string{},
		}
		for _, detail := range [...][2]string{
			{"destination", e.Destination}, {"tool", e.Tool}, {"approval", e.Approval}, {"user", e.User}, {"status", unlessZero(int64(e.Status))},
			{"bytes_sent", unlessZero(e.BytesSent)}, {"bytes_received", unlessZero(e.BytesReceived)}, {"duration_ms", unlessZero(e.Duration.Milliseconds())},
		} {
			if detail[1] != "" { // Or the trail would copy the map to be rid of it.
				event.Details[detail[0]] = detail[1]
			}
		}
		if e.Host != "" {
			event.Subject = net.JoinHostPort(e.Host, strconv.Itoa(int(e.Port))) + withoutOrigin(e.Path)
		}
		if e.Rule == policy.RuleQuery { // Its message quotes a key, and a bare secret is one.
			event.Reason = ""
		}
		if e.Method != "" {
			event.Kind, event.Action = audit.KindRequest, e.Method
		}
		if e.Session == "" {
			event.Details[audit.Peer] = e.Peer
		}
		if e.Scrubbed {
			event.Details["scrubbed"] = "true"
		}
		switch {
		case e.Kind == KindRefusal:
			event.Outcome = audit.Denied
		case e.Cause != "":
			event.Outcome = audit.Failed
		}
		trail.Record(event)
	}
}

// withoutOrigin leaves the path of a target that is a whole URL, which may have a password.
func withoutOrigin(target string) string {
	if strings.HasPrefix(target, "/") {
		return target
	}
	_, rest, _ := strings.Cut(target, "://")
	if at := strings.IndexByte(rest, '/'); at >= 0 {
		return rest[at:]
	}
	return ""
}

func unlessZero(n int64) string {
	if n == 0 {
		return ""
	}
	return strconv.FormatInt(n, 10)
}
