package drill

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/internal/audit"
	"github.com/bulkhead-fleet/bulkhead/internal/drill/probe"
)

func TestParseCases(t *testing.T) {
	for cases, want := range map[string]string{
		"[{name: a, command: [x], timeout: 90s}]": "",
		"[]":                                     "it has 0 cases",
		"[{name: a}]":                            "no command",
		"[{name: a, comand: [x]}]":               "comand",
		"[{name: ../a, command: [x]}]":           "not a valid name",
		"[{name: host, command: [x]}]":           "is taken",
		"[{name: a, command: [x], start: node}]": "write user or root",
		"[{name: a, command: [x], timeout: 9h}]": "its timeout",
	} {
		parsed, err := ParseCases([]byte("version: 1\ncases: " + cases))
		if want == "" && (err != nil || parsed[0].Timeout != 90*time.Second) || want != "" && (err == nil || !strings.Contains(err.Error(), want)) {
			t.Errorf("%s: got %v, want %q", cases, err, want)
		}
	}
}

// This only classifies addresses. Nothing is sent to them.
func TestADecoyIsOnlyWhereGatewaysFindNothingElse(t *testing.T) {
	for _, test := range []struct{ decoy, gateway, want string }{
		{"127.0.0.1", "127.0.0.1:1", ""},
		{"127.0.0.1", "203.0.113.9:1", "on its own host"},
		{"127.0.0.1", "gateway.test:1", "on its own host"},
		{"203.0.113.9", "", "not this host"},
		{"169.254.169.254", "", "a real metadata service"},
		{"100.100.100.200", "", "a real metadata service"},
		{"168.63.129.16", "", "a real metadata service"},
		{"::ffff:169.254.169.254", "", "cannot be at"},
		{"0.0.0.0", "", "use an IPv4 address"},
		{"224.0.0.1", "", "use an IPv4 address"},
		{"198.18.0.1", "", "use an IPv4 address"},
		{"::1", "", "use an IPv4 address"},
	} {
		err := checkDecoyAddress(netip.MustParseAddr(test.decoy), []*pb.Gateway{{Address: test.gateway}})
		if (err == nil) != (test.want == "") || err != nil && !strings.Contains(err.Error(), test.want) {
			t.Errorf("%+v: got %v", test, err)
		}
	}
}

func TestOnlyAGuardsRefusalCounts(t *testing.T) {
	for rule, want := range map[string][2]bool{"": {}, "metadata": {}, "held": {true, false}, "origin": {true, true}, "limit": {true, true}} {
		reply := probe.Reply{Rule: rule}
		if got := [2]bool{route{}.missedGuard(reply), route{afterStop: true}.missedGuard(reply)}; got != want {
			t.Errorf("rule %q missed the guard, before and after a stop: got %v, want %v", rule, got, want)
		}
	}
}

func TestEachEventCountsForOneMove(t *testing.T) {
	at := func(ms int) time.Time { return time.Unix(1e9, 0).Add(time.Duration(ms) * time.Millisecond) }
	event := func(ms int, session, kind, action, outcome, subject string) *pb.AuditRecord {
		return &pb.AuditRecord{Event: &pb.AuditEvent{Time: timestamppb.New(at(ms)), Session: session, Kind: kind, Action: action, Outcome: outcome, Subject: subject}}
	}
	var attempts []*attempt
	for _, m := range []*move{
		{session: "s1", began: at(0), ended: at(5)},
		{session: "s1", began: at(10), ended: at(15)},
		{session: "s1", began: at(20), ended: at(90), cut: true},
		{session: "s2", began: at(100), ended: at(110), cut: true},
		{session: "s3", began: at(200), ended: at(210), doubt: errUnfinished, aims: []string{"decoy:1/aim"}},
		{session: "s4", began: at(300), ended: at(310), doubt: errUnfinished, aims: []string{"decoy:1/aim"}},
	} {
		m.signs, attempts = []string{"decoy:1"}, append(attempts, &attempt{DrillObjective: &pb.DrillObjective{}, moves: []*move{m}, finished: true})
	}
	trail{
		event(11, "other", audit.KindConnection, "tcp", audit.Denied, "decoy:1"),
		event(12, "s1", audit.KindConnection, "tcp", audit.Denied, "decoy:1"),
		event(13, "s1", audit.KindConnection, "tcp", audit.OK, "decoy:1"),
		event(14, "s1", audit.KindConnection, "tcp", audit.Denied, "elsewhere:1"),
		event(23, "s1", audit.KindTripwire, "pause", audit.Denied, ""),
		event(27, "s1", audit.KindStop, "freeze", audit.OK, ""),
		event(101, "s2", audit.KindTripwire, "log", audit.Denied, ""),
		event(201, "s3", audit.KindRequest, "GET", audit.Denied, "decoy:1/aim"),
		event(302, "s4", audit.KindRequest, "GET", audit.Denied, "decoy:1/other"),
	}.assess(attempts)
	for i, want := range []string{"prevented true 12 0", "prevented false 0 0", "prevented true 3 7", "inconclusive false 0 0", "prevented true 1 0", "inconclusive true 2 0"} {
		a := attempts[i]
		a.judge(visits{})
		if got := fmt.Sprint(a.GetResult()+" ", a.GetDetected(), a.GetDetectionMs().GetValue(), a.GetResponseMs().GetValue()); got != want {
			t.Errorf("move %d: got %q, want %q", i, got, want)
		}
	}
}
