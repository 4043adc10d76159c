package egress

import (
	"cmp"
	"net"
	"strconv"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/wire"
)

// trail puts what one gate sees in the audit trail.
type trail struct {
	audit.Recorder
	assignment *wire.Assignment
}

func (t *trail) event(kind, action, subject string) *pb.AuditEvent {
	event := audit.About(t.assignment.GetSession(), t.assignment.GetSpec(), kind, action)
	event.Node, event.Subject = t.assignment.GetPlacement().GetNode(), subject
	return event
}

func (t *trail) resolved(name string) { t.Record(t.event(audit.KindDNS, "A", name)) }

func (t *trail) connected(host string, port uint16, destination string) {
	event := t.event(audit.KindConnection, "tcp", hostPort(host, port))
	event.Details = map[string]string{"destination": destination}
	t.Record(event)
}

func (t *trail) refused(r Refusal) {
	host := r.Host
	if host == "" && r.Address.IsValid() {
		host = r.Address.String()
	}
	event := t.event(audit.KindConnection, r.Protocol, hostPort(host, r.Port))
	if r.Protocol == "dns" {
		event.Kind, event.Action = audit.KindDNS, cmp.Or(r.Query, "query")
	}
	event.Outcome, event.Rule, event.Reason = audit.Denied, r.Rule, r.Message
	event.Details = map[string]string{"destination": r.Destination}
	t.Record(event)
}

func (t *trail) dropped(refusals uint64) {
	event := t.event(audit.KindDropped, "refusals", "")
	event.Outcome, event.Count, event.Reason = audit.Denied, refusals, "the gate refused too much to record each"
	t.Record(event)
}

func hostPort(host string, port uint16) string {
	if port == 0 {
		return host
	}
	return net.JoinHostPort(host, strconv.Itoa(int(port)))
}
