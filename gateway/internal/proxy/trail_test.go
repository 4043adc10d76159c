package proxy

import (
	"strings"
	"testing"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/policy"
)

func TestTheTrailHasNoQueryPasswordOrCause(t *testing.T) {
	for name, e := range map[string]Event{
		"a query key": {Path: "/a", Rule: policy.RuleQuery, Message: `tool t does not allow the query key "hunter2"`},
		"a whole URL": {Path: "https://me:hunter2@origin.test/a", Rule: policy.RuleSpelling},
		"a cause":     {Path: "/a", Rule: ruleOrigin, Cause: "hunter2"},
	} {
		e.Kind, e.Session, e.Method, e.Host, e.Port = KindRefusal, "s-1", "GET", "origin.test", 443
		var event *pb.AuditEvent
		RecordTo(audit.RecorderFunc(func(recorded *pb.AuditEvent) { event = recorded }))(e)
		if event.GetSubject() != "origin.test:443/a" || event.GetOutcome() != audit.Denied || event.GetRule() != e.Rule || strings.Contains(event.String(), "hunter2") {
			t.Errorf("%s: got %v", name, event)
		}
	}
}
